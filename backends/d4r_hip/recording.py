"""Commands to replay on a stream. A run of launches is captured once, as a graph."""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import groupby, pairwise
from typing import cast

from hip import hip

from d4r.device.contract import Command, Download, Launch, Recording, Upload
from d4r_hip.native import Handle, Owner, call
from d4r_hip.resources import HipBuffer, HipProgram, HipStaging

Step = Callable[[], object]


class HipRecording(Owner, Recording):
    """Copies stay outside the graphs, where the card's copy engines can take them."""

    def __init__(self, ordinal: int, stream: Handle, commands: Sequence[Command], timed: bool) -> None:
        super().__init__(ordinal)
        self._stream = stream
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
            self._done = self._event()

    def _event(self) -> Handle:
        return self.create("hipEventCreate", destroy="hipEventDestroy")

    def _copy(self, command: Upload | Download) -> Step:
        staging, buffer = cast(HipStaging, command.staging), cast(HipBuffer, command.buffer)
        if isinstance(command, Upload):
            route = (buffer.address, staging.address, staging.size, hip.hipMemcpyKind.hipMemcpyHostToDevice)
        else:
            route = (staging.address, buffer.address, staging.size, hip.hipMemcpyKind.hipMemcpyDeviceToHost)
        return partial(call, "hipMemcpyAsync", *route, self._stream)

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
        # In this mode, what other threads do meanwhile does not spoil the capture.
        call("hipStreamBeginCapture", self._stream, hip.hipStreamCaptureMode.hipStreamCaptureModeRelaxed)
        try:
            for launch in launches:
                launch()
        except BaseException:
            status, unwanted = hip.hipStreamEndCapture(self._stream)
            if status == hip.hipError_t.hipSuccess:
                call("hipGraphDestroy", unwanted)
            raise
        graph = self.create("hipStreamEndCapture", self._stream, destroy="hipGraphDestroy")
        replay = self.create("hipGraphInstantiateWithFlags", graph, 0, destroy="hipGraphExecDestroy")
        return partial(call, "hipGraphLaunch", replay, self._stream)

    def _timed(self, launches: list[Step]) -> Iterator[Step]:
        """Launched one by one, because events inside a graph give no times."""
        if not self._timestamps:
            yield self._timestamp()
        for launch in launches:
            yield launch
            yield self._timestamp()

    def _timestamp(self) -> Step:
        self._timestamps.append(self._event())
        return partial(call, "hipEventRecord", self._timestamps[-1], self._stream)

    def submit(self) -> None:
        self.make_current()
        self._is_pending = True
        try:
            for step in self._steps:
                step()
        finally:  # Steps that did start must be waited for before their memory is freed.
            call("hipEventRecord", self._done, self._stream)

    def wait(self) -> None:
        if self._is_pending:
            self.make_current()
            call("hipEventSynchronize", self._done)
            self._is_pending = False

    def launch_seconds(self) -> list[float]:
        self.make_current()
        return [call("hipEventElapsedTime", *pair) / 1e3 for pair in pairwise(self._timestamps)]
