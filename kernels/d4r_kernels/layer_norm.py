"""Brings each pixel's channels to mean 0 and variance 1, reading and writing each value once."""

from dataclasses import dataclass
from functools import reduce

from d4r_kernels.fields import Field, Site
from d4r_kernels.index import Index, ceil_div
from d4r_kernels.output import Output
from d4r_kernels.schedule import Grid, Schedule
from d4r_kernels.tensors import GROUP
from d4r_shaders import (
    Kernel,
    Shared,
    Value,
    barrier,
    f32,
    inverse_sqrt,
    kernel,
    local_index,
    select,
    when,
    workgroup_id,
)

_THREADS, _GROUPS_EACH = 128, 4


@dataclass(frozen=True, kw_only=True)
class Normalise(Schedule):
    """A few neighbouring threads share a pixel, and take its groups of channels in turn."""

    source: Field
    channels: int
    epsilon: float
    output: Output

    @property
    def _lanes(self) -> int:
        return ceil_div(self.output.groups, _GROUPS_EACH)

    @property
    def _pixels(self) -> int:
        return _THREADS // self._lanes

    def grid(self, width: int, height: int) -> Grid:
        return ceil_div(width, self._pixels), height, 1

    def trace(self) -> Kernel:
        output, lanes, threads = self.output, self._lanes, self._lanes * self._pixels

        def mean(terms: list[Value], name: str) -> Value:
            own = reduce(Value.__add__, terms) * (1 / self.channels)
            if lanes == 1:
                return own
            parts, first = Shared(name, f32, _THREADS), local_index() // lanes * lanes
            parts[local_index()] = own
            barrier()
            return reduce(Value.__add__, (parts[first + lane] for lane in range(lanes)))

        @kernel(self.target, workgroup_size=threads)
        def normalise() -> None:
            output.read_extents()
            x, y = Index(workgroup_id()[0] * self._pixels + local_index() // lanes), Index(workgroup_id()[1])
            firsts = range(0, output.groups, lanes)
            groups = [Index(local_index()) % lanes + first for first in firsts]
            channels = [group * GROUP + member for group in groups for member in range(GROUP)]

            def real(value: Value, channel: Index) -> Value:
                is_sure = channel.offset + (lanes - 1) * GROUP < self.channels
                return value if is_sure else select(channel.value < self.channels, value, 0.0)

            values = [real(self.source.at(Site(x, y, each)), each) for each in channels]
            middle = mean(values, "sums")
            centred = [real(value - middle, each) for value, each in zip(values, channels, strict=True)]
            factor = inverse_sqrt(mean([each * each for each in centred], "squares") + self.epsilon)
            for at, group in enumerate(groups):
                with when((x.value < output.extent()[0]) & (group.value < output.groups)):
                    output.write(x, y, group, [[each * factor for each in centred[at * GROUP :][:GROUP]]])

        return normalise
