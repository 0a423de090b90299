"""Tensors on a card, which come and go through DLPack."""

import ctypes
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from d4r.errors import InputError
from d4r.runtime.arrays import Lease

_CUDA, _HOST_TYPES = 2, (1, 3, 11)
"""These are DLPack's device types. The host's memory may be plain, or pinned by CUDA or ROCm."""
_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat"}
_DTYPES = {
    (code, bits, 1): np.dtype(f"{_KINDS[code]}{bits}") for code, bits in ((1, 8), (1, 16), (2, 16), (2, 32))
}
_VERSIONED_HEADER = 32
"""So many bytes come before the tensor in a capsule of DLPack 1."""


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@dataclass(eq=False)
class DeviceArray:
    """An array on a card. `torch.from_dlpack` and `cupy.from_dlpack` take it with no copy."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    device: tuple[int, int]
    strides: tuple[int, ...] | None = None
    """These count elements. None means C order."""
    address: int = 0
    """This is the lowest address that it has. A result has none until its frame is submitted."""
    stream: int = 0
    """An input is ready for work that goes into this stream."""
    owner: Any = field(default=None, repr=False)
    """This keeps its memory alive. It is a lease if the memory is d4r's own."""
    source: Any = field(default=None, repr=False)
    """This keeps the user's tensor alive while it is copied."""
    before_export: Callable[[int], None] | None = field(default=None, repr=False)
    """While its frame is in flight, this makes a stream wait for it."""

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.device

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        if copy or (dl_device is not None and tuple(dl_device) != self.device):
            raise BufferError("this result is on a GPU, and can only be taken there, with no copy")
        stream = stream or _default_stream(self.device)
        if order := self.before_export:
            order(stream)
        assert isinstance(self.owner, Lease)
        cupy = sys.modules.get("cupy")  # Of the common libraries, it alone destroys streams.
        self.owner.block.streams[max(stream, _default_stream(self.device))] = (
            cupy and cupy.cuda.get_current_stream()
        )
        # NumPy makes the capsule and its deleter, for an array that it never reads.
        is_versioned = max_version is not None and max_version[0] >= 1
        capsule = (
            np.asarray(self.owner)
            .reshape(self.shape)
            .__dlpack__(max_version=(1, 0) if is_versioned else None)
        )
        name = b"dltensor_versioned" if is_versioned else b"dltensor"
        _Tensor.from_address(_pointer(capsule, name) + _VERSIONED_HEADER * is_versioned).device[:] = (
            self.device
        )
        return capsule


def _default_stream(device: tuple[int, int]) -> int:
    return int(device[0] == _CUDA)


def _exported(tensor: Any, device: tuple[int, int]) -> tuple[object, int]:
    """Return a tensor's capsule, and a stream in which it is ready.

    That is the stream of its library's next work, where this can be told. A copy in that one is safe from
    whatever the program does to the tensor afterwards.
    """
    torch, cupy, default = sys.modules.get("torch"), sys.modules.get("cupy"), _default_stream(device)
    if torch and isinstance(tensor, torch.Tensor):
        return torch.to_dlpack(tensor), torch.cuda.current_stream(device[1]).cuda_stream or default
    if cupy and isinstance(tensor, cupy.ndarray):
        return tensor.__dlpack__(stream=-1), cupy.cuda.get_current_stream(device[1]).ptr or default
    return tensor.__dlpack__(stream=default), default


def take(tensor: Any, card: Callable[[], tuple[int, int] | None]) -> NDArray[Any] | DeviceArray:
    """Leave a tensor where it is if that is the host or the engine's `card`, and else copy it to the host."""
    try:
        kind, number = tensor.__dlpack_device__()
        device = int(kind), int(number)
        if device[0] in _HOST_TYPES:
            return np.from_dlpack(tensor)
        if device == card() and (array := _on_card(tensor, device)):
            return array
        return np.from_dlpack(tensor, device="cpu")
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"this {type(tensor).__name__} cannot be read through DLPack: {error}") from None


def _on_card(tensor: Any, device: tuple[int, int]) -> DeviceArray | None:
    """Return None for f64, which kernels cannot read."""
    capsule, stream = _exported(tensor, device)
    found = _Tensor.from_address(_pointer(capsule, b"dltensor"))
    if (dtype := _DTYPES.get((found.code, found.bits, found.lanes))) is None:
        if (element := f"{_KINDS.get(found.code, 'other')}{found.bits}") == "float64":
            return None
        raise InputError(f"a picture must hold uint8, uint16 or floats, not {element}")
    shape = tuple(found.shape[: found.ndim])
    strides, lowest = _layout(shape, tuple(found.strides[: found.ndim])) if found.strides else (None, 0)
    return DeviceArray(
        shape,
        dtype,
        device,
        strides,
        found.data + found.byte_offset + lowest * dtype.itemsize,
        stream,
        capsule,
    )


@lru_cache
def _layout(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[tuple[int, ...] | None, int]:
    """Return the strides unless they are C's, and how far the lowest element lies from the first."""
    steps = list(zip(shape, strides, strict=True))
    if all(length == 1 or step == math.prod(shape[at + 1 :]) for at, (length, step) in enumerate(steps)):
        return None, 0
    return strides, sum(min((length - 1) * step, 0) for length, step in steps)
