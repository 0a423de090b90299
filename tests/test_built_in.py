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
import restore
import scenes
from d4r.formats import package
from d4r.media.pictures import read_picture
from d4r.metrics import psnr
from d4r.networks.temporal import preset_of
from helpers import ROOT, d4r_command
from recorder import assert_same_graph

RENDER, OUTPUT = (64, 64), (128, 128)
PICTURES = {2: "picture", 3: "picture-x3", 4: "picture-x4"}
RESTORERS = {1: "restore-x1", 2: "restore", 4: "restore-x4"}
SMALL = np.random.default_rng(0).random((10, 12, 3), np.float32)


def enlarged(model, image, backend="cpu", **options):
    with d4r.Engine(model, backend, **options) as engine:
        return engine.run(image)


@pytest.fixture
def temporal():
    with d4r.Engine(d4r.load("temporal"), "cpu") as engine:
        yield engine


def test_they_are_small_and_licensed():
    paths = list((ROOT / "core/d4r/built_in").glob("*.d4r"))
    assert sum(path.stat().st_size for path in paths) < 6e6
    assert [d4r.load(path).licence for path in paths] == ["CC-BY-4.0"] * len(paths)
    assert d4r.load().name == "picture"
    assert {d4r.load(name).safe_precision for name in (*PICTURES.values(), *RESTORERS.values())} == {"f16"}


@pytest.mark.parametrize("scale", PICTURES)
@pytest.mark.parametrize("way", ["BICUBIC", "BOX", "BILINEAR", "LANCZOS", "JPEG"])
@pytest.mark.parametrize("subject", ["cat", "text"])
def test_the_picture_upscaler_beats_bicubic(subject, way, scale):
    cat = Image.open(ROOT / "examples/chelsea.png").convert("RGB").crop((120, 60, 252, 192))
    truth = cat if subject == "cat" else drawings.text(np.random.default_rng(1), 132)
    small = truth.resize((132 // scale,) * 2, Image.Resampling[way.replace("JPEG", "BICUBIC")])
    small = np.asarray(quality.as_jpeg(small) if way == "JPEG" else small)
    ours, plain = (enlarged(d4r.load(name), small, scale=scale) for name in ("picture", "bicubic"))
    assert psnr(ours, np.asarray(truth)) > psnr(plain, np.asarray(truth))


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        *((name, "cpu") for name in (*PICTURES.values(), *RESTORERS.values())),
        ("picture", "vulkan"),
        *(pytest.param(name, "wgpu", marks=pytest.mark.full) for name in PICTURES.values()),
    ],
)
def test_flat_colours_come_back_exactly_to_the_border(name, backend):
    with d4r.Engine(d4r.load(name), backend) as engine:
        for colour in (*np.random.default_rng(0).integers(256, size=(12, 3)), 0, 255):
            assert (engine.run(np.full((5, 7, 3), colour, np.uint8)) == colour).all()


@pytest.mark.parametrize("name", PICTURES.values())
def test_brightness_and_tint_pass_through(name):
    model, tint = d4r.load(name), np.float32([0.5, 2, -1])
    plain = enlarged(model, SMALL)
    np.testing.assert_allclose(enlarged(model, SMALL * 1000) / 1000, plain, atol=1e-4)
    np.testing.assert_allclose(enlarged(model, SMALL + tint) - tint, plain, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "scales"),
    [
        ({"scale": 3}, [3]),
        ({"scale": 4}, [4]),
        ({"output_size": (36, None)}, [3]),
        ({"scale": 6}, [3, 2]),
        ({"scale": 8}, [4, 2]),
        ({"scale": 2.4}, [2]),
        ({"scale": 2.5}, [3]),
        ({"scale": 3.5}, [4]),
    ],
)
def test_the_size_picks_the_native_scales(options, scales):
    """A package of the same network has no others to pick."""
    series = d4r.load([ROOT / f"core/d4r/built_in/{PICTURES[each]}.d4r" for each in scales], fx="(invert)")
    picked, expected = (
        enlarged(each, SMALL, **options) for each in (d4r.load("picture", fx="(invert)"), series)
    )
    np.testing.assert_allclose(picked, expected, atol=1e-5)


