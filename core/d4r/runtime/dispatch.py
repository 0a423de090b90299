"""Turns frames into a runner's jobs, keeps several in flight, and redoes those that went wrong."""

import warnings
from collections.abc import Iterator
from functools import lru_cache
from itertools import dropwhile
from typing import Literal

from d4r.compiler import Precision
from d4r.engine.frames import Frame
from d4r.engine.history import TemporalFrame
from d4r.errors import AccuracyWarning, DeviceError, InputError
from d4r.runtime.blending import run_blended
from d4r.runtime.passes import Pass, Route
from d4r.runtime.runner import HalfOverflowError, OutOfMemoryError, Runner

AnyFrame = Frame | TemporalFrame
PrecisionChoice = Literal["auto", "f16", "f32"]


class Dispatcher:
    """A frame's inputs must stay as they are until it is complete."""

    def __init__(self, runner: Runner, precision: PrecisionChoice, tile: int | None) -> None:
        self.runner, self._chosen, self._tile = runner, precision, tile
        self.precision: Precision = "f32" if precision == "f32" else "f16"
        """Of the latest frame."""
        self.tiling = lru_cache(maxsize=16)(lambda route: Route.tiling(route, runner, tile))
        self._objection = lru_cache(maxsize=8)(runner.objection)
        self._in_flight: dict[AnyFrame, int | None] = {}
        """In order, with the number of jobs of each that has been started."""

    def check(self, frame: AnyFrame) -> None:
        """Refuse a frame that cannot be cut to fit."""
        if isinstance(frame, Frame):
            for each in self.passes(frame):
                self.tiling(each.route)
        elif limit := self._objection(frame.job.work, frame.job.frame.sizes):
            raise InputError(f"a temporal model cannot be tiled, and at this size it would pass {limit}")

    def submit(self, frame: AnyFrame) -> None:
        self.check(frame)
        self._in_flight[frame] = None
        self._work()

    def complete(self, frame: AnyFrame) -> None:
        if not frame.is_done:
            self._in_flight.setdefault(frame)
            self._work(frame)

    def passes(self, frame: Frame) -> tuple[Pass, ...]:
        if self._chosen == "auto":
            self.precision = "f32" if frame.is_deep else "f16"
        whole = frame.whole(self.precision)
        route, size = whole.route, whole.route.sizes.input
        if route.network.is_local:
            return (whole,)
        is_cut = route.wraps or max(size) > (self._tile or max(size)) or route.objection(self.runner, *size)
        return (is_cut and frame.halves(self.precision)) or (whole,)

    def _work(self, until: AnyFrame | None = None) -> None:
        refusal = None
        try:
            while True:
                try:
                    return self._advance(until)
                except HalfOverflowError:
                    self._go_on_in_f32()
                except OutOfMemoryError as error:
                    if not refusal:
                        message = f"the device is short of memory ({error}), so the tiles get smaller"
                        warnings.warn(message, AccuracyWarning, stacklevel=1)
                    refusal = refusal or str(error)
                    self.tiling.cache_clear()
                except InputError:
                    if not refusal:
                        raise
                    self.runner.forget_refusals()
                    self.tiling.cache_clear()
                    raise DeviceError(
                        f"the device is out of memory ({refusal}), and this work cannot be cut any smaller; "
                        "free some of its memory, or choose another device"
                    ) from None
                self.runner.abandon()
                self._in_flight = dict.fromkeys(self._in_flight)
        except BaseException:
            self.runner.abandon()
            for frame in self._in_flight:
                if isinstance(frame, TemporalFrame):
                    frame.lose_history()
            self._in_flight.clear()
            raise

    def _advance(self, until: AnyFrame | None) -> None:
        for frame, jobs in self._in_flight.items():
            if jobs is None:
                self._in_flight[frame] = sum(1 for _ in self._start(frame))
        if until:
            _, *later = dropwhile(lambda each: each is not until, self._in_flight)
            self.runner.finish(leaving=sum(self._in_flight[each] or 0 for each in later))
            for frame in self._in_flight.keys() - later:
                frame.is_done = True
                del self._in_flight[frame]

    def _start(self, frame: AnyFrame) -> Iterator[None]:
        """Yields for each job that it leaves running."""
        if isinstance(frame, TemporalFrame):
            self.runner.start(frame.job)
            yield
            return
        for number, each in enumerate(self.passes(frame)):
            if number:
                self.runner.finish()
            tiling = self.tiling(each.route)
            if tiling.fade:
                run_blended(self.runner, each, tiling)
                continue
            for job in each.jobs(tiling):
                self.runner.start(job)
                yield

    def _go_on_in_f32(self) -> None:
        self._chosen = self.precision = "f32"
        message = "the network's values went beyond the range of f16, so it runs in f32 from here on"
        warnings.warn(message, AccuracyWarning, stacklevel=5)
