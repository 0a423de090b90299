"""Copies between a device's buffers and the user's own arrays, with no staging in between."""

import os
import weakref
from collections.abc import Collection, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import DTypeLike

from d4r.device.contract import (
    Buffer,
    Device,
    Direction,
    Download,
    Interop,
    Memory,
    Recording,
    Staging,
    Upload,
)
from d4r.executable import Port
from d4r.runtime.arrays import Block, Lease, Pool, block_of
from d4r.runtime.dlpack import DeviceArray
from d4r.runtime.job import Array
from d4r.runtime.resources import allocated

_MOST_BLOCKS, _MOST_BYTES = 128, 4 << 30
"""A device holds on to so much. Beyond that it lets go of what was used longest ago, which stays valid."""

_forks: list[None] = []
"""A fork may move the pages that a driver has pinned, so this counts them."""
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_parent=lambda: _forks.append(None))


@dataclass(eq=False)
class _Held:
    """A block as the device holds it. The block itself may go, and then this is closed too."""

    memory: Memory | None
    size: int
    owner: object
    forks: int | None
    recordings: dict[tuple[Buffer, int, int, Direction, bool], Recording] = field(default_factory=dict)

    def close(self) -> None:
        with ExitStack() as closing:
            for each in filter(None, (self.memory, *self.recordings.values())):
                closing.callback(each.close)


class Transfers:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._held: dict[weakref.ref[Block], _Held] = {}
        """The block that was used last comes last."""
        self._dropped: list[weakref.ref[Block]] = []
        self._retired: list[_Held] = []
        self._trimmed = 0
        self._pools = {direction: Pool(self._shared_block) for direction in ("upload", "download")}

    @cached_property
    def interop(self) -> Interop | None:
        return self._device.interop()

    def record(self, staging: Staging, buffer: Buffer, direction: Direction, overlaps: bool) -> Recording:
        commands = [Upload(staging, buffer) if direction == "upload" else Download(buffer, staging)]
        return self._device.record_copies(commands, direction) if overlaps else self._device.record(commands)

    def in_place(
        self, array: Array, buffer: Buffer, size: int, direction: Direction, overlaps: bool
    ) -> Recording | None:
        """Return a copy between an array and a buffer, or None if the device cannot reach the array.

        It takes `size` bytes, or as many as the array's block has.
        """
        if isinstance(array, DeviceArray):
            block, offset, overlaps = array.owner.block, 0, False
        elif found := block_of(array):
            block, offset = found, array.__array_interface__["data"][0] - found.address
        else:
            return None
        held = self._use(block)
        if not held.memory:
            return None
        size = min(size, block.size - offset)
        if (key := (buffer, offset, size, direction, overlaps)) not in held.recordings:
            held.recordings[key] = self.record(held.memory.part(offset, size), buffer, direction, overlaps)
        return held.recordings[key]

    def _use(self, block: Block) -> _Held:
        held = self._held.pop(weakref.ref(block), None)
        if held and held.forks not in (None, len(_forks)):
            self._retired.append(held)
            held = None
        held = held or _Held(
            self._device.pin(block.address, block.size), block.size, block.owner, len(_forks)
        )
        self._held[weakref.ref(block, self._dropped.append)] = held
        return held

    def _shared_block(self, size: int) -> Block:
        assert self.interop
        memory = allocated(self.interop.allocate, size + -size % 16)
        block = Block(memory.address, size, memory)
        self._held[weakref.ref(block, self._dropped.append)] = _Held(memory, size, memory, None)
        return block

    def share(self, inputs: Iterable[tuple[Port, DeviceArray, int]], outputs: Iterable[Array]) -> None:
        """Give arrays on the card memory that the device reaches, and have it wait for the inputs.

        An input is copied there, so the user may change it at once. Each comes with its buffer's size.
        """
        assert self.interop
        streams: dict[int, object] = {}
        for port, array, room in inputs:
            if not self._reaches(array):
                lease = self._lease("upload", (room,), np.uint8)
                self.interop.copy(lease.block.owner, array.address, port.size, array.stream)
                array.source, array.owner, array.address = array.owner, lease, lease.block.address
            streams[array.stream] = None
        for result in outputs:
            if isinstance(result, DeviceArray) and not self._reaches(result):
                result.owner = self._lease("download", result.shape, result.dtype)
                result.address, block = result.owner.block.address, result.owner.block
                streams, block.streams = streams | block.streams, {}
        for stream in streams:
            self.interop.wait_for(stream)

    def _reaches(self, array: DeviceArray) -> bool:
        return isinstance(array.owner, Lease) and weakref.ref(array.owner.block) in self._held

    def _lease(self, direction: Direction, shape: tuple[int, ...], element: DTypeLike) -> Lease:
        return self._pools[direction].lease(shape, element, lambda block: weakref.ref(block) in self._held)

    @property
    def is_due(self) -> bool:
        """This is true if `trim` may have something to do."""
        return bool(self._dropped or self._retired) or len(self._held) > self._trimmed

    def trim(self, running: Collection[Recording]) -> None:
        """Let go of the blocks that have gone, and of those beyond the limits."""
        while self._dropped:
            self._retired += filter(None, [self._held.pop(self._dropped.pop(), None)])
        while len(self._held) > _MOST_BLOCKS or sum(each.size for each in self._held.values()) > _MOST_BYTES:
            self._retired.append(self._held.pop(next(iter(self._held))))
        self._trimmed = len(self._held)
        for held in list(self._retired):
            if not any(each in running for each in held.recordings.values()):
                self._retired.remove(held)
                held.close()

    def forget(self, buffers: Collection[Buffer]) -> None:
        """Close the copies to and from buffers that are about to be closed."""
        for held in (*self._held.values(), *self._retired):
            for key in [each for each in held.recordings if each[0] in buffers]:
                held.recordings.pop(key).close()

    def close(self) -> None:
        for pool in self._pools.values():
            pool.close()
        held, self._held, self._retired = (*self._held.values(), *self._retired), {}, []
        with ExitStack() as closing:
            for each in held:
                closing.callback(each.close)
