"""What the schedules on matrix tiles share. Pixels are a tile's rows, and output channels its columns."""

from abc import abstractmethod
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from d4r_kernels.convolution.base import ConvolutionSchedule
from d4r_kernels.convolution.source import Piece
from d4r_kernels.convolution.tile_writers import Block, SharedWriter, SubgroupWriter, TileWriter, writer_for
from d4r_kernels.convolution.weight_tiles import WeightTiles
from d4r_kernels.index import Index, ceil_div, round_up
from d4r_kernels.output import Output
from d4r_kernels.schedule import Preparation
from d4r_kernels.tensors import GROUP, Features
from d4r_shaders import (
    MatrixUnits,
    Shared,
    Tile,
    Value,
    Variable,
    load_tile,
    subgroup_index,
    typed,
    u32x4,
    when,
)


def suits_vectors(output: Output, units: MatrixUnits) -> bool:
    """Tell whether a tile's groups are whole vectors of features, and as many for each lane."""
    return isinstance(output.tensor, Features) and units.m * units.n % (GROUP * units.subgroup_size) == 0


@dataclass(frozen=True, kw_only=True)
class Tiled(ConvolutionSchedule):
    """A workgroup covers a strip `columns` tiles wide, and stages its input as f16 in workgroup memory."""

    rows: int
    """The number of rows between barriers."""
    columns: int
    """The number of subgroups side by side."""
    channel_subgroups: int
    """The number of subgroups that share the same pixels."""
    channel_tiles: int
    """The number of tiles of output channels in each subgroup."""
    bands: int = 1
    """The number of subgroups above one another, each with `rows` rows of its own."""
    stores_vectors: bool = False
    """True if results go through a `SubgroupWriter`."""

    @property
    @abstractmethod
    def staged_channels(self) -> int:
        """Input channels that are staged at once: whole tiles."""

    @property
    @abstractmethod
    def staged_rows(self) -> int: ...

    @property
    @abstractmethod
    def written_rows(self) -> int:
        """Rows of sums that are handed to the writer between flushes."""

    @property
    @abstractmethod
    def held_tiles(self) -> tuple[int, int]:
        """The numbers of weight tiles and sum tiles that a subgroup holds at once."""

    @property
    def threads(self) -> int:
        return self.bands * self.columns * self.channel_subgroups * self.units.subgroup_size

    @property
    def strip(self) -> int:
        return self.columns * self.units.m

    @property
    def block(self) -> Block:
        channels = self.channel_subgroups * self.channel_tiles * self.units.n
        return Block(self.units, self.threads, self.written_rows, self.strip, channels, self.channel_tiles)

    @property
    def channel_blocks(self) -> int:
        return ceil_div(self.convolution.sums, self.block.channels)

    @property
    def input_tiles(self) -> int:
        return round_up(self.convolution.source.channels, self.staged_channels) // self.units.k

    @property
    def weights(self) -> WeightTiles:
        """They lie as [output tile][y][x][input tile]."""
        columns = self.channel_blocks * self.channel_subgroups * self.channel_tiles
        taps = self.convolution.kernel_height * self.convolution.kernel_width
        return WeightTiles(self.target, self.units, columns * taps * self.input_tiles)

    @property
    def preparations(self) -> list[Preparation]:
        return self.weights.preparations

    @property
    def staged_groups(self) -> int:
        return self.staged_channels // GROUP

    @property
    def staged_width(self) -> int:
        return self.convolution.window.covered(1, self.strip)

    @property
    def pixel_stride(self) -> int:
        """The stride counts vectors. It is odd, so that the rows of a tile fall into different banks."""
        return self.staged_groups | 1

    @property
    def staged_vectors(self) -> int:
        return self.staged_rows * self.staged_width * self.pixel_stride

    @property
    def writer(self) -> type[TileWriter]:
        return SubgroupWriter if self.stores_vectors else writer_for(self.convolution.output, self.units)

    @property
    def workgroup_memory(self) -> int:
        return self.staged_vectors * 16 + self.writer.workgroup_memory(self.convolution.output, self.block)

    @property
    def registers(self) -> int:
        """An estimate for one lane: the tiles, two more for the epilogue, pixels in flight and addresses."""
        weights, sums = self.held_tiles
        units = self.units
        return weights * units.operand_registers + (sums + 2) * units.m * units.n // units.subgroup_size + 48

    @property
    def fits(self) -> bool:
        whole_groups = (
            self.channel_blocks == 1 or self.block.channels % self.convolution.output.group_sums == 0
        )
        return (
            whole_groups
            and (not self.stores_vectors or suits_vectors(self.convolution.output, self.units))
            and (self.bands == 1 or self.writer is not SharedWriter)
            and self.threads <= self.target.workgroup_size
            and self.workgroup_memory <= self.target.workgroup_memory
            and self.registers <= self.units.registers
        )

    def pack(self, weight: NDArray[np.float32]) -> NDArray[Any]:
        n, k = self.units.n, self.units.k
        ordered = self._ordered(weight, self.channel_blocks * self.block.channels, self.input_tiles * k)
        tiles = ordered.reshape(-1, n, self.input_tiles, k, *weight.shape[2:])
        return tiles.transpose(0, 4, 5, 2, 1, 3).astype(np.float16, order="C")

    def subgroup_row(self) -> Index:
        """This subgroup's first row within the block."""
        band = Index(subgroup_index()) // (self.columns * self.channel_subgroups)
        return band * self.rows if self.bands > 1 else Index()

    def subgroup_place(self) -> tuple[Index, list[Index]]:
        """This subgroup's first pixel within the strip, and its first channels within the block."""
        subgroup = Index(subgroup_index())
        first = subgroup % self.channel_subgroups * self.channel_tiles
        x = subgroup // self.channel_subgroups % self.columns * self.units.m if self.columns > 1 else Index()
        return x, [(first + tile) * self.units.n for tile in range(self.channel_tiles)]

    def weight_tile(self, channel: Index, y: int, x: Index | int, input_tile: Index | int) -> Tile:
        convolution, units = self.convolution, self.units
        tap = (channel // units.n * convolution.kernel_height + y) * convolution.kernel_width + x
        return self.weights.load(tap * self.input_tiles + input_tile)

    def staged_at(self, row: Index, x: Index, group: Index | int) -> Value:
        return ((row * self.staged_width + x) * self.pixel_stride + group).value

    def pixel_tile(self, staged: Shared, row: Index, x: Index, input_tile: Index | int) -> Tile:
        at = self.staged_at(row, x, Index.of(input_tile) * (self.units.k // GROUP))
        return load_tile("left", staged, at, self.pixel_stride * self.convolution.window.stride[1])

    def fetch(self, pieces: Sequence[Piece], first_group: Index) -> list[Value]:
        """Load pieces of the padded source, or zeros where it has none. Groups start at `first_group`."""
        source = self.convolution.source
        fetched = [Variable(typed(0, u32x4)) for _ in pieces]
        for run, start in zip(source.runs, source.starts, strict=True):
            known = first_group.known
            if known is not None and not -self.staged_groups < known - start < run.groups:
                continue
            # One branch round all the loads from a tensor lets them overlap.
            is_near = (
                first_group + (self.staged_groups - 1)
            ).value - start < run.groups + self.staged_groups - 1
            with when(is_near) if source.runs[1:] and known is None else nullcontext():
                for held, piece in zip(fetched, pieces, strict=True):
                    x, y, exists = self.convolution.source_pixel(piece.x, piece.row)
                    group = Index((first_group + piece.group).value - start)
                    if source.runs[1:] or run.groups % self.staged_groups:
                        exists &= group.value < run.groups
                    with when(exists & piece.is_mine):
                        held.value = run.tensor.packed_group(
                            x, y, (group if run.groups > 1 else Index()) + run.first
                        )
        return [held.value for held in fetched]
