"""Arrays on memory that is used again once their owner drops them, so that a device can keep it pinned."""

import math
import mmap
import os
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from d4r.worker import Worker

_MOST_SIZES, _MOST_SPARE_BYTES = 8, 1 << 30
"""A pool keeps spare blocks of so many sizes, and by default so many bytes of them in all."""
_COPY_THREADS, _BYTES_FOR_A_THREAD = min(8, ((os.cpu_count() or 1) + 1) // 2), 1536 << 10


@dataclass(eq=False)
class Block:
    """Memory on the host or on a card, which lasts as long as its `owner`."""

    address: int
    size: int
    owner: Any
    streams: dict[int, object] = field(default_factory=dict)
    """These streams of CUDA or HIP may still be reading it. Each has what keeps the stream alive."""


def host_block(size: int) -> Block:
    """Make one of whole pages, which is what a driver can pin."""
    size += -size % mmap.PAGESIZE
    owner = np.empty(size + mmap.PAGESIZE, np.uint8)
    return Block(owner.ctypes.data + -owner.ctypes.data % mmap.PAGESIZE, size, owner)


class Lease:
    """The base of an array on a block. The block goes back to its pool when the last view has gone."""

    def __init__(self, pool: "Pool", block: Block, size: int, shape: tuple[int, ...], element: str) -> None:
        self._pool, self.block, self._size = pool, block, size
        self.__array_interface__ = {
            "version": 3,
            "data": (block.address, False),
            "shape": shape,
            "typestr": element,
        }

    def __del__(self) -> None:
        if hasattr(self, "_size"):  # Ctrl-C may have cut its making short.
            self._pool.give_back(self.block, self._size)


class Pool:
    """Any thread may use it. Each step is atomic, so it needs no lock that Ctrl-C could leave held."""

    def __init__(self, make: Callable[[int], Block] = host_block, spare_bytes: int | None = None) -> None:
        self._make, self._spare_bytes = make, spare_bytes
        self._spare: dict[int, deque[Block]] = {}
        """The size that was asked for last comes last."""
        self._is_open = True

    def lease(
        self,
        shape: tuple[int, ...],
        dtype: DTypeLike,
        is_usable: Callable[[Block], bool] = bool,
        room: int = 0,
    ) -> Lease:
        """Its block has at least `room` bytes, so that arrays of changing sizes can take turns in it."""
        element = np.dtype(dtype)
        size = max(math.prod(shape) * element.itemsize, room, 1)
        self._spare[size] = spare = self._spare.pop(size, None) or deque()
        for oldest in list(self._spare)[:-_MOST_SIZES]:
            self._spare.pop(oldest, None)
        try:
            while not is_usable(block := spare.pop()):
                pass
        except IndexError:
            block = self._make(size)
        return Lease(self, block, size, shape, element.str)

    def allocate(self, shape: tuple[int, ...], dtype: DTypeLike, room: int = 0) -> NDArray[Any]:
        return np.asarray(self.lease(shape, dtype, room=room))

    def give_back(self, block: Block, size: int) -> None:
        held = sum(each * len(blocks) for each, blocks in list(self._spare.items()))
        if self._is_open and held + size <= (self._spare_bytes or _MOST_SPARE_BYTES):
            self._spare.get(size, deque()).append(block)

    def close(self) -> None:
        """Keep no more spare blocks. Arrays stay valid."""
        self._is_open = False
        self._spare.clear()


def block_of(array: NDArray[Any]) -> Block | None:
    """Return the block of an array that came from a pool, or of a view of one that has no gaps."""
    base: Any = array
    while isinstance(base, np.ndarray):
        base = base.base
    return base.block if isinstance(base, Lease) and array.flags.c_contiguous else None


def window(array: NDArray[Any], origin: tuple[int, int], shape: tuple[int, ...]) -> NDArray[Any]:
    """Return the part from (x, y) on. Beyond its edges, the array repeats."""
    for axis, start in enumerate(origin[::-1]):
        stop, length = start + shape[axis], array.shape[axis]
        places = slice(start, stop) if start >= 0 and stop <= length else np.arange(start, stop) % length
        array = array[:, places] if axis else array[places]
    return array


@cache
def _copiers(process: int) -> list[Worker]:
    return [Worker() for _ in range(_COPY_THREADS - 1)]


def copy(destination: NDArray[Any], source: NDArray[Any]) -> None:
    """Share the rows among threads, since one core copies a frame more slowly than a fast GPU computes it."""
    count = min(_COPY_THREADS, destination.nbytes // _BYTES_FOR_A_THREAD)
    if count < 2:
        np.copyto(destination, source)
        return
    rows = -(-len(destination) // count)
    first, *others = (
        partial(np.copyto, destination[at : at + rows], source[at : at + rows])
        for at in range(0, len(destination), rows)
    )
    calls = [worker.submit(each) for worker, each in zip(_copiers(os.getpid()), others, strict=False)]
    first()
    for call in calls:
        call.result()


def finish_copies() -> None:
    """Wait for any that an interrupt left running."""
    for worker in _copiers(os.getpid()) if _copiers.cache_info().currsize else ():
        worker.submit(int).result()
