"""A chain's block of pixels in workgroup memory, and its ways from and to stored tensors."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from d4r_kernels.borders import moved
from d4r_kernels.convolution.chain import Chain, Slab
from d4r_kernels.convolution.computed import Computed
from d4r_kernels.convolution.source import Piece
from d4r_kernels.index import Index
from d4r_kernels.tensors import GROUP, Features
from d4r_shaders import (
    MatrixUnits,
    Shared,
    Tile,
    Value,
    barrier,
    boolean,
    load_tile,
    local_index,
    loop,
    store_tile,
    typed,
    u32x4,
    when,
)
from d4r_shaders.types import TileRole


class Layout(NamedTuple):
    """A block is one tile wide, halo included. Each of its pixels has the channels of all slabs."""

    chain: Chain
    units: MatrixUnits
    rows: int
    """It stores so many rows."""

    @property
    def columns(self) -> int:
        """It stores so many columns."""
        return self.units.m - 2 * self.chain.halo

    @property
    def stride(self) -> int:
        """A pixel takes so many vectors. That is odd, so that a tile's rows fall into different banks."""
        return self.groups(self.chain.tiles) | 1

    @property
    def bytes(self) -> int:
        """A filter's tiles pass a row's ends, which spoils only the halo. So both ends have spare pixels."""
        halos = 2 * self.chain.halo
        return ((self.rows + halos) * self.units.m + halos) * self.stride * 16

    def groups(self, tiles: int) -> int:
        return tiles * self.units.n // GROUP

    def rows_of(self, slab: Slab) -> range:
        """Return the rows in which a slab is needed."""
        margin, halo = self.chain.margins[slab], self.chain.halo
        return range(halo - margin, halo + self.rows + margin)


class Slabs:
    """Rows and columns count from the corner of the halo, whose place in the picture may wrap below 0."""

    def __init__(self, layout: Layout, threads: int, size: Value, x: Value, y: Value) -> None:
        """The picture has that size, and x and y count its blocks."""
        self._layout, self._chain, self._threads = layout, layout.chain, threads
        self._memory = Shared("slabs", u32x4, layout.bytes // 16)
        self._width, self._height = size
        self._left = Index(moved(x * layout.columns, -layout.chain.halo))
        self._top = Index(moved(y * layout.rows, -layout.chain.halo))

    def tile(self, role: TileRole, slab: Slab, tile: Index, row: Index, x: int = 0) -> Tile:
        at = self._at(slab, row, Index.of(x), tile * self._layout.groups(1))
        return load_tile(role, self._memory, at, self._layout.stride)

    def put(self, values: Tile, slab: Slab, tile: Index, row: Index) -> None:
        at = self._at(slab, row, Index(), tile * self._layout.groups(1))
        store_tile(values, self._memory, at, self._layout.stride)

    def fetch(self, inputs: Mapping[Slab, Computed]) -> list[Value]:
        """Load this thread's vectors, with no branch.

        What lies outside the picture is read from an edge, and a group of padding from the last real one.
        """
        fetched = []
        for slab, source in inputs.items():
            for row, column, group, _ in self._pieces(slab):
                x = (self._left + column).at_most(self._width - 1)
                y = (self._top + row).at_most(self._height - 1)
                if source.groups < self._layout.groups(slab.tiles):
                    group = group.at_most(source.groups - 1)
                if isinstance(source.value, Features):
                    fetched.append(source.value.packed_group(x, y, group))
                else:
                    fetched += source.column(x, y, 1, group, self._height)
        return fetched

    def stage(self, slabs: Sequence[Slab], fetched: Sequence[Value]) -> None:
        pieces = [(slab, piece) for slab in slabs for piece in self._pieces(slab)]
        for (slab, (row, x, group, is_mine)), words in zip(pieces, fetched, strict=True):
            with when(is_mine):
                self._memory[self._at(slab, row, x, group)] = words

    def store(self, slab: Slab, tensor: Features) -> None:
        """Padding is stored too, so that memory is written in whole sectors."""
        halo = self._chain.halo
        pieces = list(self._pieces(slab, range(halo, halo + self._layout.rows)))
        vectors = [self._memory[self._at(slab, row, x, group)] for row, x, group, _ in pieces]
        for (row, x, group, is_mine), words in zip(pieces, vectors, strict=True):
            is_wanted = self._exists(x, row) & (x.value - halo < self._layout.columns)
            at = tensor.address(tensor.pixel(self._left + x, self._top + row), group * GROUP)
            with when(is_wanted & is_mine):
                tensor.buffer(writable=True)[at.value] = words

    def clear_outside(self, slabs: Sequence[Slab]) -> None:
        """Give filters the zeros round the picture. Most blocks have none, and skip the barrier too."""
        layout, width = self._layout, self._layout.units.m
        last = Index.of(width - 1), Index.of(layout.rows + 2 * self._chain.halo - 1)
        with when(~(self._exists(Index(), Index()) & self._exists(*last))):
            for slab in slabs:
                rows = layout.rows_of(slab)
                for pixel in map(Index, loop(len(rows) * width, start=local_index(), step=self._threads)):
                    row, x = pixel // width + rows.start, pixel % width
                    with when(~self._exists(x, row)):
                        for group in map(Index.of, range(layout.groups(slab.tiles))):
                            self._memory[self._at(slab, row, x, group)] = 0
            barrier()

    def _exists(self, x: Index, row: Index) -> Value:
        return ((self._left + x).value < self._width) & ((self._top + row).value < self._height)

    def _at(self, slab: Slab, row: Index, x: Index, group: Index) -> Value:
        layout = self._layout
        pixel = row * layout.units.m + x + self._chain.halo
        return (pixel * layout.stride + group + layout.groups(self._chain.places[slab])).value

    def _pieces(self, slab: Slab, rows: range | None = None) -> Iterator[Piece]:
        rows, groups = rows or self._layout.rows_of(slab), self._layout.groups(slab.tiles)
        line = self._layout.units.m * groups
        for first in range(0, len(rows) * line, self._threads):
            # Whole rows are counted apart, so that vectors above one another share most of their address.
            item = Index(local_index()) + first % line
            row, is_mine = item // line + (rows.start + first // line), typed(True, boolean)
            if first + self._threads > len(rows) * line:
                row, is_mine = row.at_most(rows.stop - 1), row.value < rows.stop
            yield Piece(row, item % line // groups, item % groups, is_mine)
