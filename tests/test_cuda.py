"""Frames that stay on an NVIDIA card, between PyTorch or CuPy and the vulkan backend."""

import numpy as np
import pytest
import torch

import d4r
from d4r.testing.graphs import compact
from d4r.testing.temporal_suite import without_layers
from d4r.tools.probes import rendered_frame

pytestmark = [
    pytest.mark.full,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs PyTorch with CUDA"),
]

MODEL = compact()
IMAGES = np.random.default_rng(0).integers(0, 256, (9, 270, 481, 3), np.uint8)
SECOND = 1_500_000_000
"""A kernel that spins for so many cycles takes about that long."""


def taken(result):
    tensor = torch.from_dlpack(result)
    assert tensor.is_cuda
    return tensor.cpu().numpy()


@pytest.fixture(scope="module")
def expected():
    with d4r.Engine(MODEL, "vulkan") as engine:
        return list(engine.stream(IMAGES))


@pytest.mark.parametrize("options", [{}, {"tile": 100}, {"precision": "f16"}])
def test_results_stay_on_the_card_and_outlive_the_engine(expected, options):
    with d4r.Engine(MODEL, "vulkan", **options) as engine:
        results = [engine.run(torch.tensor(each).cuda()) for each in IMAGES]
    np.testing.assert_array_equal(list(map(taken, results)), expected)


def test_any_strides_and_types(expected):
    with d4r.Engine(MODEL, "vulkan") as engine:
        planar = torch.tensor(IMAGES[0]).cuda().permute(2, 0, 1).contiguous()
        np.testing.assert_array_equal(taken(engine.run(planar.permute(1, 2, 0))), expected[0])
        for image in (
            IMAGES[0] / np.float16(255),
            IMAGES[0] / np.float32(255),
            IMAGES[0].astype(np.uint16) * 257,
        ):
            for part in (np.s_[3:90:2, 5:77], np.s_[..., 1]):
                result = engine.run(torch.tensor(image).cuda()[part])
                np.testing.assert_array_equal(taken(result), engine.run(image[part]))


@pytest.mark.parametrize("backend", ["cpu", "vulkan"])
def test_what_cannot_stay_on_the_card_is_copied(backend):
    with d4r.Engine(MODEL, backend) as engine:
        np.testing.assert_array_equal(
            engine.run(torch.tensor(IMAGES[0] / 255).cuda()), engine.run(IMAGES[0] / 255)
        )


def test_the_host_does_not_wait_for_a_busy_stream(expected):
    source, image, side = torch.tensor(IMAGES[1]).cuda(), torch.tensor(IMAGES[0]).cuda(), torch.cuda.Stream()
    with d4r.Engine(MODEL, "vulkan", "f16") as engine:
        for _ in range(4):
            taken(engine.run(image))
        torch.cuda._sleep(1), image.clone().zero_().copy_(source)  # CUDA waits as it loads each kernel.
        with torch.cuda.stream(side):
            torch.cuda._sleep(SECOND)
            image.copy_(source)
            result = engine.run(image)
            image.zero_()
        tensor = torch.from_dlpack(result)
        assert not side.query()
        np.testing.assert_array_equal(tensor.cpu().numpy(), expected[1])


def test_a_result_is_not_overwritten_while_a_stream_still_reads_it(expected):
    side = torch.cuda.Stream()
    with d4r.Engine(MODEL, "vulkan") as engine:
        result = engine.run(torch.tensor(IMAGES[0]).cuda())
        with torch.cuda.stream(side):
            tensor = torch.from_dlpack(result)
            torch.cuda._sleep(SECOND // 4)
            late = tensor.clone()
        del result, tensor
        np.testing.assert_array_equal(taken(engine.run(torch.tensor(IMAGES[1]).cuda())), expected[1])
        side.synchronize()
        np.testing.assert_array_equal(late.cpu().numpy(), expected[0])


def test_a_stream_may_reuse_its_tensor(expected):
    def frames():
        frame = torch.empty(IMAGES.shape[1:], dtype=torch.uint8, device="cuda")
        for each in torch.tensor(IMAGES).cuda():
            yield frame.copy_(each)

    with d4r.Engine(MODEL, "vulkan") as engine:
        np.testing.assert_array_equal(list(map(taken, engine.stream(frames()))), expected)


def test_an_overflow_is_redone_before_the_result_is_taken():
    image = np.float32(IMAGES[0]) * 1e4
    with d4r.Engine(MODEL, "vulkan", "f32") as wide, d4r.Engine(MODEL, "vulkan") as engine:
        taken(engine.run(torch.tensor(image / 1e7).cuda()))
        with pytest.warns(d4r.AccuracyWarning, match="f32"):
            np.testing.assert_array_equal(taken(engine.run(torch.tensor(image).cuda())), wide.run(image))


def test_temporal_frames():
    frames = [rendered_frame(97, 64, number) for number in range(5)]
    with d4r.Engine(without_layers(), "vulkan") as host, d4r.Engine(host.model, "vulkan") as engine:
        for frame in frames:
            tensors = {name: torch.tensor(frame[name]).cuda() for name in ("color", "motion", "depth")}
            np.testing.assert_array_equal(taken(engine.run(**frame | tensors)), host.run(**frame))


def test_cupy(expected):
    cupy = pytest.importorskip("cupy")
    with d4r.Engine(MODEL, "vulkan") as engine, cupy.cuda.Stream(non_blocking=True):
        flipped = cupy.asarray(IMAGES[0][::-1].copy())[::-1]
        np.testing.assert_array_equal(cupy.from_dlpack(engine.run(flipped)).get(), expected[0])
