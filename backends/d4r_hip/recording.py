"""Replays commands on a stream. A run of launches is captured once, as a graph."""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import groupby, pairwise
from typing import cast

from hip import hip

from d4r.device.contract import Command, Download, Launch, Recording, Upload
from d4r.errors import DeviceError
from d4r_hip.native import Handle, Owner, call, current
from d4r_hip.resources import HipBuffer, HipProgram, HipStaging, Part

Step = Callable[[], object]


def abandon_capture(stream: Handle) -> None:
    """End the capture that an exception has left open on a stream, if there is one."""
    if call("hipStreamIsCapturing", stream) != hip.hipStreamCaptureStatus.hipStreamCaptureStatusNone:
        with suppress(DeviceError):  # A capture in which a call failed ends without a graph.
            call("hipGraphDestroy", call("hipStreamEndCapture", stream))


class HipRecording(Owner, Recording):
    """Copies stay outside the graphs, where the card's copy engines can take them."""

    def __init__(self, device: Owner, stream: Handle, commands: Sequence[Command], timed: bool) -> None:
        super().__init__(device)
        self._stream = stream
        self._commands = commands  # They keep shared memory alive.
        self._steps: list[Step] = []
        self._timestamps: list[Handle] = []
        self._is_pending = False
        with self.making():
            for _, run in groupby(commands, type):
                copies, launches = [], []
                for command in run:
                    if isinstance(command, Launch):
                        launches.append(self._launch(command))
                    else:
                        copies.append(self._copy(command))
                self._steps += copies or (self._timed(launches) if timed else [self._captured(launches)])
            self.done = self.create_event()

    def _copy(self, command: Upload | Download) -> Step:
        staging, buffer = cast(HipStaging | Part, command.staging), cast(HipBuffer, command.buffer)
        if isinstance(command, Upload):
            ends, kind = (buffer.address, staging.address), hip.hipMemcpyKind.hipMemcpyHostToDevice
        else:
            ends, kind = (staging.address, buffer.address), hip.hipMemcpyKind.hipMemcpyDeviceToHost
        if staging.is_on_device:
            kind = hip.hipMemcpyKind.hipMemcpyDeviceToDevice
        return partial(call, "hipMemcpyAsync", *ends, staging.size, kind, self._stream)

    def _launch(self, launch: Launch) -> Step:
        program = cast(HipProgram, launch.program)
        pointers = tuple(
            ctypes.c_void_p(cast(HipBuffer, buffer).address + offset) for buffer, offset, _ in launch.bindings
        )
        shape = (*launch.grid, program.threads, 1, 1)
        return partial(
            call, "hipModuleLaunchKernel", program.function, *shape, 0, self._stream, None, pointers
        )

    def _captured(self, launches: list[Step]) -> Step:
        # In this mode, other threads do not spoil the capture, and any of them may end it.
        mode = hip.hipStreamCaptureMode.hipStreamCaptureModeRelaxed
        try:
            call("hipStreamBeginCapture", self._stream, mode)
            for launch in launches:
                launch()
            graph = self.create("hipStreamEndCapture", self._stream, destroy="hipGraphDestroy")
        except BaseException:
            abandon_capture(self._stream)
            raise
        replay = self.create("hipGraphInstantiateWithFlags", graph, 0, destroy="hipGraphExecDestroy")
        return partial(call, "hipGraphLaunch", replay, self._stream)

    def _timed(self, launches: list[Step]) -> Iterator[Step]:
        """Launch them one by one, because events inside a graph give no times."""
        if not self._timestamps:
            yield self._timestamp()
        for launch in launches:
            yield launch
            yield self._timestamp()

    def _timestamp(self) -> Step:
        self._timestamps.append(self.create_event())
        return partial(call, "hipEventRecord", self._timestamps[-1], self._stream)

    def submit(self) -> None:
        with current(self.ordinal):
            self._is_pending = True
            try:
                for step in self._steps:
                    step()
            finally:  # Steps that did start must be waited for before their memory is freed.
                call("hipEventRecord", self.done, self._stream)

    def submit_after(self, earlier: Recording) -> None:
        with current(self.ordinal):
            call("hipStreamWaitEvent", self._stream, cast(HipRecording, earlier).done, 0)
        self.submit()

    def wait(self) -> None:
        if self._is_pending:
            with current(self.ordinal):
                call("hipEventSynchronize", self.done)
            self._is_pending = False

    def launch_seconds(self) -> list[float]:
        with current(self.ordinal):
            return [call("hipEventElapsedTime", *pair) / 1e3 for pair in pairwise(self._timestamps)]

    def close(self) -> None:
        super().close()
        self._commands = ()