@pytest.mark.parametrize(("scale", "native"), [(1, 1), (1.5, 2), (2, 2), (3, 4), (4, 4)])
def test_the_size_picks_one_of_the_restorers(scale, native):
    picked, expected = (
        enlarged(d4r.load(each), SMALL, scale=scale)
        for each in ("restore", ROOT / f"core/d4r/built_in/{RESTORERS[native]}.d4r")
    )
    np.testing.assert_allclose(picked, expected, atol=1e-5)


@pytest.mark.parametrize("scale", RESTORERS)
def test_restore_beats_bicubic_on_video_and_scans(scale):
    with d4r.Engine(d4r.load("restore"), "cpu", scale=scale) as engine:
        for given, truth in (restore.filmed(restore.cartoon(), scale), restore.scanned(scale)):
            ours, plain = engine.run(np.asarray(given)), given.resize(truth.size, Image.Resampling.BICUBIC)
            assert restore.score(ours, truth, scale) > restore.score(plain, truth, scale)


def test_a_changed_network_has_no_stand_ins():
    model = d4r.load("picture", residual="nearest")
    np.testing.assert_allclose(
        enlarged(model, SMALL, scale=4), enlarged(model, enlarged(model, SMALL)), atol=1e-4
    )


def test_the_temporal_upscaler_beats_the_plain_ones_on_another_renderer(temporal):
    frames = islice(ray_tracer.film(100, RENDER, OUTPUT, 2, 9), 12)
    lanczos, hand_written, ours = quality.scores(quality.upscaled(temporal, frames))[8:].mean(0)
    assert ours > lanczos + 3 and ours > hand_written + 1


@pytest.mark.parametrize(
    ("ldr", "fine", "output"), [(True, False, OUTPUT), (False, True, OUTPUT), (False, False, RENDER)]
)
def test_it_does_so_in_ldr_with_fine_motion_and_without_enlarging(ldr, fine, output):
    frames = islice(ray_tracer.film(100, RENDER, output, 2, 9, fine=fine), 10)
    with d4r.Engine(d4r.load("temporal", ldr=ldr), "cpu", output_size=output) as engine:
        lanczos, hand_written, ours = quality.scores(quality.upscaled(engine, frames, ldr=ldr))[8:].mean(0)
    assert ours > lanczos + 3 and ours > hand_written + 0.5


def test_a_cut_leaves_no_ghost(temporal):
    old, new = (list(islice(scenes.film(seed, RENDER, OUTPUT, 1, 4), 4)) for seed in (150, 100))
    # A film is shown at its first frame's exposure, so both must start alike for their scores to compare.
    films = chain(old, new), chain(old[:1], [new[0] | {"reset": True}], new[1:])
    after_cut, after_reset = (quality.scores(quality.upscaled(temporal, each))[-1, 2] for each in films)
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
    assert done.returncode == 0 and "cannot record" not in done.stderr
    assert_same_graph(d4r.load(tmp_path / "m").graph, d4r.load("temporal").graph)


def test_an_export_of_weights_with_the_old_rule_says_what_it_loses(tmp_path):
    swapped = replace(preset_of(d4r.load("temporal")), swaps_near_and_far=True)
    package.write(swapped.model("old"), tmp_path / "old.d4r")
    done = d4r_command("export", tmp_path / "old.d4r", "--format", "preset", "-o", tmp_path / "m")
    assert done.returncode == 0 and "a preset folder cannot record" in done.stderr


@pytest.mark.parametrize("backend", ["wgpu", pytest.param("vulkan", marks=pytest.mark.full)])
@pytest.mark.parametrize("name", ["picture", "temporal"])
def test_they_pass_verify(name, backend):
    """Trained layers flip more FP8 codes than seeded ones."""
    done = d4r_command("verify", name, "--backend", backend)
    assert done.returncode == 0, done.stderr
