"""A layout's buffers on a device, the recordings of its executables, and the frames in flight in them."""

from collections import deque
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from d4r.device.contract import (
    Binding,
    Buffer,
    Command,
    Device,
    Direction,
    Download,
    Launch,
    Program,
    Recording,
    Staging,
    Upload,
)
from d4r.executable import PER_FRAME, Crop, Dispatch, Executable, Port, Segment, Tile
from d4r.runtime.arrays import copy, window
from d4r.runtime.dlpack import DeviceArray
from d4r.runtime.job import Array, HalfOverflowError, Job
from d4r.runtime.resources import allocated, fill, run_now
from d4r.runtime.transfers import Transfers

_NOTHING = Segment(((),))
MOST_EXECUTABLES = 32
"""So many keep their recordings. It is more than can be in flight."""
_UPLOAD_STEPS = 16
"""An upload fills whole sixteenths of its buffer, so that a few recordings serve all sizes."""


@dataclass(eq=False)
class FrameSlot:
    """What one frame in flight has to itself. Tiles take turns in two more, which have no buffers."""

    buffers: dict[int, Buffer] = field(default_factory=dict)
    job: Job | None = None
    running: list[Recording] = field(default_factory=list)
    afterwards: list[Callable[[], None]] = field(default_factory=list)
    """The host does these once the recordings have ended."""

    def finish(self) -> None:
        for recording in self.running[::-1]:
            recording.wait()
        self.running.clear()
        for step in self.afterwards:
            step()
        self.afterwards.clear()


