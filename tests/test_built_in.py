"""The upscalers that ship. benchmarks/quality.py scores them in full."""

import runpy
from dataclasses import replace
from itertools import chain, islice

import numpy as np
import pytest
from PIL import Image

import d4r
import drawings
import quality
import ray_tracer
import scenes
from d4r.media.pictures import read_picture
from d4r.metrics import psnr
from d4r.networks.temporal import preset_of
from helpers import ROOT, d4r_command
from recorder import assert_same_graph

RENDER, OUTPUT = (64, 64), (128, 128)


@pytest.fixture
def temporal():
    with d4r.Engine(d4r.load("temporal"), "cpu") as engine:
        yield engine


def test_they_are_small_and_licensed():
    paths = list((ROOT / "core/d4r/built_in").glob("*.d4r"))
    assert sum(path.stat().st_size for path in paths) < 4e6
    assert [d4r.load(path).licence for path in paths] == ["CC-BY-4.0"] * 2
    assert (d4r.load().name, d4r.load().safe_precision) == ("picture", "f16")


@pytest.mark.parametrize("way", ["BICUBIC", "BOX", "BILINEAR", "LANCZOS", "JPEG"])
def test_the_picture_upscaler_beats_bicubic(way):
    cat = Image.open(ROOT / "examples/chelsea.png").convert("RGB").crop((120, 60, 248, 188))
    for truth in (cat, drawings.text(np.random.default_rng(1), 128)):
        small = truth.resize((64, 64), Image.Resampling[way.replace("JPEG", "BICUBIC")])
        small = np.asarray(quality.as_jpeg(small) if way == "JPEG" else small)
        ours, plain = (d4r.Engine(d4r.load(name), "cpu").run(small) for name in ("picture", "bicubic"))
        assert psnr(ours, np.asarray(truth)) > psnr(plain, np.asarray(truth))


def test_flat_colours_stay_as_they_are():
    """But for the rim, as its card says."""
    with d4r.Engine(d4r.load(), "cpu") as engine:
        for colour in np.ndindex(3, 3, 3):
            flat = np.full((20, 20, 3), np.multiply(colour, 127.5), np.uint8)
            assert np.abs(engine.run(flat)[4:-4, 4:-4] - flat[0, 0].astype(int)).max() <= 1


def test_the_temporal_upscaler_beats_the_plain_ones_on_another_renderer(temporal):
    frames = islice(ray_tracer.film(100, RENDER, OUTPUT, 2, 9), 12)
    lanczos, hand_written, ours = quality.scores(quality.upscaled(temporal, frames))[8:].mean(0)
    assert ours > lanczos + 3 and ours > hand_written + 1


def test_a_cut_leaves_no_ghost(temporal):
    old, new = (list(islice(scenes.film(seed, RENDER, OUTPUT, 1, 4), 4)) for seed in (150, 100))
    after_cut, after_reset = (
        quality.scores(quality.upscaled(temporal, each))[-1, 2] for each in (chain(old, new), new)
    )
    assert after_cut > after_reset - 0.5


def test_the_example_runs_with_the_default_model(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", ["", str(tmp_path), "--frames", "2", "--size", "64", "64"])
    runpy.run_path(ROOT / "examples/make_frames.py", run_name="__main__")
    assert d4r_command("run", tmp_path / "frames.json", "--backend", "cpu").returncode == 0
    *_, expected = d4r.Engine(d4r.load("temporal"), "cpu").stream(islice(scenes.film(101, RENDER, OUTPUT), 2))
    found = read_picture(tmp_path / "frames_temporal/frame_0001.exr").colour
    assert psnr(found, expected, expected.max()) > 45


def test_the_temporal_upscaler_exports_as_a_preset(tmp_path):
    done = d4r_command("export", "temporal", "--format", "preset", "-o", tmp_path / "m")
    assert done.returncode == 0 and "a preset folder cannot record" in done.stderr
    unswapped = replace(preset_of(d4r.load("temporal")), swaps_near_and_far=False)
    assert_same_graph(d4r.load(tmp_path / "m").graph, unswapped.model("m").graph)


@pytest.mark.parametrize("backend", ["wgpu", pytest.param("vulkan", marks=pytest.mark.full)])
@pytest.mark.parametrize("name", ["picture", "temporal"])
def test_they_pass_verify(name, backend):
    """Trained layers flip more FP8 codes than seeded ones."""
    done = d4r_command("verify", name, "--backend", backend)
    assert done.returncode == 0, done.stderr
