from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import d4r
from d4r.device import selection
from d4r.device.contract import Backend, DeviceInfo, UnavailableError
from d4r.runtime import gpu, opened
from d4r.testing.graphs import compact, picture
from d4r.testing.guard import GuardedBackend
from d4r_shaders import Target
from d4r_vulkan import VulkanBackend

MODEL = compact()
IMAGE = picture(MODEL.graph, 12, 10, "uint8")


@pytest.fixture(scope="module", params=["cpu", "vulkan", "wgpu"])
def engine(request):
    with d4r.Engine(MODEL, request.param) as engine:
        yield engine


@pytest.mark.parametrize("dtype", ["uint8", "uint16", ">u2", "float16", "float32", "float64"])
def test_the_same_type_comes_back(engine, dtype):
    result = engine.run(picture(MODEL.graph, 12, 10, dtype))
    assert (result.dtype, result.shape) == (dtype, (20, 24, 3))
    expected = engine.run(picture(MODEL.graph, 12, 10)).clip(0, 1)
    np.testing.assert_allclose(d4r.reference.to_unit(result).clip(0, 1), expected, atol=2 / 255)


def test_out_is_filled_and_returned_whatever_the_strides(engine):
    out = np.zeros((20, 48, 3), np.uint8)[:, ::2]
    assert engine.run(np.asfortranarray(IMAGE), out=out) is out
    np.testing.assert_array_equal(out, engine.run(IMAGE))


@pytest.mark.parametrize("shape", [(10, 12), (10, 12, 1)])
def test_grey_stays_grey(engine, shape):
    grey = IMAGE[..., :1]
    expected = (engine.run(grey.repeat(3, axis=2) / 255) @ [0.299, 0.587, 0.114]).clip(0, 1) * 255
    result = engine.run(grey.reshape(shape))
    assert result.shape == (20, 24, *shape[2:])
    np.testing.assert_allclose(result.reshape(20, 24), expected, atol=0.501)


@pytest.mark.parametrize(
    ("image", "out", "message"),
    [
        ([[1]], None, "must be a NumPy array"),
        (IMAGE[None], None, "H×W or H×W×C"),
        (IMAGE[:0], None, "not empty"),
        (IMAGE.astype(np.int64), None, "not int64"),
        (IMAGE[..., :2], None, "takes 3 channels, but the picture has 2"),
        (np.broadcast_to(np.uint8(0), (20_000, 20_000, 3)), None, "40000×40000; the limit"),
        (IMAGE, np.zeros((20, 24, 3)), r"uint8 array of shape \(20, 24, 3\)"),
        (IMAGE, np.broadcast_to(np.uint8(0), (20, 24, 3)), "writable"),
    ],
)
def test_wrong_arrays_are_explained(engine, image, out, message):
    with pytest.raises(d4r.InputError, match=message):
        engine.run(image, out=out)


def test_threads_can_share_an_engine(engine):
    images = [picture(MODEL.graph, 9 + seed % 3, 8, seed=seed) for seed in range(12)]
    with ThreadPoolExecutor(4) as pool:
        for result, image in zip(list(pool.map(engine.run, images)), images, strict=True):
            np.testing.assert_array_equal(result, engine.run(image))


def test_a_stream_may_reuse_its_array_and_be_interrupted(engine):
    def frames():
        frame = np.empty_like(IMAGE)
        for step in range(4):
            frame[...] = IMAGE // (step + 1)
            yield frame

    for step, result in enumerate(engine.stream(frames())):
        np.testing.assert_array_equal(result, engine.run(IMAGE // (step + 1)))
    next(engine.stream(frames()))


def test_large_frames_are_copied_in_bands(engine, monkeypatch):
    expected = engine.run(IMAGE)
    monkeypatch.setattr(opened, "_THREADED_COPY_BYTES", 1)
    np.testing.assert_array_equal(engine.run(IMAGE), expected)


def test_use_after_close_is_an_error():
    engine = d4r.Engine(MODEL, "vulkan")
    engine.close()
    engine.close()
    with pytest.raises(d4r.Error, match="closed"):
        engine.run(IMAGE)


@pytest.mark.usefixtures("silent_validation")
def test_long_work_is_cut_into_submissions(monkeypatch):
    model, backend = compact(depth=4), GuardedBackend(VulkanBackend())
    with d4r.Engine(model, "vulkan") as engine:
        expected = engine.run(IMAGE)
    one_layer = 2 * 16 * 16 * 9 * 12 * 10
    monkeypatch.setattr(gpu, "_submission_flops", lambda info: 2.5 * one_layer)
    with d4r.Engine(model, backend) as engine:
        engine.run(IMAGE)
        before = backend.submissions
        np.testing.assert_array_equal(engine.run(IMAGE), expected)
        assert backend.submissions - before == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "cuda"}, "no backend called 'cuda'; choose from auto, vulkan"),
        ({"precision": "f8"}, "f16 or f32"),
        ({"tile": 0}, "tile must be a positive"),
        ({"backend": "vulkan", "device": 99}, "no device matches 99"),
        ({"device": "no such card"}, "no device matches"),
    ],
)
def test_wrong_options_are_explained(options, message):
    with pytest.raises(d4r.InputError, match=message):
        d4r.Engine(MODEL, **options)


class Listing(Backend):
    """Only lists devices."""

    open = compile = None

    def __init__(self, name, *kinds):
        self.name, self.kinds = name, kinds

    def devices(self):
        if not self.kinds:
            raise UnavailableError("no driver")
        first = DeviceInfo(index=0, name="", kind="software", driver="", target=Target())
        return [
            replace(first, index=at, name=f"{kind} card", kind=kind) for at, kind in enumerate(self.kinds)
        ]


@pytest.mark.parametrize(
    ("first", "second", "device", "expected"),
    [
        (["software", "integrated"], ["integrated", "discrete"], None, ("second", 1)),
        (["software", "integrated"], ["integrated"], None, ("first", 1)),
        ([], ["integrated"], None, ("second", 0)),
        (["software"], [], None, None),
        (["discrete"], ["software"], "SOFT", ("second", 0)),
    ],
)
def test_auto_prefers_discrete_then_integrated_then_cpu(monkeypatch, first, second, device, expected):
    monkeypatch.setattr(selection, "backends", lambda: [Listing("first", *first), Listing("second", *second)])
    choice = selection.select("auto", device)
    assert (choice and (choice.backend.name, choice.info.index)) == expected
