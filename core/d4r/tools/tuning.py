"""Searches for a model's fastest schedules on a device. Each run tries one for every kind of layer."""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

import numpy as np

from d4r.compiler.tuned import Tuned, problem_of
from d4r.engine.engine import Engine
from d4r.engine.gpu import GpuExecutor
from d4r.errors import DeviceError, Error, InputError
from d4r.graph.shapes import Size
from d4r.reference import from_unit, to_unit
from d4r.tools.agreement import agreement
from d4r.tools.probes import companions, natural_picture, rendered_frame
from d4r.tools.timing import measure, sample_frame
from d4r.tools.verify import has_edges
from d4r.tools.verify_temporal import judge_temporal
from d4r_kernels.schedule import Schedule

_WORTHWHILE = 0.97
"""A schedule must take less than this share of a layer's time. A smaller gain may be noise."""
_CHECKED_SIZE = (149, 83)
"""This size is odd, and more than one workgroup's block along each axis."""


@dataclass
class Search:
    """Tries each other kind of schedule for one kind of layer, and then steps from the best so far."""

    stage: str
    offered: list[Schedule]
    default: Schedule
    best: Schedule
    milliseconds: dict[Schedule, float] = field(default_factory=dict)
    """Each time is a sum over all the layers of its kind."""

    def untried(self) -> Schedule | None:
        kinds = {type(each): each for each in reversed(self.offered) if each.settings}
        kinds.pop(type(self.default), None)
        # Without matrix units a layer takes so much longer that a desktop might reset the GPU.
        return next(
            (
                each
                for each in chain(kinds.values(), self.best.neighbours())
                if each not in self.milliseconds and each.uses_matrix_units == self.default.uses_matrix_units
            ),
            None,
        )

    def record(self, schedule: Schedule, milliseconds: float) -> None:
        self.milliseconds[schedule] = milliseconds
        if milliseconds < _WORTHWHILE * self.milliseconds[self.best]:
            self.best = schedule


class Outcome(NamedTuple):
    device: str
    searches: list[Search]
    default_milliseconds: float
    tuned_milliseconds: float
    """This is the default's again if the winners were no faster together."""
    is_complete: bool


class Tuner:
    def __init__(self, open_engine: Callable[[], Engine], size: Size, frames: int) -> None:
        self._open_engine, self._size, self._frames = open_engine, size, frames
        self._searches: dict[str, Search] = {}

    def run(self, seconds: float, advance: Callable[[int], None]) -> Outcome:
        """Store what it finds, in place of earlier choices for the same layers."""
        deadline, searches = time.monotonic() + seconds, self._searches
        for problem, milliseconds in self._time({})[1].items():
            searches[problem].record(searches[problem].default, milliseconds)
        while (trials := self._trials()) and time.monotonic() < deadline:
            times: Mapping[str, float] = {}
            with suppress(DeviceError, InputError):  # A driver may refuse one, or its grid be too long.
                times = self._time(trials)[1]
            for problem, schedule in trials.items():
                searches[problem].record(schedule, times.get(problem, math.inf))
            advance(1)
        winners = {problem: each.best for problem, each in searches.items() if each.best != each.default}
        before = self._time({})[0]
        after = min(self._time(winners)[0], before) if winners else before
        if after == before:
            winners = {}
            for each in searches.values():
                each.best = each.default
        with self._engine(winners) as (engine, executor):
            if winners and not _is_right(engine):
                raise Error(
                    "the fastest schedules do not give the reference's picture, so none is kept; "
                    "`d4r verify` tells whether the usual ones do"
                )
            others = {key: each for key, each in executor.read_tuned().items() if key not in searches}
            if not executor.write_tuned({**others, **executor.compiler.code.tuned}) and winners:
                raise Error("the cache folder cannot be written, so the schedules cannot be kept")
        return Outcome(
            f"{engine.backend} ({engine.device_name})", [*searches.values()], before, after, not trials
        )

    def _trials(self) -> dict[str, Schedule]:
        return {problem: trial for problem, each in self._searches.items() if (trial := each.untried())}

    @contextmanager
    def _engine(self, schedules: Mapping[str, Schedule]) -> Iterator[tuple[Engine, GpuExecutor]]:
        with self._open_engine() as engine:
            engine.settle()
            if not isinstance(executor := engine.executor, GpuExecutor):
                raise InputError(
                    "tuning is for one GPU; choose one from `d4r devices` with --backend and --device"
                )
            executor.compiler.code.tuned = {problem: Tuned.of(each) for problem, each in schedules.items()}
            yield engine, executor

    def _time(self, schedules: Mapping[str, Schedule]) -> tuple[float, Mapping[str, float]]:
        """Return the milliseconds in all, and by problem."""
        with self._engine(schedules) as (engine, executor):
            timing = measure(engine, *self._size, self._frames, wall_time=False)
            frame = engine.prepare(values=sample_frame(engine, *self._size))
            engine.check(frame)
            stages = executor.check(frame)[0].stages
        assert timing.gpu_milliseconds is not None
        milliseconds = {each.name: each.milliseconds for each in timing.stages}
        times: Counter[str] = Counter()
        for stage in stages:
            if stage.schedule.settings and (offered := executor.compiler.code.offers.get(stage.schedule)):
                problem = problem_of(offered)
                self._searches.setdefault(
                    problem, Search(stage.name, offered, stage.schedule, stage.schedule)
                )
                times[problem] += milliseconds[stage.name]  # type: ignore[assignment]
        return timing.gpu_milliseconds, times


def _is_right(engine: Engine) -> bool:
    """Pictures are 8-bit, as when they were timed, since the first and last kernels depend on that."""
    model = engine.model
    if model.is_temporal:
        width, height = (max(side, engine.history.rules.smallest_output // 2) for side in _CHECKED_SIZE)
        return judge_temporal(
            engine, [rendered_frame(width, height, each) for each in range(2)]
        ).found.is_same
    image = from_unit(natural_picture(model.input_channels, *_CHECKED_SIZE), np.uint8)
    extra_inputs = companions(model.graph, *image.shape[1::-1])
    with Engine(model, "reference") as reference:
        expected = reference.run(to_unit(image), **extra_inputs)
    return agreement(
        engine.run(image, **extra_inputs), expected, engine.precision, has_edges=has_edges(model)
    ).is_same
