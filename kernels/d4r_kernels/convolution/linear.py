"""The schedule for 1×1 layers, which wait on memory: all of a pixel's channels are staged, once."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import reduce
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from d4r_kernels.convolution.computed import Computed
from d4r_kernels.convolution.source import Piece
from d4r_kernels.convolution.tile_writers import Corner, SubgroupWriter
from d4r_kernels.convolution.tiled import Tiled
from d4r_kernels.index import Index, ceil_div, round_up
from d4r_kernels.schedule import Grid
from d4r_shaders import (
    Kernel,
    Shared,
    Value,
    Variable,
    barrier,
    boolean,
    f32,
    f32x2,
    fma,
    inverse_sqrt,
    kernel,
    local_index,
    loop,
    maximum,
    multiply_add,
    select,
    typed,
    u32,
    u32x4,
    unpack_half,
    vector,
    when,
    workgroup_id,
    zero_tile,
)


@dataclass(frozen=True, kw_only=True)
class Linear(Tiled):
    """A workgroup stages a block of pixels, and goes through all the blocks of output channels.

    A norm before the layer costs little: its mean is taken off the weights, and its factor scales the sums.
    """

    computed: Computed | None = None
    """This stands in for the convolution's source."""
    reads_early: bool = False
    """True if the epilogue's operands are loaded before the products."""
    stores_vectors: bool = True

    choices: ClassVar[Mapping[str, Sequence[int]]] = {
        "rows": (1, 2, 3, 4, 6),
        "bands": (1, 2, 4),
        "channel_subgroups": (1, 2, 3, 4, 6),
        "channel_tiles": (1, 2, 3),
        "reads_early": (False, True),
    }

    @property
    def staged_channels(self) -> int:
        return round_up(self.convolution.source.channels, self.units.k)

    @property
    def staged_rows(self) -> int:
        return self.bands * self.rows

    @property
    def written_rows(self) -> int:
        return self.rows

    @property
    def held_tiles(self) -> tuple[int, int]:
        return 2 * self.channel_tiles, self.rows * self.channel_tiles

    @property
    def _epsilon(self) -> float | None:
        return self.computed.epsilon if self.computed else None

    @property
    def _pixels(self) -> int:
        return self.staged_rows * self.strip

    @property
    def _shares(self) -> int:
        """So many threads add up each pixel's channels, for a norm."""
        return 2 if self.threads >= 2 * self._pixels else 1

    @property
    def workgroup_memory(self) -> int:
        return super().workgroup_memory + 8 * self._shares * self._pixels * (self._epsilon is not None)

    def pack(self, weight: NDArray[np.float32]) -> NDArray[Any]:
        return super().pack(weight if self._epsilon is None else weight - weight.mean(1, keepdims=True))

    def grid(self, width: int, height: int) -> Grid:
        return ceil_div(width, self.strip), ceil_div(height, self.staged_rows), 1

    def trace(self) -> Kernel:
        output = self.convolution.output

        @kernel(self.target, workgroup_size=self.threads)
        def convolve_linear() -> None:
            output.read_extents()
            left, top = Index(workgroup_id()[0]) * self.strip, Index(workgroup_id()[1]) * self.staged_rows
            staged = Shared("staged", u32x4, self.staged_vectors)
            self._stage(staged, left, top)
            barrier()
            factor = None if self._epsilon is None else self._norm(staged, self._epsilon)
            (x, channels), first_row = self.subgroup_place(), self.subgroup_row()
            corner = Corner(left, (top + first_row).value, typed(0, u32), output.extent()[1])
            for block in map(Index, loop(self.channel_blocks)) if self.channel_blocks > 1 else [Index()]:
                first = block * self.block.channels
                writer = SubgroupWriter(output, self.block, first)
                writer.factor = factor
                if self.reads_early:
                    writer.read_operands(corner, range(self.rows), x, channels[0])
                sums = [[Variable(zero_tile()) for _ in channels] for _ in range(self.rows)]
                # A subgroup with no channels still passes the writer's barriers, as lavapipe needs.
                with when((first + channels[0]).value < self.convolution.sums):
                    for step in self._range(self.input_tiles):
                        weights = [self.weight_tile(first + each, 0, 0, step) for each in channels]
                        for row, totals in enumerate(sums):
                            pixels = self.pixel_tile(staged, first_row + row, x, step)
                            for total, weight in zip(totals, weights, strict=True):
                                total.value = multiply_add(pixels, weight, total.value)
                for at, channel in enumerate(channels):
                    writer.put({row: each[at].value for row, each in enumerate(sums)}, corner, x, channel)
                writer.flush(corner)

        return convolve_linear

    def _range(self, count: int) -> Iterator[Index]:
        return map(Index.of, loop(count) if self.target.software else range(count))

    def _my_items(self, count: int, *, unrolled: bool) -> Iterator[Index]:
        if self.target.software or not unrolled:
            yield from map(Index, loop(count, start=local_index(), step=self.threads))
            return
        for first in range(0, count, self.threads):
            item = Index(local_index()) + first
            with when(item.value < count) if first + self.threads > count else nullcontext():
                yield item

    def _stage(self, staged: Shared, left: Index, top: Index) -> None:
        """A thread takes one group of a column of pixels at a time."""
        computed, groups, height = self.computed, self.staged_groups, self.convolution.output.extent()[1]
        count = self.bands * self.strip * groups
        for item in self._my_items(count, unrolled=not (computed and computed.filters)):
            group, x = item % groups, item // groups % self.strip
            first = item // (groups * self.strip) * self.rows if self.bands > 1 else Index()
            if computed:
                real = group.at_most(computed.groups - 1) if computed.groups < groups else group
                vectors = computed.column(left + x, top + first, self.rows, real, height)
                if computed.groups < groups:
                    vectors = [select(group.value < computed.groups, each, 0) for each in vectors]
            else:
                wanted = typed(True, boolean)
                places = [Piece(top + first + row, left + x, group, wanted) for row in range(self.rows)]
                vectors = self.fetch(places, Index())
            for row, each in enumerate(vectors):
                staged[self.staged_at(first + row, x, group)] = each

    def _norm(self, staged: Shared, epsilon: float) -> Callable[[int, Index], Value]:
        """Add up the staged values and their squares, and return what gives a pixel's factor from that."""
        shares, pixels, channels = self._shares, self._pixels, self.convolution.source.channels
        moments, each = Shared("moments", f32x2, shares * pixels), ceil_div(self.staged_groups, shares)
        for item in self._my_items(shares * pixels, unrolled=True):
            totals, squares = (Variable(typed(0.0, f32x2)) for _ in range(2))
            for step in self._range(each):
                group = item // pixels * each + step
                words = staged[self.staged_at(Index(), item % pixels, group)]
                if self.staged_groups % shares:
                    words = select(group.value < self.staged_groups, words, 0)
                for pair in map(unpack_half, words):
                    totals.value, squares.value = totals.value + pair, fma(pair, pair, squares.value)
            sums = (reduce(Value.__add__, held.value) for held in (totals, squares))
            moments[item.value] = vector(*sums) * typed(1 / channels, f32)
        barrier()

        def factor(row: int, x: Index) -> Value:
            pixel = (self.subgroup_row() + row) * self.strip + x
            mean, square = reduce(
                Value.__add__, (moments[(pixel + at * pixels).value] for at in range(shares))
            )
            return inverse_sqrt(maximum(square - mean * mean, 0.0) + epsilon)

        return factor
