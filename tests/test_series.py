"""Models in series, and a network that runs again for a larger result."""

from pathlib import Path

import numpy as np
import pytest

import d4r
from d4r.formats import package
from d4r.graph import Conv, Pool
from d4r.media.pictures import Bitmap, read_picture, write_picture
from d4r.networks import cnn2
from d4r.networks.series import in_series
from d4r.testing.graphs import Sketch, compact, picture, pooling, stretching
from helpers import d4r_command

RGB = picture(compact().graph, 9, 7)
DATA = Path(__file__).parent / "data"


def run(model, image, backend="cpu", values=(), **options):
    with d4r.Engine(model, backend, "f32", **options) as engine:
        return engine.run(image, **dict(values))


def in_turn(models, image):
    for model in models:
        image = run(model, image)
    return image


def fussy():
    """It loses a margin, and needs a multiple of 4 and a minimum."""
    net = Sketch(3)
    inner = net.add(
        Conv(np.eye(3, dtype="f4")[..., None, None].repeat(5, 2).repeat(5, 3) / 25, padding=(0,) * 4),
        net.input,
    )
    small = net.add(Pool("mean", (4, 4), stride=(4, 4), padding=(0,) * 4), inner)
    net.apply("add", net.resize(small, 4), inner)
    return net.model()


@pytest.mark.parametrize(
    "second", [compact(scale=3), compact(1), fussy(), pooling(), stretching(), d4r.load(DATA / "cnn2_v2.bin")]
)
def test_a_series_gives_what_its_models_give_in_turn(second):
    models = [compact(), second]
    np.testing.assert_allclose(run(in_series(models), RGB), in_turn(models, RGB), atol=1e-5)


def test_a_multiple_is_met_after_a_scale_that_does_not_divide_it():
    models = [compact(scale=3), fussy()]
    result, expected = run(in_series(models), RGB), in_turn(models, RGB)
    np.testing.assert_allclose(result[:-8, :-8], expected[:-8, :-8], atol=1e-5)
    assert result.shape == expected.shape


def test_effects_and_cnn2_keep_their_places_in_a_series_on_a_device(tmp_path):
    package.write(d4r.load("bicubic", fx="(vignette)"), tmp_path / "first.d4r")
    names = [tmp_path / "first.d4r", DATA / "cnn2_v2.bin", "bicubic"]
    expected = in_turn(map(d4r.load, names), RGB)
    for backend in ("cpu", "vulkan"):
        np.testing.assert_allclose(run(d4r.load(names), RGB, backend, tile=4), expected, atol=1e-3)


def test_cnn2_does_not_hide_an_overflow_in_the_model_before_it():
    net = Sketch(3)
    identity = np.eye(3, dtype="f4")[..., None, None]
    net.add(Conv(identity / 30_000), net.add(Conv(identity * 300), net.add(Conv(identity * 300), net.input)))
    models = [net.model(), cnn2.build("dim", [np.full((4, 12, 1, 1), 0.03, "f4")])]
    with d4r.Engine(in_series(models), "vulkan", "f16") as engine, pytest.warns(d4r.AccuracyWarning):
        np.testing.assert_allclose(engine.run(RGB), in_turn(models, RGB), atol=1e-4)


def test_a_mask_moves_with_effects_within_a_series():
    model = in_series(
        [d4r.load("bicubic", fx="(zoom :amount 2 :center_x 3 :center_y 2)"), d4r.load("bicubic")]
    )
    with d4r.Engine(model, "cpu") as engine:
        frame = engine.submit(engine.prepare(RGB, masks=[RGB[..., 0]]))
        np.testing.assert_allclose(frame.result()[..., :1], frame.masks()[0], atol=1e-5)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["bicubic", "temporal"], "run it alone"),
        (["bicubic-x4"] * 3, "cannot follow bicubic-x4.*limit is 16"),
    ],
)
def test_a_series_that_cannot_run_is_refused(names, message):
    with pytest.raises(d4r.InputError, match=message):
        d4r.load(names)


@pytest.mark.parametrize(
    ("options", "passes", "rest"),
    [
        ({"scale": 4}, 2, {}),
        ({"output_size": (RGB.shape[1] * 8, None)}, 3, {}),
        ({"scale": 3}, 2, {"output_size": (RGB.shape[1] * 3, RGB.shape[0] * 3)}),
        ({"scale": 2.5}, 1, {"scale": 1.25}),
        ({"scale": 32}, 4, {"scale": 2}),
    ],
)
def test_a_larger_result_runs_the_network_again(options, passes, rest):
    expected = run(d4r.load(fx="(invert) (invert)"), in_turn([compact()] * passes, RGB), **rest)
    np.testing.assert_allclose(run(compact(), RGB, **options), expected, atol=1e-4)


def test_only_the_upscaler_runs_again_even_in_a_package(tmp_path):
    before, upscaler, after = compact(scale=1), compact(), fussy()
    package.write(in_series([before, upscaler, after]), tmp_path / "all.d4r")
    model = d4r.load(tmp_path / "all.d4r", fx="(invert)")
    expected = 1 - in_turn([before, upscaler, upscaler, after], RGB)
    np.testing.assert_allclose(run(model, RGB, scale=4), expected, atol=1e-3)


@pytest.mark.parametrize("times", [2, 3, 4])
def test_the_picture_to_blend_with_may_have_the_size_of_either_pass(times):
    other = np.full((RGB.shape[0] * times, RGB.shape[1] * times, 3), 0.25, np.float32)
    result = run(d4r.load("picture", fx="(blend :amount 1)"), RGB, values={"other": other}, scale=4)
    np.testing.assert_allclose(result, np.full((RGB.shape[0] * 4, RGB.shape[1] * 4, 3), 0.25), atol=1e-5)


@pytest.mark.parametrize(
    ("arguments", "loaded", "options"),
    [
        (("-m", "picture", "-m", "bicubic-x3"), {"source": ["picture", "bicubic-x3"]}, {}),
        (("--fx", "(invert)", "--scale", 4), {"source": "picture-x4", "fx": "(invert)"}, {}),
        (("--fx", "(invert)", "--size", "4x"), {"fx": "(invert)"}, {"output_size": (4, None)}),
    ],
)
def test_the_command_runs_what_its_options_ask_for(tmp_path, arguments, loaded, options):
    image = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
    write_picture(tmp_path / "in.png", Bitmap(image))
    done = d4r_command("run", tmp_path / "in.png", "-o", tmp_path / "out.png", *arguments, "--backend", "cpu")
    assert done.returncode == 0, done.stderr
    expected = run(d4r.load(**loaded), image, **options)
    np.testing.assert_array_equal(read_picture(tmp_path / "out.png").colour, expected)
