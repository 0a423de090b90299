"""The schedule on matrix tiles for any layer: sums stay in registers, and weights stream past them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import ClassVar

from d4r_kernels.convolution.source import Piece
from d4r_kernels.convolution.tile_writers import Corner, SharedWriter
from d4r_kernels.convolution.tiled import Tiled
from d4r_kernels.index import Index, ceil_div
from d4r_kernels.schedule import Grid
from d4r_shaders import (
    Kernel,
    Shared,
    Tile,
    Value,
    Variable,
    barrier,
    kernel,
    local_index,
    loop,
    multiply_add,
    typed,
    u32,
    u32x4,
    when,
    workgroup_id,
    zero_tile,
)

_FETCHED_TOGETHER = 4

_Sums = list[dict[Index, Variable[Tile]]]
"""The sums are indexed by row, and then by first channel."""


@dataclass(frozen=True, kw_only=True)
class Streamed(Tiled):
    """A workgroup computes one block of `rows` rows, staging a few tiles of input channels at a time.

    A column of the kernel is loaded once for all the rows, and each staged row once for the column.
    """

    staged_tiles: int
    prefetches: bool = False
    """True if the next channels are prefetched while these are multiplied, in unrolled steps."""
    unrolls: bool = False
    """True if each chunk of channels has code of its own, which then knows the tensor that it reads.
    Loads in a branch for each tensor are waited for where the branches meet, which undoes the prefetch."""

    choices: ClassVar[Mapping[str, Sequence[int]]] = {
        "rows": (2, 4, 5, 8),
        "columns": (1, 2, 4),
        "channel_subgroups": (1, 2, 3, 4),
        "channel_tiles": (1, 2, 3),
        "staged_tiles": (1, 2, 4),
        "prefetches": (False, True),
        "stores_vectors": (False, True),
    }

    @property
    def staged_channels(self) -> int:
        return self.staged_tiles * self.units.k

    @property
    def staged_rows(self) -> int:
        return self.convolution.window.covered(0, self.bands * self.rows)

    @property
    def written_rows(self) -> int:
        return 1 if self.writer is SharedWriter else min(self.rows, 4)

    @property
    def held_tiles(self) -> tuple[int, int]:
        return self.convolution.kernel_height * self.channel_tiles, self.rows * self.channel_tiles

    @property
    def _items(self) -> int:
        """The number of vectors to stage."""
        return self.staged_rows * self.staged_width * self.staged_groups

    @property
    def registers(self) -> int:
        return super().registers + 4 * ceil_div(self._items, self.threads) * self.prefetches

    def grid(self, width: int, height: int) -> Grid:
        # Blocks of channels come first, so that they find each other's input in the cache.
        return self.channel_blocks, ceil_div(width, self.strip), ceil_div(height, self.bands * self.rows)

    def trace(self) -> Kernel:
        convolution, chunks = self.convolution, self.input_tiles // self.staged_tiles
        down, across = convolution.window.stride

        @kernel(self.target, workgroup_size=self.threads)
        def convolve_streamed() -> None:
            channel_block, block_x, block_y = map(Index, workgroup_id())
            left, top = block_x * self.strip, block_y * (self.bands * self.rows)
            first_channel = channel_block * self.block.channels
            writer = self.writer(convolution.output, self.block, first_channel)
            convolution.source.extent()
            staged = Shared("staged", u32x4, self.staged_vectors)
            x, channels = self.subgroup_place()

            def fetch(items: Iterable[Index], chunk: Index) -> list[Value]:
                pieces = []
                for item in items:
                    row, column, group = self._place(item)
                    is_mine = (item.value < self._items) & (chunk.value < chunks)
                    pieces.append(Piece(top * down + row, left * across + column, group, is_mine))
                return self.fetch(pieces, chunk * self.staged_groups) if pieces else []

            mine = [
                Index(local_index()) + first
                for first in range(0, self._items, self.threads)
                if self.prefetches
            ]
            ahead = [Variable(vector) for vector in fetch(mine, Index())]
            sums = [{each: Variable(zero_tile()) for each in channels} for _ in range(self.rows)]
            for chunk in map(Index.of, range(chunks) if self.unrolls else loop(chunks)):
                for item, vector in zip(mine, ahead, strict=True):
                    with when(item.value < self._items):
                        staged[self.staged_at(*self._place(item))] = vector.value
                if not self.prefetches:
                    together = 1 if self.target.software else _FETCHED_TOGETHER
                    for first in loop(self._items, start=local_index(), step=together * self.threads):
                        items = [Index(first) + at * self.threads for at in range(together)]
                        for item, fetched in zip(items, fetch(items, chunk), strict=True):
                            with when(item.value < self._items):
                                staged[self.staged_at(*self._place(item))] = fetched
                barrier()
                for vector, value in zip(ahead, fetch(mine, chunk + 1), strict=True):
                    vector.value = value
                steps = convolution.kernel_width * self.staged_tiles
                for step in map(Index.of, range(steps) if self.prefetches else loop(steps)):
                    weights = self._weights(first_channel, channels, chunk, step)
                    self._multiply(sums, staged, weights, x, step)
                barrier()

            for done in range(0, self.rows, self.written_rows):
                y = top + self.subgroup_row() + done
                corner = Corner(left, y.value, typed(0, u32), convolution.output.extent()[1])
                rows = sums[done : done + self.written_rows]
                for channel in channels:
                    writer.put(
                        {row: each[channel].value for row, each in enumerate(rows)}, corner, x, channel
                    )
                writer.flush(corner)
                if self.writer is SharedWriter:
                    barrier()

        return convolve_streamed

    def _place(self, item: Index) -> tuple[Index, Index, Index]:
        """A staged vector's row, column and group."""
        pixel = item // self.staged_groups
        return pixel // self.staged_width, pixel % self.staged_width, item % self.staged_groups

    def _weights(
        self, first: Index, channels: Iterable[Index], chunk: Index, step: Index
    ) -> dict[tuple[Index, int], Tile]:
        """A column of the kernel, for one tile of input channels."""
        dx, input_tile = step // self.staged_tiles, chunk * self.staged_tiles + step % self.staged_tiles
        return {
            (each, y): self.weight_tile(first + each, y, dx, input_tile)
            for each, y in product(channels, range(self.convolution.kernel_height))
        }

    def _multiply(
        self, sums: _Sums, staged: Shared, weights: dict[tuple[Index, int], Tile], x: Index, step: Index
    ) -> None:
        window = self.convolution.window
        column = x * window.stride[1] + step // self.staged_tiles * window.dilation[1]
        uses: dict[int, list[tuple[Variable[Tile], Tile]]] = {}
        for (row, held), ((channel, y), weight) in product(enumerate(sums), weights.items()):
            uses.setdefault(row * window.stride[0] + y * window.dilation[0], []).append(
                (held[channel], weight)
            )
        for row, products in sorted(uses.items()):
            pixels = self.pixel_tile(
                staged, self.subgroup_row() * window.stride[0] + row, column, step % self.staged_tiles
            )
            for total, weight in products:
                total.value = multiply_add(pixels, weight, total.value)
