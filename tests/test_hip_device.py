"""These tests hold the HIP device to the contract's optional abilities, on the stand-in runtime."""

import ctypes
import gc
import mmap
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest

import d4r
import hip_stand_in
from d4r.device.contract import Binding, Download, Launch, Upload
from d4r.errors import DeviceLostError, OutOfMemoryError
from d4r_hip import HipBackend
from d4r_hip.native import call, current, hip
from d4r_shaders import Buffer, f32, kernel, local_index
from hip_stand_in.tensors import HipTensor, new_stream, read

CARD = 1
VALUES = np.arange(32, dtype=np.float32)
SIZE = VALUES.nbytes


@pytest.fixture
def backend(cards):
    cards("gfx906", "gfx1100")
    return HipBackend()


@pytest.fixture
def device(backend):
    """The tests leave their resources open, so this also checks that closing the device frees them."""
    gc.collect()
    before = hip_stand_in.open_handles()
    with backend.open(backend.devices()[0]) as opened:
        yield opened
    gc.collect()
    assert hip_stand_in.open_handles() == before and call("hipGetDevice") == 0


@pytest.fixture
def doubler(backend):
    """Give a kernel that doubles its source, as a plain record, and its code."""
    target = backend.devices()[0].target

    @kernel(target, workgroup_size=32)
    def double():
        value = Buffer("source", f32)[local_index()]
        Buffer("result", f32, writable=True)[local_index()] = value * 2.0

    fields = ("name", "key", "workgroup_size", "buffers", "matrix")
    return SimpleNamespace(**{each: getattr(double, each) for each in fields}), backend.compile(
        double, target
    )


@pytest.fixture(params=["default", "created"])
def stream(request, device):
    with new_stream(CARD) as created:
        yield created if request.param == "created" else 0


def doubling(device, doubler):
    source, result = device.allocate(SIZE), device.allocate(SIZE)
    bindings = [Binding(source, 0, SIZE), Binding(result, 0, SIZE)]
    return source, Launch(device.load(*doubler), bindings, (1, 1, 1)), result


def pinned_pages(device):
    pages = np.frombuffer(mmap.mmap(-1, 2 * mmap.PAGESIZE), np.uint8)
    return pages, device.pin(pages.ctypes.data, pages.size)


def three_queues(device, doubler):
    """Return recordings that upload, double and download, and the pinned array that they read and write."""
    (pages, memory), (source, launch, result) = pinned_pages(device), doubling(device, doubler)
    at = mmap.PAGESIZE - 12
    values = pages[at:][:SIZE].view(np.float32)
    values[:] = VALUES
    return (
        device.record_copies([Upload(memory.part(at, SIZE), source)], "upload"),
        device.record([launch]),
        device.record_copies([Download(result, memory.part(at, SIZE))], "download"),
        values,
    )


def values_in(memory, stream):
    """Read shared memory as another library would, on its own stream."""
    with current(CARD):
        host = int(call("hipHostMalloc", SIZE, 0))
        try:
            kind = hip.hipMemcpyKind.hipMemcpyDeviceToHost
            call("hipMemcpyAsync", host, memory.address, SIZE, kind, stream or None)
            call("hipStreamSynchronize", stream or None)
            return np.frombuffer(ctypes.string_at(host, SIZE), np.float32)
        finally:
            call("hipHostFree", host)


def test_free_memory_follows_allocations(device):
    free = device.free_memory()
    with device.allocate(1 << 20):
        assert device.free_memory() == free - (1 << 20)
        with pytest.raises(OutOfMemoryError):
            device.allocate(free)
    assert device.free_memory() == free


def test_three_queues_work_in_order_on_pinned_memory(device, doubler):
    upload, compute, download, values = three_queues(device, doubler)
    for factor in (2, 4):
        waits = hip_stand_in.host_waits()
        upload.submit_after(compute)
        compute.submit_after(upload)
        download.submit_after(compute)
        assert hip_stand_in.host_waits() == waits
        download.wait()
        np.testing.assert_array_equal(values, VALUES * factor)


def test_the_stand_in_catches_queues_that_nothing_orders(device, doubler):
    upload, compute, download, values = three_queues(device, doubler)
    upload.submit()
    upload.wait()
    compute.submit()
    download.submit()
    download.wait()
    assert np.isnan(values).all()
    upload.submit()  # It overwrites what the launch has yet to read.
    with pytest.raises(DeviceLostError, match="hipErrorLaunchFailure"):
        upload.wait()


