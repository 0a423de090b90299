"""Exchanges frames with other HIP libraries, such as PyTorch, without leaving the card."""

import os
import weakref
from contextlib import suppress

from hip import hip

from d4r.device.contract import Interop, SharedMemory
from d4r.errors import DeviceError, InputError
from d4r_hip.native import Handle, Owner, call, current
from d4r_hip.resources import HipMemory

_DLPACK_ROCM = 10
_UNORDERED = -1
"""A DLPack consumer gives this in place of a stream when it wants no synchronisation."""


class HipSharedMemory(HipMemory, SharedMemory):
    is_on_device = True

    def __init__(self, ordinal: int, size: int) -> None:
        with current(ordinal):
            self.address, self.size = int(call("hipMalloc", size)), size
            weakref.finalize(self, _free, os.getpid(), ordinal, self.address).atexit = False

    def close(self) -> None:
        """Keep the memory until this object is collected, since another library may still use it."""


def _free(process: int, ordinal: int, address: int) -> None:
    if os.getpid() == process:  # HIP does not work after a fork.
        with suppress(DeviceError), current(ordinal):
            call("hipFree", address)


def _stream(number: int) -> Handle:
    """Return the stream for DLPack's number, which on ROCm is its address, or 0 for the default stream."""
    if number < 0 or number in (1, 2):
        raise InputError(f"{number} is not a stream on ROCm; the default stream is 0")
    return number or None


class HipInterop(Owner, Interop):
    def __init__(self, device: Owner, stream: Handle) -> None:
        super().__init__(device)
        self.dlpack_device = (_DLPACK_ROCM, self.ordinal)
        self._stream = stream
        with self.making():
            self._event = self.create_event()

    def allocate(self, size: int) -> SharedMemory:
        return HipSharedMemory(self.ordinal, size)

    def copy(self, destination: SharedMemory, address: int, size: int, stream: int) -> None:
        kind = hip.hipMemcpyKind.hipMemcpyDeviceToDevice
        with current(self.ordinal):
            call("hipMemcpyAsync", destination.address, address, size, kind, _stream(stream))

    def wait_for(self, stream: int) -> None:
        if stream != _UNORDERED:
            self._order(_stream(stream), self._stream)

    def hand_over(self, stream: int) -> None:
        if stream != _UNORDERED:
            self._order(self._stream, _stream(stream))

    def _order(self, earlier: Handle, later: Handle) -> None:
        """One event is enough, because a wait is for the event as it was last recorded before the call."""
        with current(self.ordinal):
            call("hipEventRecord", self._event, earlier)
            call("hipStreamWaitEvent", later, self._event, 0)
