"""Plays the part of PyTorch on ROCm: it makes and reads DLPack tensors on a card.

Streams are given by DLPack's numbers, so 0 is the default stream. Nothing waits on the host but `read`, and
a tensor that is being freed.
"""

import ctypes
import os
import weakref
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import numpy as np
from numpy.lib.array_utils import byte_bounds

from d4r import DeviceError
from d4r_hip.native import call, current, hip

CPU, ROCM = 1, 10
_KINDS = hip.hipMemcpyKind
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@contextmanager
def new_stream(card=0):
    with current(card):
        stream = int(call("hipStreamCreateWithFlags", hip.hipStreamNonBlocking))
    try:
        yield stream
    finally:
        with current(card):
            with suppress(DeviceError):
                call("hipStreamSynchronize", stream)
            call("hipStreamDestroy", stream)


def _device_field(capsule):
    """Return the type and the number of a capsule's device. They follow the data pointer in a DLTensor."""
    name = _capsule_name(capsule)
    tensor = _capsule_pointer(capsule, name) + (32 if name == b"dltensor_versioned" else 0)
    return (ctypes.c_int32 * 2).from_address(tensor + 8)


def _view(address, like, owner=None):
    """Return an array at an address, laid out as another is. It keeps its owner alive."""
    interface = like.__array_interface__ | {"data": (address, False), "strides": like.strides}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))


def _free(process, card, streams, filled, host, device):
    if os.getpid() == process:
        with current(card):
            for stream in streams:  # A real hipFree waits too. A stream may have been destroyed.
                with suppress(DeviceError):
                    call("hipStreamSynchronize", stream or None)
            call("hipEventDestroy", filled)
            call("hipHostFree", host)
            call("hipFree", device)


class HipTensor:
    """A copy of an array on a card, with the array's strides, or with `strides` in bytes.

    The copy is only queued on `stream`, so a consumer that does not order itself after it reads poison.
    The memory is freed when the tensor and all its capsules have gone.
    """

    def __init__(self, array, stream=0, *, strides=None, card=0):
        layout = np.lib.stride_tricks.as_strided(array, strides=strides or array.strides)
        low, high = byte_bounds(layout)
        offset, self.card = layout.ctypes.data - low, card
        with current(card):
            host, device = int(call("hipHostMalloc", high - low, 0)), int(call("hipMalloc", high - low))
            _view(host + offset, layout)[...] = array
            call("hipMemcpyAsync", device, host, high - low, _KINDS.hipMemcpyHostToDevice, stream or None)
            self._filled = call("hipEventCreate")
            call("hipEventRecord", self._filled, stream or None)
        self.address, self._layout, self._streams = device + offset, layout, {stream}
        weakref.finalize(
            self, _free, os.getpid(), card, self._streams, self._filled, host, device
        ).atexit = False

    def __dlpack_device__(self):
        return ROCM, self.card

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        assert stream not in (1, 2), "ROCm has no such stream"
        if stream != -1:
            self._streams.add(stream)
            with current(self.card):
                call("hipStreamWaitEvent", stream or None, self._filled, 0)
        capsule = _view(self.address, self._layout, self).__dlpack__(max_version=max_version)
        _device_field(capsule)[:] = self.__dlpack_device__()
        return capsule


def read(tensor, stream=0):
    """Consume a ROCm tensor on a stream, and return its values as a NumPy array."""
    kind, card = tensor.__dlpack_device__()
    capsule = tensor.__dlpack__(stream=stream)
    assert tuple(_device_field(capsule)) == (kind, card) and kind == ROCM
    _device_field(capsule)[:] = CPU, 0  # NumPy then reads the layout for us, and calls the deleter.
    layout = np.from_dlpack(SimpleNamespace(__dlpack__=lambda **_: capsule))
    low, high = byte_bounds(layout)
    with current(card):
        host = int(call("hipHostMalloc", high - low, 0))
        try:
            call("hipMemcpyAsync", host, low, high - low, _KINDS.hipMemcpyDeviceToHost, stream or None)
            call("hipStreamSynchronize", stream or None)
            return _view(host + layout.ctypes.data - low, layout).copy()
        finally:
            call("hipHostFree", host)
