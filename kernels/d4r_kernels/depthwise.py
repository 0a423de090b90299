"""Convolution of each channel alone. A thread takes a column of pixels, whose rows share their loads."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from d4r_kernels.borders import Window
from d4r_kernels.fields import CONSTANTS, Field, Site
from d4r_kernels.index import Index, ceil_div, round_up
from d4r_kernels.output import Output
from d4r_kernels.pointwise import THREADS, grid_of_groups, my_group
from d4r_kernels.schedule import Grid, Schedule
from d4r_kernels.tensors import GROUP, Tensor
from d4r_shaders import Kernel, Value, Variable, f32, fma, kernel, loop, select, typed, when


@dataclass(frozen=True, kw_only=True)
class Depthwise(Field):
    """Its kernel finds its values for a whole column, and hands them on as known."""

    source: Tensor
    first: int
    """It filters the source's channels from this one on."""
    channels: int
    window: Window
    weights: int
    """They start at this vector of the constants."""
    is_unrolled: bool

    @staticmethod
    def ordered(weight: NDArray[np.float32]) -> NDArray[np.float32]:
        """[channel][1][y][x] → [x][y][channel], in whole groups."""
        return np.pad(weight[:, 0].T, ((0, 0), (0, 0), (0, -len(weight) % GROUP))).ravel()

    def _compute(self, site: Site) -> Value:
        raise TypeError("a depthwise filter is computed by columns")

    def column(self, x: Index, y: Index, rows: int, channels: Sequence[Index]) -> list[list[Value]]:
        """Return the sums of so many pixels from (x, y) down. The channels must lie in groups that exist."""
        window, (tall, wide), depth = self.window, self.window.taps, round_up(self.channels, GROUP)
        width, height, _ = self.source.extent()
        totals = [[Variable(typed(0.0, f32)) for _ in channels] for _ in range(rows)]
        uses: dict[int, list[tuple[int, int]]] = {}
        for row, tap in np.ndindex(rows, tall):
            uses.setdefault(row * window.stride[0] + tap * window.dilation[0], []).append((row, tap))
        for across in map(Index.of, range(wide) if self.is_unrolled else loop(wide)):
            padded_x = x * window.stride[1] + across * window.dilation[1]
            for down, users in sorted(uses.items()):
                at_x, at_y, exists = window.locate(padded_x, y * window.stride[0] + down, width, height)
                at_y = at_y.at_most(height - 1)
                for member, channel in enumerate(channels):
                    value = select(exists, self.source.at(Site(at_x, at_y, channel + self.first)), 0.0)
                    for row, tap in users:
                        at = (across * tall + tap) * depth + channel
                        weight = CONSTANTS[(at // 4 + self.weights).value][(at % 4).value]
                        totals[row][member].value = fma(value, weight, totals[row][member].value)
        return [[each.value for each in row] for row in totals]


@dataclass(frozen=True, kw_only=True)
class FilterColumns(Schedule):
    output: Output
    filter: Depthwise
    rows: int

    choices: ClassVar[Mapping[str, Sequence[int]]] = {"rows": (1, 2, 4, 8)}

    def grid(self, width: int, height: int) -> Grid:
        return grid_of_groups(self.output, width, ceil_div(height, self.rows))

    def trace(self) -> Kernel:
        output = self.output

        @kernel(self.target, workgroup_size=THREADS)
        def filter_columns() -> None:
            output.read_extents()
            (width, height), (x, block, group) = output.extent(), my_group(output)
            top, channels = block * self.rows, output.channels(group)
            with when((x.value < width) & (top.value < height)):
                run = [self.filter.column(x + step, top, self.rows, channels) for step in range(output.run)]
                for row in range(self.rows):
                    with when((top + row).value < height):
                        output.write(x, top + row, group, [each[row] for each in run])

        return filter_columns
