"""Tables for the numbers of a launch that only the C host knows: they follow the render size, or the card."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial

from d4r.compiler import Stage
from d4r.compiler.plan import Placed, Stored
from d4r.exports.c.file import Axis, Number, Rule
from d4r.graph.shapes import Grid, Size, Sizes
from d4r_kernels.schedule import Schedule

_MOST_COMPUTE_UNITS = 512


class Rules:
    """The input's size lies between `smallest` and that in `sizes`."""

    def __init__(self, smallest: Size, sizes: Sizes) -> None:
        self._smallest, self._sizes = smallest, sizes
        self.size: Callable[[Grid], tuple[Number, Number]] = cache(self._size)
        self.grid: Callable[[Schedule, Grid], tuple[Number, ...]] = cache(self._grid)

    def _size(self, grid: Grid) -> tuple[Number, Number]:
        def along(axis: Axis) -> Number:
            length, least, most = grid[1 - axis], self._smallest[axis], self._sizes.input[axis]
            if length.of_output or least == most:
                return Number.fixed(grid.size(self._sizes)[axis])
            return _number(axis, [length.at(max(each, least)) for each in range(most + 1)])

        return along(Axis.WIDTH), along(Axis.HEIGHT)

    def _grid(self, schedule: Schedule, grid: Grid) -> tuple[Number, ...]:
        largest = grid.size(self._sizes)
        if self._smallest == self._sizes.input:
            return _by_compute_units(schedule, largest)
        across, down = self.size(grid)
        x = _mapped(across, lambda width: schedule.grid(width, largest[1])[0])
        y = _mapped(down, lambda height: schedule.grid(largest[0], height)[1])
        depth = schedule.grid(*largest)[2]
        assert schedule.grid(across.table[0], down.table[0]) == (x.table[0], y.table[0], depth), schedule
        return x, y, Number.fixed(depth)

    def of_stage(self, stage: Stage) -> Iterator[Rule]:
        """Yield the words of its `sizes` that count workgroups or pixels. Tensors stay where they are."""
        yield from map(Rule, range(3), self.grid(stage.schedule, stage.grid))
        for slot, entry in enumerate(stage.entries, 1):
            width, height = self.size(entry if isinstance(entry, Grid) else entry.grid)
            first = 4 * slot + 2 * isinstance(entry, Placed)
            yield from (Rule(first, width), Rule(first + 1, height))
            if isinstance(entry, Stored):
                yield Rule(first + 2, _mapped(width, entry.tensor.pitch))


def _number(axis: Axis, table: list[int]) -> Number:
    while table[1:] and table[-1] == table[-2]:
        table.pop()
    return Number(axis, table)


def _mapped(number: Number, function: Callable[[int], int]) -> Number:
    return _number(number.axis, list(map(cache(function), number.table)))


def _grid_on(schedule: Schedule, size: Size, units: int) -> tuple[int, int, int]:
    return replace(schedule, target=replace(schedule.target, compute_units=units or None)).grid(*size)


def _by_compute_units(schedule: Schedule, size: Size) -> tuple[Number, ...]:
    """The first entry is for a device that does not tell."""
    grid_on = partial(_grid_on, schedule, size)
    counts = range(1 if grid_on(0) == grid_on(1) == grid_on(_MOST_COMPUTE_UNITS) else _MOST_COMPUTE_UNITS + 1)
    return tuple(_number(Axis.COMPUTE_UNITS, list(each)) for each in zip(*map(grid_on, counts), strict=True))
