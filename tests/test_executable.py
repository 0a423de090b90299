"""An executable is plain data, and holds all that a frame needs."""

import subprocess
import sys
from dataclasses import astuple
from pathlib import Path

import numpy as np
import pytest

import d4r
from d4r.testing.graphs import picture, pooling
from helpers import unzip


@pytest.mark.parametrize(
    ("make", "size", "options", "has_tiles", "has_boundaries"),
    [
        (lambda: d4r.load("picture"), (37, 26), {}, False, False),
        (lambda: d4r.load("picture"), (70, 66), {"tile": 24}, True, False),
        (pooling, (150, 131), {"memory": 1_000_000}, True, True),
    ],
    ids=["whole", "tiles", "boundaries"],
)
def test_a_saved_one_is_replayed_without_d4r(tmp_path, make, size, options, has_tiles, has_boundaries):
    model = make()
    image = picture(model.graph, *size, "uint8")
    with d4r.Engine(model, "wgpu", device=0, **options) as engine:
        expected, executable = engine.run(image), engine.compile(engine.prepare(image))
    assert any(each.tiles for each in executable.segments) == has_tiles
    assert bool(executable.boundaries) == has_boundaries
    saved, given, results = (tmp_path / each for each in ("saved.zip", "given.npz", "results.npz"))
    executable.save(saved)
    np.savez(given, **{model.graph.input: image, model.graph.output: np.zeros_like(expected)})
    host = Path(__file__).with_name("replay_host.py")
    subprocess.run([sys.executable, "-I", host, saved, given, results], check=True)
    with np.load(results) as arrays:
        np.testing.assert_array_equal(arrays[model.graph.output], expected, strict=True)


@pytest.mark.parametrize("options", [{}, {"memory": 1_000_000, "wrap": True}], ids=["whole", "cut"])
def test_compiling_twice_gives_equal_data(tmp_path, options):
    def saved(name):
        model = pooling()
        with d4r.Engine(model, "wgpu", **options) as engine:
            executable = engine.compile(engine.prepare(picture(model.graph, 150, 131, "uint8")))
        executable.save(tmp_path / name)
        return astuple(executable), unzip(tmp_path / name)

    assert saved("first.zip") == saved("second.zip")
