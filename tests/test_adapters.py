"""One-channel models on colour pictures, and frames that are redone in f32."""

import numpy as np
import pytest

import d4r
from d4r.formats import package
from d4r.graph import Conv
from d4r.graph.conversions import LUMA
from d4r.media.pictures import Bitmap, read_picture, write_picture
from d4r.testing.graphs import Sketch, compact, picture
from helpers import d4r_command

RGB = picture(compact().graph, 9, 7)


def run(model, image, backend="cpu"):
    with d4r.Engine(model, backend) as engine:
        return engine.run(image)


def packed(model, folder):
    package.write(model, folder / "net.d4r")
    return folder / "net.d4r"


def test_an_upscaler_takes_the_luma_and_bicubic_the_rest():
    model = compact(channels=1)
    result, plain = run(model, RGB), run(d4r.load("bicubic"), RGB)
    np.testing.assert_allclose(result @ LUMA, run(model, RGB @ LUMA), atol=1e-5)
    np.testing.assert_allclose(np.diff(result), np.diff(plain), atol=1e-5)
    np.testing.assert_allclose(run(model, RGB, "vulkan"), result, atol=2 / 255)


def test_a_denoiser_takes_each_channel_and_an_upscaler_can_be_told_to(tmp_path):
    for grey, model in (
        (compact(1, scale=1), None),
        (compact(1), d4r.load(packed(compact(1), tmp_path), colour="channels")),
    ):
        expected = np.dstack([run(grey, RGB[..., channel]) for channel in range(3)])
        np.testing.assert_allclose(run(model or grey, RGB), expected, atol=1e-5)


def test_effects_follow_the_colour_result(tmp_path):
    path = packed(compact(channels=1), tmp_path)
    np.testing.assert_allclose(
        run(d4r.load(path, fx="(invert)"), RGB), 1 - run(d4r.load(path), RGB), atol=1e-5
    )


@pytest.mark.parametrize(
    ("options", "message"), [({"colour": "luma"}, "one channel"), ({"value_range": 0}, "positive number")]
)
def test_an_option_that_cannot_apply_is_refused(options, message):
    with pytest.raises(d4r.InputError, match=message):
        d4r.load("bicubic", **options)


def overflowing():
    """The identity, by way of values that pass f16's range above code 238."""
    net = Sketch(3)
    net.add(
        Conv(np.eye(3, dtype="f4")[..., None, None] / 70_000), net.apply("mul", net.input, constant=70_000)
    )
    return net.model()


@pytest.mark.parametrize("unsafe", [0, 2, 4])
def test_a_stream_redoes_its_frames_though_their_array_was_reused(unsafe):
    def frames():
        reused = np.empty((5, 6, 3), np.uint8)
        for number in range(5):
            reused[...] = 250 if number == unsafe else 10 * number
            yield reused

    with d4r.Engine(overflowing(), "wgpu", "f16") as engine, pytest.warns(d4r.AccuracyWarning, match="f32"):
        codes = [set(result.ravel().tolist()) for result in engine.stream(frames())]
    assert codes == [{250 if number == unsafe else 10 * number} for number in range(5)]


@pytest.mark.parametrize("precision", ["f16", "auto"])
def test_the_command_says_that_it_went_on_in_f32_unless_the_probes_foresaw_it(tmp_path, precision):
    image = np.full((4, 4, 3), (255, 7, 99), np.uint8)
    write_picture(tmp_path / "in.png", Bitmap(image, None))
    model = packed(overflowing(), tmp_path)
    done = d4r_command(
        "run",
        tmp_path / "in.png",
        "-o",
        tmp_path / "out.png",
        "-m",
        model,
        "--backend",
        "wgpu",
        "--precision",
        precision,
    )
    says_so = "d4r: the network's values went beyond the range of f16" in done.stderr
    assert (done.returncode, says_so) == (0, precision == "f16")
    np.testing.assert_array_equal(read_picture(tmp_path / "out.png").colour, image)