class Instance:
    """The programs and the `shared` buffers, which hold weights and state, belong to the runner."""

    def __init__(
        self,
        device: Device,
        transfers: Transfers,
        executable: Executable,
        programs: Mapping[str, Program],
        shared: Mapping[int, Buffer],
    ) -> None:
        self._device, self._transfers, self._programs = device, transfers, programs
        self.slots: list[FrameSlot] = []
        self.idle: list[FrameSlot] = []
        self.turns = deque([FrameSlot(), FrameSlot()])
        self.held_bytes = 0
        self._buffers, self._owner = dict(shared), ExitStack()
        self._stagings: dict[Hashable, Staging] = {}
        self._copies: dict[Hashable, Recording] = {}
        self._recordings: dict[Executable, tuple[ExitStack, dict[Hashable, list[Recording]]]] = {}
        """The executable that was used last comes last."""
        self._constants_of = executable
        """The buffer of constants is this one's, once all that has been submitted has run."""
        self._no_overflow = bytes(sum(each.size for each in executable.buffers if each.role == "overflow"))
        self.use(executable)

    def use(self, executable: Executable) -> None:
        """Turn to an executable of the same layout. Frames in flight go on with their own."""
        self.executable = executable
        self._recordings[executable] = self._recordings.pop(executable, (ExitStack(), {}))
        if len(self._recordings) > MOST_EXECUTABLES:
            self._recordings.pop(next(iter(self._recordings)))[0].close()
        # What a frame does first and last goes into segments that run only once.
        segments = executable.segments
        self._segments = (
            [_NOTHING] * bool(segments[0].tiles) + [*segments] + [_NOTHING] * bool(segments[-1].tiles)
        )

    def add_slot(self) -> None:
        """The first brings the buffers that all frames share."""
        slot = FrameSlot()
        for number, (role, size, content) in enumerate(self._constants_of.buffers):
            if number not in self._buffers:
                buffer = self._owner.enter_context(allocated(self._device.allocate, size))
                (slot.buffers if role in PER_FRAME else self._buffers)[number] = buffer
                self.held_bytes += size
                if content:
                    fill(self._device, buffer, content)
        self.slots.append(slot)
        self.idle.append(slot)

    def close(self) -> None:
        with self._owner:
            for owner, _ in self._recordings.values():
                self._owner.push(owner)
            self._transfers.forget([buffer for slot in self.slots for buffer in slot.buffers.values()])

    def start(self, slot: FrameSlot, job: Job, values: bytes, parity: int) -> None:
        """Submit a job. This waits for the device only between tiles."""
        executable, roles = self.executable, self.executable.roles
        slot.job = job
        assert job.progress
        on_card, on_host = [], []
        for port in executable.inputs:
            if isinstance(array := job.inputs[port.name], DeviceArray):
                on_card.append((port, array, executable.buffers[port.buffer].size))
            else:
                on_host.append(port)
        if on_card:
            self._transfers.share(on_card, job.outputs.values())
        if executable.twins:
            self._change_constants(slot)
        # Uploads from the host come last, so that waiting for the last upload is waiting for all of them.
        for port in [port for port, _, _ in on_card] + on_host:
            upload = self._transfer(slot, port, job.inputs[port.name], "upload")
            upload.submit()
            slot.running.append(upload)
        first: list[Command] = []
        for role, content in (("values", values), ("overflow", self._no_overflow)):
            if role in roles:
                first.append(self._staged((slot, role), content, self._buffers[roles[role]]))

        uploaded, skipped = slot.running[-1] if slot.running else None, job.progress.tiles
        for number, segment in enumerate(self._segments):
            if segment.tiles:
                tiles = [each for each in segment.tiles if each.band == job.band]
                self._run_tiles(slot, number, tiles[skipped:], parity)
                skipped = max(skipped - len(tiles), 0)
                continue
            last = self._overflow_check(slot, job) if number == len(self._segments) - 1 else []
            self._submit(slot, slot, number, parity, first, last, uploaded)
            first, uploaded = [], None
        computed = slot.running[-1]
        for port in executable.outputs:
            download = self._transfer(slot, port, job.outputs[port.name], "download")
            download.submit_after(computed)
            slot.running.append(download)

    def _change_constants(self, slot: FrameSlot) -> None:
        """Their staging memory is there from the first frame on, so that no change has to allocate it."""
        number = self.executable.roles["constants"]
        _, size, content = self.executable.buffers[number]
        staging = self._staging((slot, "constants"), size, "upload")
        if self._constants_of is not self.executable:
            with staging.mapped() as memory:
                memory[: len(content)] = content
            upload = self._copy(staging, self._buffers[number], size, "upload", overlaps=False)
            upload.submit()
            slot.running.append(upload)
            self._constants_of = self.executable

    def _transfer(self, slot: FrameSlot, port: Port, array: Array, direction: Direction) -> Recording:
        """Copy a whole array in place if the device can reach it, and else through staging memory."""
        assert slot.job
        buffer, overlaps = slot.buffers[port.buffer], not slot.job.is_alone
        size = room = port.size
        if direction == "upload":
            room = self.executable.buffers[port.buffer].size
            step = 16 * -(-room // (16 * _UPLOAD_STEPS))
            size = min(size + -size % step, room)
        if direct := self._transfers.in_place(array, buffer, size, direction, overlaps):
            return direct
        assert isinstance(array, np.ndarray)
        staging = self._staging((slot, port.buffer), room, direction)
        if direction == "upload":
            _write(staging, port, array)
        else:
            slot.afterwards.append(partial(_read, staging, port, array))
        return self._copy(staging, buffer, size, direction, overlaps)

    def _copy(
        self, staging: Staging, buffer: Buffer, size: int, direction: Direction, overlaps: bool
    ) -> Recording:
        if (key := (staging, size, overlaps)) not in self._copies:
            part = staging.first(size) if direction == "upload" else staging
            recording = self._transfers.record(part, buffer, direction, overlaps)
            self._copies[key] = self._owner.enter_context(recording)
        return self._copies[key]

    def _run_tiles(self, slot: FrameSlot, number: int, tiles: Iterable[Tile], parity: int) -> None:
        """While the device runs one tile, the host collects the last and stages the next."""
        segment, job, executable = self._segments[number], slot.job, self.executable
        assert job and job.progress
        progress = job.progress
        for port in executable.boundaries:
            if port.name not in progress.boundaries and any(
                each.name == port.name for each in segment.downloads
            ):
                progress.boundaries[port.name] = np.empty(port.shape, port.element)
        arrays: dict[str, Any] = job.inputs | job.outputs | progress.boundaries

        def count() -> None:
            progress.tiles += 1

        for tile in tiles:
            self.turns.rotate()
            turn = self.turns[0]
            turn.finish()
            first: list[Command] = []
            if tile.sizes:
                first.append(
                    self._staged((turn, "tile"), tile.sizes, self._buffers[executable.roles["tile"]])
                )
            for at, (port, origin) in enumerate(zip(segment.uploads, tile.origins, strict=True)):
                staging = self._staging((turn, at), port.size, "upload")
                _write(staging, port, window(arrays[port.name], origin, port.shape))
                first.append(Upload(staging, self._buffers[port.buffer]))
            last = self._overflow_check(turn, job) if segment.downloads else []
            for at, (port, crop) in enumerate(zip(segment.downloads, tile.crops, strict=True)):
                staging = self._staging((turn, at), port.size, "download")
                last.append(Download(self._buffers[port.buffer], staging))
                turn.afterwards.append(partial(_read, staging, port, arrays[port.name], crop))
            turn.afterwards += [count] * executable.can_resume
            self._submit(slot, turn, number, parity, first, last)
        for turn in list(self.turns)[::-1] if segment.downloads else ():
            turn.finish()
        for name in progress.boundaries.keys() - {
            port.name for each in self._segments[number + 1 :] for port in each.uploads
        }:
            del progress.boundaries[name]

    def _submit(
        self,
        slot: FrameSlot,
        turn: FrameSlot,
        number: int,
        parity: int,
        first: Sequence[Command],
        last: Sequence[Command],
        earlier: Recording | None = None,
    ) -> None:
        """Submit a segment's work between the `first` and `last` commands, after any `earlier` upload."""
        assert slot.job
        batches, seconds = self._segments[number].batches, slot.job.seconds
        owner, recordings = self._recordings[self.executable]
        if (key := (slot, turn, number, parity, seconds is None)) not in recordings:
            commands: list[list[Command]] = [
                [self._launch(each, slot, parity) for each in batch] for batch in batches
            ]
            commands[0][:0] = first
            commands[-1] += last
            recordings[key] = [
                owner.enter_context(self._device.record(each, timed=seconds is not None)) for each in commands
            ]
        for recording, batch in zip(recordings[key], batches, strict=True):
            if earlier:
                recording.submit_after(earlier)
                earlier = None
            else:
                recording.submit()
            turn.running.append(recording)
            if seconds is not None:
                recording.wait()
                for each, took in zip(batch, recording.launch_seconds(), strict=True):
                    seconds[each.label] += took  # type: ignore[assignment]

    def _launch(self, dispatch: Dispatch, slot: FrameSlot, parity: int) -> Launch:
        bindings = [
            Binding(self._buffer(each, slot, parity), offset, size)
            for each, offset, size in dispatch.bindings
        ]
        return Launch(self._programs[self.executable.shaders[dispatch.shader].key], bindings, dispatch.grid)

    def _buffer(self, number: int, slot: FrameSlot, parity: int) -> Buffer:
        own = self.executable.twin_of.get(number, number) if parity else number
        return slot.buffers.get(number) or self._buffers[own]

    def _staging(self, purpose: Hashable, size: int, direction: Direction) -> Staging:
        if (key := (purpose, size, direction)) not in self._stagings:
            staging = allocated(self._device.allocate_staging, size + -size % 16, direction)
            self._stagings[key] = self._owner.enter_context(staging)
        return self._stagings[key]

    def _staged(self, purpose: Hashable, content: bytes, buffer: Buffer) -> Upload:
        staging = self._staging(purpose, len(content), "upload")
        with staging.mapped() as memory:
            memory[:] = content
        return Upload(staging, buffer)

    def _overflow_check(self, slot: FrameSlot, job: Job) -> list[Command]:
        """The flag is looked at before any result is."""
        if "overflow" not in self.executable.roles:
            return []
        staging = self._staging((slot, "overflow"), len(self._no_overflow), "download")

        def check() -> None:
            with staging.mapped() as memory:
                has_overflowed, *words = bytes(memory)[::4]
            job.large_stages.update(compress(self.executable.watched, words))
            if has_overflowed:
                raise HalfOverflowError

        slot.afterwards.append(check)
        return [Download(self._buffers[self.executable.roles["overflow"]], staging)]

    # The rest is for looking inside a frame while none is in flight, and is not quick.

    def read(self, port: Port, parity: int = 0) -> NDArray[Any]:
        size = port.offset + port.size
        with self._device.allocate_staging(size + -size % 16, "download") as staging:
            run_now(self._device, Download(self._buffer(port.buffer, self.slots[0], parity), staging))
            _read(staging, port, elements := np.empty(port.shape, port.element))
        return elements

    def write(self, arrays: Mapping[Port, NDArray[Any]], parity: int = 0) -> None:
        """Arrays that share a buffer must come together. Each may be narrower than its port's rows."""
        contents = {port.buffer: bytearray(self.executable.buffers[port.buffer].size) for port in arrays}
        for port, array in arrays.items():
            np.ndarray(port.shape, port.element, contents[port.buffer], port.offset)[:, : array.shape[1]] = (
                array
            )
        for number, content in contents.items():
            fill(self._device, self._buffer(number, self.slots[0], parity), content)

    def set_values(self, values: bytes) -> None:
        if self._constants_of is not self.executable:
            number = self.executable.roles["constants"]
            fill(self._device, self._buffers[number], self.executable.buffers[number].content)
            self._constants_of = self.executable
        if "values" in self.executable.roles:
            fill(self._device, self._buffers[self.executable.roles["values"]], values)

    def run(self, dispatch: Dispatch, *, timed: bool = False) -> float:
        return run_now(self._device, self._launch(dispatch, self.slots[0], 0), timed=timed)


def _write(staging: Staging, port: Port, array: NDArray[Any]) -> None:
    with staging.mapped() as memory:
        copy(np.ndarray(port.shape, port.element, memory), array)


def _read(staging: Staging, port: Port, array: NDArray[Any], crop: Crop | None = None) -> None:
    with staging.mapped() as memory:
        elements: NDArray[Any] = np.ndarray(port.shape, port.element, memory, port.offset)
        if crop:
            array, elements = (
                window(array, crop.destination, crop.size[::-1]),
                window(elements, crop.start, crop.size[::-1]),
            )
        copy(array, elements)
