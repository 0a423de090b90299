"""Means, sums and extremes over a pixel's channels, or along a row or column. Their source is any field."""

from collections.abc import Sequence
from dataclasses import dataclass

from d4r_kernels.fields import Field, Site, apply
from d4r_kernels.index import Index, ceil_div
from d4r_kernels.output import Output
from d4r_kernels.pointwise import Gather
from d4r_kernels.schedule import Grid, Schedule
from d4r_kernels.tensors import GROUP, Extent
from d4r_shaders import (
    Kernel,
    Shared,
    Value,
    Variable,
    barrier,
    f32,
    kernel,
    local_index,
    loop,
    select,
    typed,
    when,
    workgroup_id,
)

_STARTS = {"mean": 0.0, "sum": 0.0, "max": -3.4e38, "min": 3.4e38}
_THREADS = 256
_AT_ONCE = 4
"""A thread has so many pixels on their way."""


@dataclass(frozen=True)
class Accumulator:
    function: str
    guarded: bool
    """True if values that are not finite are passed on, as in `Apply`."""

    def start(self) -> Variable[Value]:
        return Variable(typed(_STARTS[self.function], f32))

    def add(self, total: Variable[Value], value: Value, is_wanted: Value | None = None) -> None:
        before, function = total.value, self.function if self.function in ("max", "min") else "add"
        after = apply(function, (before, value), (before, value) if self.guarded else ())
        total.value = after if is_wanted is None else select(is_wanted, after, before)

    def result(self, total: Variable[Value], count: Value | float) -> Value:
        return total.value / count if self.function == "mean" else total.value


@dataclass(frozen=True)
class OverChannels(Gather):
    source: Field
    channels: int
    accumulator: Accumulator

    def sums(self, output: Output, x: Index, y: Index, group: Index) -> Sequence[Value]:
        total = self.accumulator.start()
        for first in loop(ceil_div(self.channels, GROUP)):
            for member in range(min(GROUP, self.channels)):
                channel = Index(first) * GROUP + member
                exists = None if member < (self.channels % GROUP or GROUP) else channel.value < self.channels
                self.accumulator.add(total, self.source.at(Site(x, y, channel)), exists)
        return [self.accumulator.result(total, float(self.channels))] * output.group_size


@dataclass(frozen=True, kw_only=True)
class AlongLines(Schedule):
    """A workgroup takes a few groups of channels of one row or column, and its threads share the pixels."""

    source: Field
    size: Extent
    over: str
    accumulator: Accumulator
    output: Output
    every: int = 1
    """A line takes only the rows that lie so many apart, from its own on."""

    @property
    def _groups(self) -> int:
        return min(self.output.groups, 8)

    def grid(self, width: int, height: int) -> Grid:
        return width, height, ceil_div(self.output.groups, self._groups)

    def trace(self) -> Kernel:
        output, accumulator, groups = self.output, self.accumulator, self._groups
        slices = min(_THREADS, self.target.workgroup_size) // groups
        step, at_once = slices * self.every, 1 if self.target.software else _AT_ONCE

        @kernel(self.target, workgroup_size=groups * slices)
        def reduce_lines() -> None:
            output.read_extents()
            x, y, block = map(Index, workgroup_id())
            thread, length = local_index(), self.size.extent()[int(self.over == "y")]
            group = block * groups + thread % groups
            channels = output.channels(group)
            totals = [accumulator.start() for _ in channels]
            start = thread // groups * self.every + (y.value if self.every > 1 else 0)
            for first in loop(length, start=start, step=step * at_once):
                for place in (first + each * step for each in range(at_once)):
                    at = Index(place).at_most(length - 1)
                    for total, channel in zip(totals, channels, strict=True):
                        site = Site(at, y, channel) if self.over == "x" else Site(x, at, channel)
                        accumulator.add(total, self.source.at(site), place < length)

            partial = Shared("partial", f32, GROUP * groups * slices)
            for member, total in enumerate(totals):
                partial[thread + member * groups * slices] = total.value
            barrier()
            with when((thread < groups) & (group.value < output.groups)):
                for other in loop(groups * slices, start=thread + groups, step=groups):
                    for member, total in enumerate(totals):
                        accumulator.add(total, partial[other + member * groups * slices])
                output.write(x, y, group, [[accumulator.result(total, length.to(f32)) for total in totals]])

        return reduce_lines
