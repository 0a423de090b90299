"""Effects and CNN2 from the command line, and what `Engine` does round them."""

import json
import os

import numpy as np
import pytest

import d4r
from d4r.device import cache
from d4r.formats import package
from d4r.graph.signatures import EFFECTS
from d4r.media.pictures import Bitmap, read_picture, write_picture
from d4r.testing.effects_suite import CHAINS, chained, random_cnn2
from d4r.testing.graphs import compact, picture
from helpers import d4r_command

IMAGE = picture(compact().graph, 14, 10, "uint8")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_picture(tmp_path / "in.png", Bitmap(IMAGE))
    return tmp_path


def run(folder, *arguments):
    done = d4r_command("run", *arguments, "-o", "out.png", "--overwrite", "--backend", "cpu")
    assert done.returncode == 0, done.stderr
    return read_picture(folder / "out.png")


def on_cpu(model, image, **keywords):
    with d4r.Engine(model, "cpu") as engine:
        return engine.run(image, **keywords)


def test_the_suite_has_every_effect():
    assert {step["op"] for text in CHAINS.values() for step in chained(text).graph.nodes[-1].op.chain} == set(
        EFFECTS
    )


def test_effects_alone_with_values_and_alpha(folder):
    write_picture(folder / "clear.png", Bitmap(IMAGE, IMAGE[..., :1]))
    chain = "(-> (rotate :angle (* t half-turn)) (invert))"
    colour, alpha, *_ = run(folder, "clear.png", "--fx", chain, "--time", 2, "--set", "half-turn=90")
    np.testing.assert_array_equal(colour, 255 - IMAGE[::-1, ::-1])
    np.testing.assert_array_equal(alpha, IMAGE[::-1, ::-1, :1])


def test_a_chain_file_after_a_model_in_a_package(folder):
    (folder / "chain.fx").write_text("(-> (flip) (blend :amount 0.25))")
    other = picture(compact().graph, 28, 20, "uint16")
    write_picture(folder / "other.png", Bitmap(other))
    assert d4r_command("pack", "bicubic", "--fx", "chain.fx", "-o", "both.d4r").returncode == 0
    large = on_cpu(d4r.load("bicubic"), IMAGE / np.float32(255))
    expected = (0.75 * large[:, ::-1] + 0.25 * other / 65535).clip(0, 1) * 255
    np.testing.assert_allclose(
        run(folder, "in.png", "-m", "both.d4r", "--other", "other.png", "--tile", 5).colour,
        expected,
        atol=0.51,
    )
    done = d4r_command("verify", "both.d4r", "--backend", "wgpu", "--json")
    assert json.loads(done.stdout)["devices"][0]["result"] == "same"


def test_grey_stays_grey_unless_it_is_tinted(folder):
    write_picture(folder / "grey.png", Bitmap(IMAGE[..., :1]))
    np.testing.assert_array_equal(run(folder, "grey.png", "--fx", "(invert)").colour, 255 - IMAGE[..., :1])
    assert run(folder, "grey.png", "--fx", "(sepia)").colour.shape[2] == 3


def test_cnn2_options_reach_the_model(folder):
    package.write(random_cnn2((3, 1)), folder / "style.d4r")
    write_picture(folder / "depth.png", Bitmap(IMAGE[::-1, :, :1]))
    options = (
        "--profile",
        "late",
        "--wave",
        "u",
        "--border",
        "clamp",
        "--mip-level",
        1,
        "--blend",
        0.5,
        "--network-alpha",
    )
    model = random_cnn2(
        (3, 1), activation="sigmoid", wave="u", border="clamp", mip_level=1, blend=0.5, network_alpha=True
    )
    found = run(folder, "in.png", "-m", "style.d4r", "--depth", "depth.png", *options)
    np.testing.assert_array_equal(np.dstack(found[:2]), on_cpu(model, IMAGE, depth=IMAGE[::-1, :, 0]))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            ["--fx", "(rotate :angle frame_nun)"],
            "`frame_nun` (line 1, column 16), which was given no value; did you mean `frame_num`?",
        ),
        (["--fx", "(zoom :amount z)", "--set", "z=0"], "`z` cannot be 0, for it is zoom's amount"),
        (["--fx", "(zoom :amount z)", "--set", "z=nan"], "must be a finite number"),
        (["--fx", "(zoom)", "--set", "z"], "NAME=NUMBER"),
        (["--fx", "(zoom)", "--set", "z=1"], "takes no `z`"),
        (["--fx", "(blend)"], "give it with --other"),
        (
            ["--fx", "(blend)", "-m", "bicubic", "--other", "in.png"],
            "must be 28×20 with 3 channels, but it is 14×10",
        ),
        (["--fx", "(zoom)", "--depth", "in.png"], "--depth does not apply"),
    ],
)
def test_bad_usage(folder, arguments, message):
    done = d4r_command("run", "in.png", "-o", "out.png", "--backend", "cpu", *arguments)
    assert done.returncode == 2 and message in done.stderr and not (folder / "out.png").exists()


def test_a_stream_counts_its_frames():
    with d4r.Engine(d4r.load(fx='(brightness :factor "frame_num + 300 * t")'), "cpu") as engine:
        white = np.ones((1, 1, 3), np.float32)
        results = engine.stream([white, white, {"color": white, "t": 1}, {"color": white, "frame_num": 3}])
        assert [each[0, 0, 0] for each in results] == pytest.approx([0, 11, 330, 33])


def test_geometry_that_fits_no_device_is_refused_and_a_model_before_it_is_tiled():
    image = picture(compact().graph, 60, 40, "uint8")
    with (
        d4r.Engine(d4r.load(fx="(flip)"), "vulkan", memory=9000) as engine,
        pytest.raises(d4r.InputError, match="cannot be tiled"),
    ):
        engine.run(image)
    model = chained("(flip)", compact(features=64))
    with d4r.Engine(model, "cpu", memory=500_000) as engine:
        results = list(engine.stream([image, image]))
        *network, effects = engine.executor.check(engine.prepare(image)).cuts
    assert len(network[0].rows) > 1 and len(effects.rows) == len(effects.columns) == 1
    np.testing.assert_allclose(results[1], on_cpu(compact(features=64), image)[:, ::-1], atol=1)


def test_the_longest_chain_runs():
    with d4r.Engine(
        d4r.load(fx=[{"op": "invert"}, {"op": "flip"}] * 499 + [{"op": "invert"}] * 2), "vulkan"
    ) as engine:
        np.testing.assert_array_equal(engine.run(IMAGE), 255 - IMAGE[:, ::-1])


def test_the_cache_drops_what_was_used_longest_ago(folder, monkeypatch):
    monkeypatch.setattr(cache.platformdirs, "user_cache_path", lambda *_, **__: folder / "cache")
    monkeypatch.setattr(cache, "MAX_BYTES", 35_000)
    entries = [cache.CacheEntry(name) for name in "abcd"]
    for age, entry in enumerate(entries[:3]):
        entry.write(bytes(10_000))
        os.utime(entry._path, (age, age))
    entries[0].read()
    entries[3].write(bytes(10_000))
    assert [entry.read() is not None for entry in entries] == [True, False, True, True]
