"""Runs jobs on a device, within its limits. If the device fails, it is reopened and they are redone."""

import math
import threading
import time
import warnings
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from d4r.compiler import Plan, make_plan
from d4r.compiler.code import CodeSource
from d4r.compiler.tuned import read_tuned
from d4r.device.contract import DeviceInfo
from d4r.device.selection import Choice
from d4r.errors import AccuracyWarning, DeviceError
from d4r.graph import FrameValues, Sizes
from d4r.graph.ops import Floats
from d4r.runtime.opened import OpenedDevice
from d4r.runtime.runner import Job, OutOfMemoryError, Runner, Step, Work, over_budget

PAUSES = (0.0, 2.0)
"""Seconds before each attempt to reopen a device. A desktop takes a while to reset its driver."""
_MAX_BUFFER_BYTES = 1 << 31
"""Kernels count bytes in a u32."""


def _default_budget(info: DeviceInfo) -> int:
    """Half of a card's own memory, up to 4 GiB; 1 GiB where memory is shared or its size unknown."""
    return min(info.memory // 2, 4 << 30) if info.memory and info.kind == "discrete" else 1 << 30


def _submission_flops(info: DeviceInfo) -> float:
    """About a second's work for the slowest card of a kind: desktops reset a GPU that is busy for two."""
    if info.kind != "discrete":
        return 7e10
    return 2e12 if info.target.matrix else 3e11


class GpuRunner(Runner):
    def __init__(self, choice: Choice, memory: int | None, prebuilt: Mapping[str, bytes]) -> None:
        self.choice, self._info = choice, choice.info
        self.backend, self.name = choice.backend.name, choice.info.name
        self.code = CodeSource(choice.backend, self._info.target, prebuilt)
        self.code.tuned = read_tuned(choice)
        self._budget = memory or _default_budget(self._info)
        self._granted = math.inf
        """The bytes for tensors that the device is still hoped to give."""
        self.plans: dict[Work, Plan] = {}
        self._planning = threading.Lock()
        self._failures = 0
        """Since a job was last completed."""
        self._is_history_lost = False
        self._opened: OpenedDevice | None = None
        self._device()

    def _device(self) -> OpenedDevice:
        self._opened = self._opened or OpenedDevice(self.choice, self.code, _submission_flops(self._info))
        return self._opened

    def plan(self, work: Work) -> Plan:
        with self._planning:
            if work not in self.plans:
                graph, samples, precision = work
                self.plans[work] = make_plan(graph, self._info.target, precision, samples, self.code.pick)
            return self.plans[work]

    def objection(self, work: Work, sizes: Sizes) -> str | None:
        layout, target = self.plan(work).layout(sizes), self._info.target
        largest = min(target.binding_size, _MAX_BUFFER_BYTES)
        if max(*layout.buffer_bytes, layout.total_bytes - sum(layout.buffer_bytes)) > largest:
            return f"the device's limit of {largest} bytes in a buffer"
        if layout.longest_grid > target.grid_size:
            return f"the device's limit of {target.grid_size} workgroups along an axis"
        # A temporal frame cannot be cut, so there a long launch is better than none.
        if layout.most_flops > _submission_flops(self._info) and not work.graph.is_temporal:
            return "the time that one launch may take"
        if sum(layout.buffer_bytes) > self._granted:
            return "the memory that the device has free"
        return over_budget(layout.total_bytes, self._budget)

    def start(self, job: Job) -> None:
        self._work(deque([job]), self.depth)

    def finish(self, *, leaving: int = 0) -> None:
        if self._opened:
            self._work(deque(), leaving)

    def _work(self, waiting: deque[Job], leaving: int) -> None:
        while True:
            device = self._device()
            try:
                while waiting:
                    if self._is_history_lost:
                        waiting[0] = _afresh(waiting[0])
                    device.start(self.plan(waiting[0].work), waiting[0])
                    self._is_history_lost = False
                    waiting.popleft()
                return device.finish(leaving=leaving)
            except DeviceError as error:
                begun = [job for job in device.unfinished if not (waiting and job is waiting[0])]
                waiting.extendleft(reversed(begun))
                self._failures = 1 if device.completed else self._failures + 1
                self.close()
                self._recover(error, waiting[-1])

    def _recover(self, error: DeviceError, job: Job) -> None:
        """Returns if there is to be another attempt."""
        self._is_history_lost = job.work.graph.is_temporal
        if isinstance(error, OutOfMemoryError) and not job.work.graph.is_temporal:
            self._failures = 0
            self._granted = sum(self.plan(job.work).layout(job.frame.sizes).buffer_bytes) / 2
            raise error
        if self._failures > len(PAUSES):
            self._failures = 0
            remedy = "free some of its memory" if isinstance(error, OutOfMemoryError) else "check its driver"
            raise DeviceError(
                f"{self.name} failed, and reopening it did not help ({error}); "
                f"{remedy}, or choose another device or backend"
            ) from error
        _tell(f"{self.name} failed ({error}), so it is reopened and the work is redone")
        time.sleep(PAUSES[self._failures - 1])

    def forget_refusals(self) -> None:
        self._granted = math.inf

    def abandon(self) -> None:
        if self._opened:
            self._opened.abandon()

    def read_state(self) -> dict[str, Floats]:
        self.finish()
        return self._device().read_state()

    def write_state(self, state: Mapping[str, Floats]) -> None:
        self.finish()
        self._device().write_state(state)
        self._is_history_lost = False

    def close(self) -> None:
        opened, self._opened = self._opened, None
        if opened:
            opened.close()

    def time_stages(self, job: Job, frames: int) -> NDArray[np.float64]:
        return self._device().time_stages(self.plan(job.work), job, frames)

    def step_through(self, work: Work, frame: FrameValues, inputs: Mapping[str, Floats]) -> Iterator[Step]:
        return self._device().step_through(self.plan(work), frame, inputs)


def _afresh(job: Job) -> Job:
    if not job.frame.reset:
        _tell(f"the history was lost with the device, so it is reset at frame {job.frame.number}")
    return job._replace(frame=replace(job.frame, reset=True))


def _tell(message: str) -> None:
    warnings.warn(message, AccuracyWarning, stacklevel=1)
