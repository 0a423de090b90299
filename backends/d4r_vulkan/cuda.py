"""Shares memory and timelines with CUDA, through its driver, which is loaded only for a CUDA tensor."""

import ctypes
import weakref
from contextlib import suppress
from ctypes import byref, c_int, c_uint64, c_void_p
from functools import cache
from typing import Any

import vulkan as vk

from d4r.device.contract import Interop, SharedMemory
from d4r.errors import DeviceError, OutOfMemoryError
from d4r_vulkan.memory import Allocator, Importable
from d4r_vulkan.native import Handle, Owner, check, function
from d4r_vulkan.queue import Queue, timeline

_DLPACK_CUDA = 2
_OUT_OF_MEMORY = 2
_MEMORY_DESCRIPTOR, _TIMELINE_DESCRIPTOR, _DEDICATED = 1, 9, 1
"""These are CUDA's codes for a file descriptor of each kind, and for a buffer's own allocation."""
_Words = c_uint64 * 18
"""CUDA's structures for external objects are at most so long. Each field that we set starts a word."""


@cache
def _driver() -> Any:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *arguments: object) -> None:
    if status := getattr(_driver(), name)(*arguments):
        raise (OutOfMemoryError if status == _OUT_OF_MEMORY else DeviceError)(
            f"CUDA failed in {name} with error {status}"
        )


def ordinal_of(uuid: bytes) -> int | None:
    """Return CUDA's number for a card, if it has one."""
    count, found = c_int(), ctypes.create_string_buffer(16)
    with suppress(OSError, DeviceError):
        _call("cuInit", 0)
        _call("cuDeviceGetCount", byref(count))
        for ordinal in range(count.value):
            _call("cuDeviceGetUuid_v2", found, ordinal)
            if found.raw == uuid:
                return ordinal
    return None


@cache
def _context(ordinal: int) -> c_void_p:
    """Return the card's primary context, which PyTorch and CuPy use too. Results may outlive any engine."""
    context = c_void_p()
    _call("cuDevicePrimaryCtxRetain", byref(context), ordinal)
    return context


def _call_on(ordinal: int, name: str, *arguments: object) -> None:
    """Leave the thread's own choice of card as it was."""
    context, current = _context(ordinal), c_void_p()
    _driver().cuCtxGetCurrent(byref(current))
    if current.value == context.value:
        _call(name, *arguments)
        return
    _call("cuCtxPushCurrent_v2", context)
    try:
        _call(name, *arguments)
    finally:
        _call("cuCtxPopCurrent_v2", byref(c_void_p()))


def _free(ordinal: int, memory: c_void_p, address: c_uint64) -> None:
    with suppress(DeviceError):
        _call_on(ordinal, "cuCtxSynchronize")
        _call_on(ordinal, "cuMemFree_v2", address)
        _call_on(ordinal, "cuDestroyExternalMemory", memory)


class _Shared(Importable, SharedMemory):
    """CUDA's import holds the memory too, so it outlives the Vulkan buffer and device."""

    is_external = True

    def __init__(self, allocator: Allocator, ordinal: int, size: int) -> None:
        kind = vk.VK_EXTERNAL_MEMORY_HANDLE_TYPE_OPAQUE_FD_BIT

        def exported(buffer: Handle) -> object:
            self._dedicated = vk.VkMemoryDedicatedAllocateInfo(buffer=buffer)
            return vk.VkExportMemoryAllocateInfo(pNext=self._dedicated, handleTypes=kind)

        super().__init__(allocator, size, kind, exported, vk.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT)
        with self.making("share memory with CUDA"):
            descriptor = _export(
                self.device, "Memory", vk.VkMemoryGetFdInfoKHR(memory=self.memory, handleType=kind)
            )
            memory, address = c_void_p(), c_uint64()
            described = _Words(_MEMORY_DESCRIPTOR, descriptor, 0, self.allocated_size, _DEDICATED)
            _call_on(ordinal, "cuImportExternalMemory", byref(memory), described)
            _call_on(ordinal, "cuExternalMemoryGetMappedBuffer", byref(address), memory, _Words(0, size))
        self.address = address.value
        weakref.finalize(self, _free, ordinal, memory, address).atexit = False


def _export(device: Handle, kind: str, info: Any) -> int:
    """Return a file descriptor, which CUDA's import takes over."""
    descriptor = vk.ffi.new("int*")
    check(function(device, f"vkGet{kind}FdKHR")(device, vk.ffi.addressof(info), descriptor), "export to CUDA")
    return int(descriptor[0])


class CudaInterop(Owner, Interop):
    def __init__(self, allocator: Allocator, queue: Queue, ordinal: int) -> None:
        super().__init__(allocator.device)
        self.dlpack_device = (_DLPACK_CUDA, ordinal)
        self._allocator, self._queue, self._ordinal = (
            allocator._replace(families=[queue.family]),
            queue,
            ordinal,
        )
        self._imports: list[c_void_p] = []
        self._signals = 0
        self._last_stream: int | None = None
        with self.making("share timelines with CUDA"):
            self._from_cuda, self._signalled = self._shared_timeline(0)
            queue.semaphore, self._submitted = self._shared_timeline(queue.count)

    def _shared_timeline(self, value: int) -> tuple[Handle, c_void_p]:
        kind = vk.VK_EXTERNAL_SEMAPHORE_HANDLE_TYPE_OPAQUE_FD_BIT
        export = vk.VkExportSemaphoreCreateInfo(handleTypes=kind)
        semaphore, imported = timeline(self, value, export), c_void_p()
        descriptor = _export(
            self.device, "Semaphore", vk.VkSemaphoreGetFdInfoKHR(semaphore=semaphore, handleType=kind)
        )
        _call_on(
            self._ordinal,
            "cuImportExternalSemaphore",
            byref(imported),
            _Words(_TIMELINE_DESCRIPTOR, descriptor),
        )
        self._imports.append(imported)
        return semaphore, imported

    def allocate(self, size: int) -> SharedMemory:
        return _Shared(self._allocator, self._ordinal, size)

    def copy(self, destination: SharedMemory, address: int, size: int, stream: int) -> None:
        route = map(c_uint64, (destination.address, address, size, stream))
        _call_on(self._ordinal, "cuMemcpyDtoDAsync_v2", *route)

    def wait_for(self, stream: int) -> None:
        if self._last_stream not in (None, stream):  # A timeline's values must rise in order.
            self._add("Wait", self._signalled, self._signals, stream)
        self._signals, self._last_stream = self._signals + 1, stream
        self._add("Signal", self._signalled, self._signals, stream)
        self._queue.awaited = [(self._from_cuda, self._signals)]

    def hand_over(self, stream: int) -> None:
        self._add("Wait", self._submitted, self._queue.count, stream)

    def _add(self, action: str, semaphore: c_void_p, value: int, stream: int) -> None:
        _call_on(
            self._ordinal,
            f"cu{action}ExternalSemaphoresAsync",
            byref(semaphore),
            _Words(value),
            1,
            c_uint64(stream),
        )

    def close(self) -> None:
        with suppress(DeviceError):
            _call_on(self._ordinal, "cuCtxSynchronize")
            while self._imports:
                _call_on(self._ordinal, "cuDestroyExternalSemaphore", self._imports.pop())
        super().close()
