"""Tensors of other libraries: on the host, and on the HIP stand-in's card. test_cuda.py has a real card's."""

import gc

import numpy as np
import pytest
import torch

import d4r
import hip_stand_in
from d4r.runtime import transfers
from d4r.testing.graphs import compact, picture
from d4r.testing.guard import GuardedBackend
from d4r.testing.temporal_suite import with_large_motion, without_layers
from d4r.tools.probes import rendered_frame
from d4r_hip import HipBackend
from hip_stand_in.tensors import HipTensor, new_stream, read

MODEL = compact()
IMAGES = [picture(MODEL.graph, 13, 10, "uint8", seed) for seed in range(9)]


@pytest.fixture(autouse=True)
def two_cards(cards):
    cards("gfx1030", "gfx1030")
    yield
    gc.collect()  # Tensors must be freed while their cards are there.


@pytest.fixture
def expected():
    with d4r.Engine(MODEL, "hip") as engine:
        return list(engine.stream(IMAGES))


def test_a_tensor_on_the_host_is_read_and_filled_in_place():
    with d4r.Engine(MODEL, "reference") as engine:
        wanted, out = engine.run(IMAGES[0]), torch.zeros((20, 26, 3), dtype=torch.uint8)
        planar = torch.tensor(IMAGES[0]).permute(2, 0, 1).contiguous()
        np.testing.assert_array_equal(torch.from_dlpack(engine.run(planar.permute(1, 2, 0))), wanted)
        engine.run(torch.tensor(IMAGES[0]), out=out)
    np.testing.assert_array_equal(out, wanted)


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        (torch.zeros((4, 4, 3), dtype=torch.bfloat16), "cannot be read through DLPack"),
        (torch.zeros((4, 4, 3), requires_grad=True), "detach"),
        (torch.zeros((4, 4, 3), dtype=torch.int32), "not int32"),
    ],
)
def test_an_unfit_tensor_is_explained(tensor, message):
    with d4r.Engine(MODEL, "cpu") as engine, pytest.raises(d4r.InputError, match=message):
        engine.run(tensor)


@pytest.mark.parametrize("options", [{}, {"tile": 6}])
def test_frames_never_touch_the_host_and_results_outlive_the_engine(expected, options):
    backend = GuardedBackend(HipBackend())
    with d4r.Engine(MODEL, backend, **options) as engine:
        results = [engine.run(HipTensor(each)) for each in IMAGES[:4]]
        results += engine.stream(map(HipTensor, IMAGES[4:8]))
        before = backend.staged_bytes
        results += engine.stream([HipTensor(IMAGES[8])])
        assert backend.pins == 0 and (options or backend.staged_bytes - before < IMAGES[8].nbytes)
    np.testing.assert_array_equal(list(map(read, results)), expected)


def test_streams_are_ordered_without_waiting_on_the_host(expected):
    with d4r.Engine(MODEL, "hip", "f16") as engine, new_stream() as producer, new_stream() as consumer:
        for each in IMAGES[:2]:
            read(engine.run(HipTensor(each)))
        tensor, before = HipTensor(IMAGES[2], producer), hip_stand_in.host_waits()
        result = engine.run(tensor)
        result.__dlpack__(stream=consumer)
        assert hip_stand_in.host_waits() == before
        np.testing.assert_array_equal(read(result, consumer), expected[2])


@pytest.mark.parametrize("view", [np.s_[::-1, ::2], np.s_[2:7, 3:], np.s_[..., 1], np.s_[..., ::-1]])
@pytest.mark.parametrize("dtype", ["uint8", "float16"])
def test_any_strides_are_gathered_on_the_card(view, dtype):
    image = picture(MODEL.graph, 13, 10, dtype)[view]
    with d4r.Engine(MODEL, "hip") as engine:
        np.testing.assert_array_equal(read(engine.run(HipTensor(image))), engine.run(image))


def test_out_on_the_host_receives_a_result_and_out_on_the_card_is_refused(expected):
    with d4r.Engine(MODEL, "hip") as engine:
        np.testing.assert_array_equal(
            engine.run(HipTensor(IMAGES[0]), out=np.empty_like(expected[0])), expected[0]
        )
        with pytest.raises(d4r.InputError, match="must be on the host"):
            engine.run(HipTensor(IMAGES[0]), out=HipTensor(expected[0]))


def test_a_tensor_on_another_card_is_copied(expected):
    class Elsewhere(HipTensor):
        def __dlpack__(self, *, dl_device=None, **options):
            return IMAGES[0].__dlpack__(**options) if dl_device == (1, 0) else super().__dlpack__(**options)

    with d4r.Engine(MODEL, "hip") as engine:
        np.testing.assert_array_equal(engine.run(Elsewhere(IMAGES[0], card=1)), expected[0])


def test_an_overflow_is_redone_before_a_result_is_taken_or_else_is_an_error():
    safe, unsafe = np.float32(IMAGES[0]) / 255, np.float32(IMAGES[0]) * 1e4
    with d4r.Engine(MODEL, "hip", "f32") as engine:
        wanted = engine.run(unsafe)
    with d4r.Engine(MODEL, "hip") as engine:
        read(engine.run(HipTensor(safe)))
        with pytest.warns(d4r.AccuracyWarning, match="f32"):
            np.testing.assert_array_equal(read(engine.run(HipTensor(unsafe))), wanted)
    with d4r.Engine(MODEL, "hip", "f16") as engine:
        for each in (safe, unsafe):
            read(engine.run(HipTensor(each)))
        with pytest.warns(d4r.AccuracyWarning), pytest.raises(d4r.DeviceError, match="may have been wrong"):
            engine.run(safe)
        np.testing.assert_array_equal(read(engine.run(HipTensor(unsafe))), wanted)


@pytest.mark.full
def test_temporal_frames_of_changing_sizes_and_strides_share_their_memory(monkeypatch):
    """The colour is planar, so its strides follow its size. The motion has the output's size."""

    def on_card(frame):
        planar = np.moveaxis(np.moveaxis(frame["color"], 2, 0).copy(), 0, 2)
        return frame | {"color": HipTensor(planar), "motion": HipTensor(frame["motion"])}

    sizes, blocks = [(80, 70), (80, 70), (64, 64), (71, 69), (71, 69)], []
    frames = [with_large_motion(rendered_frame(*size, 0), (96, 80)) for size in sizes]
    monkeypatch.setattr(
        transfers, "Block", lambda *each, make=transfers.Block: blocks.append(1) or make(*each)
    )
    model, backend, counts = without_layers(), GuardedBackend(HipBackend()), []
    with d4r.Engine(model, backend, output_size=(96, 80)) as engine:
        for frame in frames:
            result = read(engine.run(**on_card(frame)))
            engine.save_state()  # This waits for the frame, so that only one is in flight.
            gc.collect()
            counts.append((backend.held_bytes, len(blocks)))
    with d4r.Engine(model, "hip", output_size=(96, 80)) as engine:
        np.testing.assert_array_equal(result, list(engine.stream(frames))[-1])
    assert len(set(counts)) == 1
