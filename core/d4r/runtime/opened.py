"""An open device with all that it holds. The next job's upload and the last one's copy overlap the work."""

import os
import time
from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from d4r.compiler import Plan
from d4r.compiler.code import CodeSource
from d4r.device.selection import Choice
from d4r.errors import DeviceError
from d4r.graph import FrameValues, Sizes
from d4r.graph.ops import Floats
from d4r.runtime.loaded import LoadedPlan
from d4r.runtime.runner import HalfOverflowError, Job, Step
from d4r.runtime.sized import Lane, SizedPlan

WARM_UP_SECONDS = 0.3
"""A GPU that has been idle takes a while to raise its clocks."""

_IN_FLIGHT = 2
_COPY_THREADS = min(4, os.cpu_count() or 1)
_THREADED_COPY_BYTES = 8 << 20


class OpenedDevice:
    """After a `DeviceError` it is good only for closing."""

    def __init__(self, choice: Choice, code: CodeSource, submission_flops: float) -> None:
        self._code, self._submission_flops = code, submission_flops
        self._loaded: dict[Plan, LoadedPlan] = {}
        self._sized: SizedPlan | None = None
        self._lanes: dict[int, Lane] = {}
        self._last_turn = 0
        self._given_state: Mapping[str, Floats] = {}
        self._busy: deque[tuple[Lane, Job]] = deque()
        self.completed = 0
        """Jobs."""
        self._resources, self._sized_resources = ExitStack(), ExitStack()
        self._helpers = self._resources.enter_context(ThreadPoolExecutor(_COPY_THREADS))
        # A driver takes as long to open a device as we take to plan and compile, so they overlap.
        self._opening = self._helpers.submit(choice.backend.open, choice.info)
        self._resources.callback(self._close_device)

    @property
    def unfinished(self) -> list[Job]:
        return [job for _, job in self._busy]

    def start(self, plan: Plan, job: Job) -> None:
        if self._sized and self._sized.plan is not plan and not job.frame.reset:
            self._given_state = self.read_state()  # The arrays' types have changed, and the buffers will.
        sized = self._sized_for(plan, job.frame.sizes)
        self.finish(leaving=_IN_FLIGHT - 1)
        # State changes places at each frame. Without any, the second lane is only for a second job.
        turn = job.frame.number % 2 if plan.state else int(bool(self._busy) and self._last_turn == 0)
        if turn == self._last_turn:  # As when two threads' streams have taken one number.
            self.finish()
        if self._given_state and not job.frame.reset:
            sized.write(self._given_state, turn)
        if turn not in self._lanes:
            self._lanes[turn] = sized.new_lane(job.inputs, turn, self._submission_flops)
        lane, self._last_turn, self._given_state = self._lanes[turn], turn, {}
        self._busy.append((lane, job))
        self._stage(sized, lane, job)
        lane.submit()

    def _stage(self, sized: SizedPlan, lane: Lane, job: Job) -> None:
        for stored, staging in lane.uploads.items():
            values = job.inputs[stored.name]
            with sized.view(staging, stored) as staged:
                self._copy(staged[..., : values.shape[2]], values)
                staged[..., values.shape[2] :] = 1
        if lane.frame:
            sized.stage_frame(lane.frame, job.frame)

    def finish(self, *, leaving: int = 0) -> None:
        while len(self._busy) > leaving:
            assert self._sized
            lane, job = self._busy[0]
            lane.wait()
            if lane.has_overflowed():
                raise HalfOverflowError
            for name, (destination, crop) in job.outputs.items():
                with self._sized.view(lane.downloads[name], self._sized.plan.outputs[name]) as result:
                    self._copy(destination, result[crop][..., : destination.shape[2]])
            self._busy.popleft()
            self.completed += 1

    def abandon(self) -> None:
        while self._busy:
            for recording in self._busy[0][0].recordings:
                with suppress(DeviceError):
                    recording.wait()
            self._busy.popleft()

    def read_state(self) -> dict[str, Floats]:
        self.finish()
        sized = self._sized
        if self._given_state or not sized:
            return dict(self._given_state)
        sources = sized.plan.state.items()
        return {
            previous: sized.read(sized.plan.stored[source], self._last_turn) for previous, source in sources
        }

    def write_state(self, state: Mapping[str, Floats]) -> None:
        self.finish()
        self._given_state = state

    def close(self) -> None:
        """A lost device may fail to release things too, which costs no result."""
        self.abandon()
        self._sized, self._lanes, self._loaded = None, {}, {}
        with suppress(DeviceError), self._resources:
            self._sized_resources.close()

    def _close_device(self) -> None:
        if self._opening.exception() is None:
            self._opening.result().close()

    def time_stages(self, plan: Plan, job: Job, frames: int) -> NDArray[np.float64]:
        """Device seconds as [frame][stage], without the copies to and from the host.

        Even and odd temporal frames shift their windows differently, so a row is the mean of one of each.
        """
        sized, lanes = self._sized_for(plan, job.frame.sizes), []
        self.finish()
        for number in range(job.frame.number, job.frame.number + (2 if plan.state else 1)):
            lanes.append(sized.new_lane(job.inputs, number % 2, self._submission_flops, timed=True))
            self._stage(sized, lanes[-1], job._replace(frame=replace(job.frame, number=number)))

        def run(lane: Lane) -> list[float]:
            lane.submit()
            lane.wait()
            return [each for recording in lane.recordings for each in recording.launch_seconds()]

        warm = time.perf_counter() + WARM_UP_SECONDS
        while time.perf_counter() < warm:
            for lane in lanes:
                run(lane)
        return np.array([np.mean([run(lane) for lane in lanes], axis=0) for _ in range(frames)])

    def step_through(self, plan: Plan, frame: FrameValues, inputs: Mapping[str, Floats]) -> Iterator[Step]:
        sized = self._sized_for(plan, frame.sizes)
        self.finish()
        return sized.step_through(frame, inputs)

    def _sized_for(self, plan: Plan, sizes: Sizes) -> SizedPlan:
        """Only the latest size keeps its buffers. Programs and weights outlive a change of size."""
        if self._sized and (self._sized.plan, self._sized.sizes) == (plan, sizes):
            return self._sized
        self.finish()
        self._sized = None
        self._lanes.clear()
        self._sized_resources.close()
        if plan not in self._loaded:
            code = {key: self._code.code(each) for key, each in plan.kernels.items()}
            self._loaded[plan] = LoadedPlan(plan, self._opening.result(), code, self._resources)
        self._sized = SizedPlan(self._loaded[plan], sizes, self._sized_resources)
        return self._sized

    def _copy(self, destination: NDArray[Any], source: NDArray[Any]) -> None:
        """One core copies a large frame more slowly than a fast GPU computes it."""
        if destination.nbytes < _THREADED_COPY_BYTES:
            np.copyto(destination, source)
        else:
            bands = (np.array_split(each, _COPY_THREADS) for each in (destination, source))
            list(self._helpers.map(np.copyto, *bands))
