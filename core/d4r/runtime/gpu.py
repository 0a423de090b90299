"""Runs jobs on a device, with the next one's upload and the last one's copy overlapping the work."""

import os
from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from d4r.errors import DeviceError
from d4r.graph import Graph
from d4r.plan import Plan, Precision, make_plan
from d4r.runtime.code import CodeSource
from d4r.runtime.device import DeviceInfo
from d4r.runtime.loaded import Lane, LoadedPlan, SizedPlan
from d4r.runtime.runner import Job, Runner, over_budget
from d4r.runtime.selection import Choice
from d4r_kernels.tensors import Sample

_IN_FLIGHT = 2
_COPY_THREADS = min(4, os.cpu_count() or 1)
_THREADED_COPY_BYTES = 8 << 20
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
    def __init__(
        self,
        graph: Graph,
        choice: Choice,
        precision: Precision,
        memory: int | None,
        prebuilt: Mapping[str, bytes],
    ) -> None:
        self._graph, self._precision = graph, precision
        self._backend, self._info = choice
        self.code = CodeSource(self._backend, self._info.target, prebuilt)
        self._budget = memory or _default_budget(self._info)
        self._plans: dict[Sample, Plan] = {}
        self._loaded: dict[Plan, LoadedPlan] = {}
        self._sized: SizedPlan | None = None
        self._idle: list[Lane] = []
        self._busy: deque[tuple[Lane, Job]] = deque()
        self._resources, self._sized_resources = ExitStack(), ExitStack()
        self._helpers = self._resources.enter_context(ThreadPoolExecutor(_COPY_THREADS))
        # A driver takes as long to open a device as we take to plan and compile, so they overlap.
        self._opening = self._helpers.submit(self._backend.open, self._info)
        self._resources.callback(self._close_device)

    def plan(self, sample: Sample) -> Plan:
        if sample not in self._plans:
            target = self._info.target
            self._plans[sample] = make_plan(self._graph, target, self._precision, sample, self.code.pick)
        return self._plans[sample]

    def objection(self, sample: Sample, width: int, height: int) -> str | None:
        layout, target = self.plan(sample).layout(width, height), self._info.target
        largest = min(target.binding_size, _MAX_BUFFER_BYTES)
        if max(layout.buffer_bytes) > largest:
            return f"the device's limit of {largest} bytes in a buffer"
        if layout.longest_grid > target.grid_size:
            return f"the device's limit of {target.grid_size} workgroups along an axis"
        if layout.most_flops > _submission_flops(self._info):
            return "the time that one launch may take"
        return over_budget(layout.total_bytes, self._budget)

    def start(self, job: Job) -> None:
        sized = self._sized_for(job.window)
        self.finish(leaving=_IN_FLIGHT - 1)
        lane = self._idle.pop() if self._idle else sized.new_lane(_submission_flops(self._info))
        self._busy.append((lane, job))
        with sized.view(lane.upload, sized.plan.source) as staged:
            self._copy(staged, job.window)
        lane.submit()

    def finish(self, *, leaving: int = 0) -> None:
        while len(self._busy) > leaving:
            assert self._sized
            lane, job = self._busy[0]
            lane.wait()
            with self._sized.view(lane.download, self._sized.plan.result) as result:
                self._copy(job.destination, result[job.crop])
            self._idle.append(self._busy.popleft()[0])

    def abandon(self) -> None:
        while self._busy:
            lane, _ = self._busy.popleft()
            with suppress(DeviceError):
                lane.wait()
                self._idle.append(lane)

    def close(self) -> None:
        self.abandon()
        with self._resources:
            self._sized_resources.close()

    def _close_device(self) -> None:
        if self._opening.exception() is None:
            self._opening.result().close()

    def time_stages(self, window: NDArray[Any], frames: int) -> NDArray[np.float64]:
        """Device seconds as [frame][stage], without the copies to and from the host."""
        sized = self._sized_for(window)
        self.finish()
        lane = sized.new_lane(_submission_flops(self._info), timed=True)
        with sized.view(lane.upload, sized.plan.source) as staged:
            staged[...] = window
        seconds = []
        for _ in range(frames):
            lane.submit()
            lane.wait()
            seconds.append([each for recording in lane.recordings for each in recording.launch_seconds()])
        return np.array(seconds)

    def stage_results(self, window: NDArray[Any]) -> Iterator[tuple[str, NDArray[Any]]]:
        """Runs one stage at a time, and yields its name and its H×W×C result."""
        sized = self._sized_for(window)
        self.finish()
        return sized.step_through(window)

    def _sized_for(self, window: NDArray[Any]) -> SizedPlan:
        """Only the latest size keeps its buffers. Programs and weights outlive a change of size."""
        height, width, _ = window.shape
        plan = self.plan(cast(Sample, window.dtype.name))
        if self._sized and (self._sized.plan, self._sized.width, self._sized.height) == (plan, width, height):
            return self._sized
        self.finish()
        self._sized = None
        self._idle.clear()
        self._sized_resources.close()
        if plan not in self._loaded:
            code = {key: self.code.code(each) for key, each in plan.kernels.items()}
            self._loaded[plan] = LoadedPlan(plan, self._opening.result(), code, self._resources)
        self._sized = SizedPlan(self._loaded[plan], width, height, self._sized_resources)
        return self._sized

    def _copy(self, destination: NDArray[Any], source: NDArray[Any]) -> None:
        """One core copies a large frame more slowly than a fast GPU computes it."""
        if destination.nbytes < _THREADED_COPY_BYTES:
            np.copyto(destination, source)
        else:
            bands = (np.array_split(each, _COPY_THREADS) for each in (destination, source))
            list(self._helpers.map(np.copyto, *bands))