def test_synchronize_waits_for_every_queue(device, doubler):
    upload, compute, download, values = three_queues(device, doubler)
    upload.submit()
    device.synchronize()
    compute.submit()
    device.synchronize()
    download.submit()
    np.testing.assert_array_equal(values, VALUES)
    device.synchronize()
    np.testing.assert_array_equal(values, VALUES * 2)


def test_memory_is_pinned_once_and_only_while_it_is_open(device):
    pages, memory = pinned_pages(device)
    assert device.pin(pages.ctypes.data, pages.size) is None
    assert hip.hipGetLastError()[0] == hip.hipError_t.hipSuccess
    with pytest.raises(ValueError, match="do not lie within"):
        memory.part(pages.size - 4, 5)
    upload = device.record_copies([Upload(memory.part(1, 3), device.allocate(16))], "upload")
    memory.close()
    with pytest.raises(d4r.DeviceError, match="hipErrorInvalidValue"):
        upload.submit()
    assert device.pin(pages.ctypes.data, pages.size)


@pytest.mark.parametrize("omitted", [None, "wait_for", "hand_over"])
def test_a_frame_stays_on_the_card_and_the_host_never_waits(device, doubler, stream, omitted):
    interop, (source, launch, result) = device.interop(), doubling(device, doubler)
    assert interop.dlpack_device == (10, CARD)
    tensor, given, taken = HipTensor(VALUES, stream, card=CARD), *map(interop.allocate, (SIZE, SIZE))
    recording = device.record(
        [Upload(given.part(0, SIZE), source), launch, Download(result, taken.part(0, SIZE))]
    )
    waits = hip_stand_in.host_waits()
    interop.copy(given, tensor.address, SIZE, stream)
    interop.wait_for(-1 if omitted == "wait_for" else stream)
    recording.submit()
    interop.hand_over(-1 if omitted == "hand_over" else stream)
    assert hip_stand_in.host_waits() == waits
    if omitted:
        with pytest.raises(DeviceLostError, match="hipErrorLaunchFailure"):
            values_in(taken, stream)
    else:
        np.testing.assert_array_equal(values_in(taken, stream), VALUES * 2)


@pytest.mark.parametrize("number", [1, 2])
def test_the_default_streams_of_cuda_are_refused(device, number):
    with pytest.raises(d4r.InputError, match="not a stream on ROCm"):
        device.interop().hand_over(number)


def test_shared_memory_outlives_its_device_until_it_is_collected(backend):
    gc.collect()
    before = hip_stand_in.open_handles()
    with backend.open(backend.devices()[0]) as device, (interop := device.interop()).allocate(SIZE) as memory:
        tensor = HipTensor(VALUES, card=CARD)
        interop.copy(memory, tensor.address, SIZE, 0)
        del tensor
    np.testing.assert_array_equal(values_in(memory, 0), VALUES)
    assert hip_stand_in.open_handles() == before + 1
    del memory
    assert hip_stand_in.open_handles() == before


@pytest.mark.parametrize("strides", [None, (4, 64), (-40, 8)])
def test_the_stand_in_tensor_is_read_back_on_another_stream(device, stream, strides):
    array = VALUES.reshape(8, 4)
    with new_stream(CARD) as producer:
        tensor = HipTensor(array, producer, strides=strides, card=CARD)
        np.testing.assert_array_equal(read(tensor, stream), array)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_interrupt_at_any_line_of_a_capture_or_a_submit_leaves_a_device_that_closes(backend, doubler):
    def interrupt(frame, event, _):
        nonlocal left
        left -= event == "line"
        if left < 0:
            raise KeyboardInterrupt
        return interrupt

    def recover():
        device.synchronize()
        source.close()
        device.close()

    leaks = []
    with ThreadPoolExecutor(1) as other_thread:
        for moment in count():
            before, device = hip_stand_in.open_handles(), backend.open(backend.devices()[0])
            source, launch, result = doubling(device, doubler)
            staging, left = device.allocate_staging(SIZE, "upload"), moment
            try:
                sys.settrace(interrupt)
                device.record([Upload(staging, source), launch, Download(result, staging)]).submit()
            except KeyboardInterrupt:
                pass
            finally:
                sys.settrace(None)
                call("hipSetDevice", 0)
            other_thread.submit(recover).result()
            leaks.append(hip_stand_in.open_handles() - before)
            if left >= 0:
                break
    # A handle is lost if the interrupt comes between its creation and its being noted.
    assert moment > 100 and max(leaks) <= 1 and leaks[-1] == 0
