"""The three kernels of attention across channels. Their layouts and regions are those of the graph."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import ClassVar

from d4r_kernels.attention.problem import Heads
from d4r_kernels.elementwise import LOG2_E
from d4r_kernels.fields import Field, Site
from d4r_kernels.index import Index, ceil_div
from d4r_kernels.output import Output
from d4r_kernels.pointwise import THREADS, grid_of_groups, my_group
from d4r_kernels.schedule import Grid, Schedule
from d4r_kernels.tensors import GROUP, Features, Tensor
from d4r_shaders import (
    Kernel,
    Value,
    Variable,
    exp2,
    f32,
    fma,
    inverse_sqrt,
    kernel,
    local_index,
    loop,
    maximum,
    select,
    typed,
    when,
    workgroup_id,
)

_FEW_THREADS = 64
"""These kernels have little work, which small workgroups spread better."""
_AT_ONCE = 8
_SHORTEST_NORM = 1e-12


def _zeros(count: int = GROUP) -> list[Variable[Value]]:
    return [Variable(typed(0.0, f32)) for _ in range(count)]


def _values(held: list[Variable[Value]]) -> list[Value]:
    return [each.value for each in held]


def _my_item(each_pixel: int) -> tuple[Index, Index, Index]:
    """Return this thread's x, its y, and which of that pixel's items it has."""
    across = Index(workgroup_id()[0] * _FEW_THREADS + local_index())
    return across // each_pixel, Index(workgroup_id()[1]), across % each_pixel


@dataclass(frozen=True, kw_only=True)
class SumProducts(Schedule):
    """A thread takes one group of queries and one of keys through a region."""

    queries: Heads
    keys: Heads
    heads: int
    size: int
    is_windowed: bool
    output: Output

    def grid(self, width: int, height: int) -> Grid:
        return ceil_div(width * self.heads * self.keys.groups**2, _FEW_THREADS), height, 1

    def trace(self) -> Kernel:
        size, groups, output = self.size, self.keys.groups, self.output
        at_once = 1 if self.target.software else _AT_ONCE

        @kernel(self.target, workgroup_size=_FEW_THREADS)
        def sum_products() -> None:
            x, y, item = _my_item(self.heads * groups**2)
            head, own, its = item // groups**2, item // groups % groups, item % groups
            width, height, _ = self.queries.tensor.extent()
            count = size**2 if self.is_windowed else (width + (size - 1) - x.value) // size
            with when(x.value < output.extent()[0]):
                products, squares = [_zeros() for _ in range(GROUP)], [_zeros(), _zeros()]
                for first in map(Index, loop(count, step=at_once)):
                    for at in (first + each for each in range(at_once)):
                        place = (
                            (x * size + at % size, y * size + at // size)
                            if self.is_windowed
                            else (at * size + x, y)
                        )
                        inside = place[0].at_most(width - 1), place[1].at_most(height - 1)
                        pair = [self.queries.values(*inside, head, own), self.keys.values(*inside, head, its)]
                        if not isinstance(count, int) or count % at_once:
                            pair = [[select(at.value < count, each, 0.0) for each in row] for row in pair]
                        for row, query in zip(products, pair[0], strict=True):
                            for total, key in zip(row, pair[1], strict=True):
                                total.value = fma(query, key, total.value)
                        for row, values in zip(squares, pair, strict=True):
                            for total, value in zip(row, values, strict=True):
                                total.value = fma(value, value, total.value)
                top = head * (self.keys.width + 2)
                for number, row in enumerate(products):
                    output.write(x, y, (top + own * GROUP + number) * groups + its, [_values(row)])
                with when(own.value.equals(its.value)):
                    for number, row in enumerate(squares, self.keys.width):
                        output.write(x, y, (top + number) * groups + its, [_values(row)])

        return sum_products


@dataclass(frozen=True, kw_only=True)
class ShareChannels(Schedule):
    """A thread takes one query."""

    source: Tensor
    temperatures: Field
    heads: int
    width: int
    used: int
    result: Features

    def grid(self, width: int, height: int) -> Grid:
        return ceil_div(width * self.heads * self.width, _FEW_THREADS), height, 1

    def trace(self) -> Kernel:
        @kernel(self.target, workgroup_size=_FEW_THREADS)
        def share_channels() -> None:
            x, y, item = _my_item(self.heads * self.width)
            head, query = item // self.width, item % self.width

            def summed(row: Index | int, column: Index | int) -> Value:
                return self.source.at(Site(x, y, (head * (self.width + 2) + row) * self.width + column))

            def inverse_norm(row: int, column: Index | int) -> Value:
                return inverse_sqrt(maximum(summed(self.width + row, column), _SHORTEST_NORM**2))

            with when(x.value < self.result.extent()[0]):
                factor = inverse_norm(0, query) * (self.temperatures.at(Site(x, y, head)) * LOG2_E)
                scores = [summed(query, key) * inverse_norm(1, key) * factor for key in range(self.used)]
                largest = reduce(maximum, scores)
                odds = [exp2(each - largest) for each in scores]
                share = select(query.value < self.used, 1.0 / reduce(Value.__add__, odds), 0.0)
                # Neighbouring threads store neighbouring values.
                for key in range(self.width):
                    value = odds[key] * share if key < self.used else typed(0.0, f32)
                    self.result.write_value(x, y, (head * self.width + key) * self.width + query, value)

        return share_channels


@dataclass(frozen=True, kw_only=True)
class MixHeads(Schedule):
    """A thread takes one group for several rows of a region, which share their matrix."""

    values: Heads
    matrices: Heads
    size: int
    is_windowed: bool
    output: Output
    rows: int

    choices: ClassVar[Mapping[str, Sequence[int]]] = {"rows": (1, 2, 4, 8)}

    @property
    def fits(self) -> bool:
        return not self.is_windowed or self.size % self.rows == 0

    @property
    def _row_step(self) -> int:
        return 1 if self.is_windowed else self.size

    def grid(self, width: int, height: int) -> Grid:
        return grid_of_groups(
            self.output, width, ceil_div(height, self.rows * self._row_step) * self._row_step
        )

    def trace(self) -> Kernel:
        output, groups, step = self.output, self.values.groups, self._row_step

        @kernel(self.target, workgroup_size=THREADS)
        def mix_heads() -> None:
            output.read_extents()
            (width, height), (x, line, group) = output.extent(), my_group(output)
            rows = [(line // step * self.rows + each) * step + line % step for each in range(self.rows)]
            region = [each // self.size if self.is_windowed else each % self.size for each in (x, rows[0])]
            head = group // groups
            with when((x.value < width) & (rows[0].value < height)):
                totals = [_zeros() for _ in rows]
                for part in map(
                    Index.of, loop(groups) if self.target.software or groups > 2 else range(groups)
                ):
                    values = [self.values.values(x, y.at_most(height - 1), head, part) for y in rows]
                    for member in range(GROUP):
                        row = (part * GROUP + member) * groups
                        shares = self.matrices.values(region[0], region[1], head, row + group % groups)
                        for held, own in zip(totals, values, strict=True):
                            for total, share in zip(held, shares, strict=True):
                                total.value = fma(own[member], share, total.value)
                for y, held in zip(rows, totals, strict=True):
                    with when(y.value < height):
                        output.write(x, y, group, [_values(held)])

        return mix_heads
