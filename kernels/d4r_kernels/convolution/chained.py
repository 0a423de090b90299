"""The schedule for a chain of light layers, whose results pass through workgroup memory."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import product
from math import gcd
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from d4r_kernels.convolution.chain import Chain, Link, Slab
from d4r_kernels.convolution.computed import Computed
from d4r_kernels.convolution.slabs import Layout, Slabs
from d4r_kernels.convolution.weight_tiles import WeightTiles
from d4r_kernels.fields import Field, PerChannel, Site, Sum, Uniform
from d4r_kernels.index import Index, ceil_div
from d4r_kernels.schedule import Grid, Preparation, Schedule
from d4r_kernels.tensors import SIZES, Features
from d4r_shaders import (
    Kernel,
    Tile,
    Value,
    Variable,
    barrier,
    kernel,
    loop,
    map_tiles,
    multiply_add,
    narrow_tile,
    subgroup_index,
    when,
    widen_tile,
    workgroup_id,
    zero_tile,
)

_SUBGROUPS_AT_ONCE = 12
"""A multiprocessor has the registers for about so many."""
_SHARE_WHEN_UNKNOWN = 4
"""A workgroup takes so many blocks if the device does not say how many multiprocessors it has."""
_ANYWHERE = Site(Index(), Index(), Index())


class Epilogue(NamedTuple):
    bias: PerChannel | None
    """The sums start from this."""
    value: Field
    """It is an element-wise function of the sums, constants and the link's operands."""


class _Turn(NamedTuple):
    """What a subgroup loads for one tile of a link's output channels."""

    tile: Index
    weights: list[Tile]
    start: Tile
    constants: dict[Field, Tile]
    uniforms: dict[Field, Value]

    def finished(self, value: Field, given: dict[Field, Tile]) -> Tile:
        tiles = given | self.constants

        def evaluate(*values: Value) -> Value:
            return value.at(_ANYWHERE._replace(known=self.uniforms | dict(zip(tiles, values, strict=True))))

        return narrow_tile(given[value] if value in given else map_tiles(evaluate, *tiles.values()))


@dataclass(frozen=True, kw_only=True)
class Chained(Schedule):
    """A workgroup takes one block after another through all the links, while the next is on its way.

    Subgroups share out a link's tiles of channels, as far as those divide evenly, and then its rows.
    A depthwise filter runs on the matrix units too, with a diagonal tile for each tap.
    """

    chain: Chain
    inputs: tuple[Computed, ...]
    epilogues: tuple[Epilogue, ...]
    results: tuple[Features, ...]
    """These three follow the chain's inputs, links and kept slabs."""
    rows: int
    subgroups: int
    holds_weights: bool = False
    """True if weights are loaded once. NVIDIA's compiler has any later load wait for the next block's."""

    choices: ClassVar[Mapping[str, Sequence[int]]] = {
        "rows": (2, 4, 6, 8, 10, 12, 16),
        "subgroups": (2, 3, 4, 6, 8),
        "holds_weights": (False, True),
    }

    @property
    def threads(self) -> int:
        return self.subgroups * self.units.subgroup_size

    @property
    def layout(self) -> Layout:
        return Layout(self.chain, self.units, self.rows)

    @property
    def weight_registers(self) -> int:
        """A lane needs so many to hold its weights of all links."""
        tiles = sum(link.weight_tiles // self._across(link) for link in self.chain.links)
        return tiles * self.units.operand_registers

    @property
    def fits(self) -> bool:
        target = self.target
        return self.threads <= target.workgroup_size and self.layout.bytes <= target.workgroup_memory

    @property
    def weights(self) -> WeightTiles:
        """They lie as [link][output tile][y][x][input tile]."""
        return WeightTiles(self.target, self.units, sum(link.weight_tiles for link in self.chain.links))

    @property
    def preparations(self) -> list[Preparation]:
        return self.weights.preparations

    def pack(self, weights: Sequence[NDArray[np.float32]]) -> NDArray[Any]:
        """Each link's weights are [output][input][y][x]. A filter has one input, and others whole tiles."""
        n, packed = self.units.n, []
        for link, weight in zip(self.chain.links, weights, strict=True):
            whole = np.pad(weight, ((0, -len(weight) % n), (0, 0), (0, 0), (0, 0)))
            if link.reach:
                whole = whole * np.tile(np.eye(n, dtype=np.float32), (link.result.tiles, 1))[..., None, None]
            tiles = whole.reshape(-1, n, link.depth, n, link.taps, link.taps)
            packed.append(tiles.transpose(0, 4, 5, 2, 1, 3).ravel())
        return np.concatenate(packed).astype(np.float16)

    def grid(self, width: int, height: int) -> Grid:
        target, blocks = self.target, ceil_div(width, self.layout.columns) * ceil_div(height, self.rows)
        workgroups = ceil_div(blocks, _SHARE_WHEN_UNKNOWN)
        if target.compute_units:
            # A multiprocessor has twice the memory that one workgroup may use.
            each = min(2 * target.workgroup_memory // self.layout.bytes, _SUBGROUPS_AT_ONCE // self.subgroups)
            workgroups = min(blocks, target.compute_units * each)
        return min(workgroups, target.grid_size), 1, 1

    def trace(self) -> Kernel:
        chain, layout = self.chain, self.layout
        inputs = dict(zip(chain.inputs, self.inputs, strict=True))
        stored = {slab: each for slab, each in inputs.items() if isinstance(each.value, Features)}
        computed = {slab: each for slab, each in inputs.items() if slab not in stored}

        @kernel(self.target, workgroup_size=self.threads)
        def convolve_chained() -> None:
            width, height = size = self.results[0].size()
            across = (width + (layout.columns - 1)) // layout.columns
            blocks, workgroups = (height + (self.rows - 1)) // self.rows * across, SIZES[0][0]

            def block(number: Value) -> Slabs:
                return Slabs(layout, self.threads, size, number % across, number // across)

            held = {at: self._turns(at, Index()) for at in range(len(chain.links)) if self.holds_weights}
            ahead = [Variable(each) for each in block(workgroup_id()[0]).fetch(stored)]
            for number in loop(blocks, start=workgroup_id()[0], step=workgroups):
                slabs = block(number)
                late = slabs.fetch(computed)
                barrier()
                slabs.stage([*stored, *computed], [*(each.value for each in ahead), *late])
                fresh = chain.inputs
                for at, (link, epilogue) in enumerate(zip(chain.links, self.epilogues, strict=True)):
                    # This 0 is unknown to compilers, which would else hold the weights all the same.
                    turns = held.get(at) or self._turns(at, Index(number >> 31))
                    self._settle(slabs, fresh, link.result)
                    if at == 0:
                        with when(number + workgroups < blocks):
                            following = block(number + workgroups).fetch(stored)
                            for each, words in zip(ahead, following, strict=True):
                                each.value = words
                    for turn in turns:
                        self._run(slabs, link, epilogue.value, turn)
                    fresh = [link.result]
                self._settle(slabs, fresh)

        return convolve_chained

    def _settle(self, slabs: Slabs, fresh: Sequence[Slab], following: Slab | None = None) -> None:
        """Wait for the slabs that were just written, and make them ready for what follows."""
        barrier()
        for slab, tensor in zip(self.chain.kept, self.results, strict=True):
            if slab in fresh:
                slabs.store(slab, tensor)
                if following and self.chain.overlap(slab, following):
                    barrier()
        if filtered := [each for each in fresh if each in self.chain.filtered]:
            slabs.clear_outside(filtered)

    def _across(self, link: Link) -> int:
        """So many subgroups take the same rows."""
        return gcd(link.result.tiles, self.subgroups)

    def _turns(self, at: int, zero: Index) -> list[_Turn]:
        link, (bias, value) = self.chain.links[at], self.epilogues[at]
        first, across = zero + sum(each.weight_tiles for each in self.chain.links[:at]), self._across(link)
        own, fields = Index(subgroup_index()) % across if across > 1 else Index(), dict.fromkeys(value.walk())
        n = self.units.n
        return [
            _Turn(
                tile,
                [self.weights.load(tile * link.products + first + step) for step in range(link.products)],
                bias.tile((tile + zero) * n) if bias else zero_tile(),
                {each: each.tile((tile + zero) * n) for each in fields if isinstance(each, PerChannel)},
                {each: each.at(_ANYWHERE) for each in fields if isinstance(each, Uniform)},
            )
            for tile in (own + each for each in range(0, link.result.tiles, across))
        ]

    def _run(self, slabs: Slabs, link: Link, value: Field, turn: _Turn) -> None:
        rows, bands = self.layout.rows_of(link.result), self.subgroups // self._across(link)
        count = ceil_div(len(rows), bands)
        # Bands that would pass the end start earlier, and leave out the rows that are another's.
        own = Index(subgroup_index()) // self._across(link) * count if bands > 1 else Index()
        overlap = bands * count - len(rows)
        first = own.at_most(len(rows) - count) if overlap else own
        unrolled = 1 if self.target.software else count
        for done in map(Index, loop(count)) if unrolled < count else [Index()]:
            top = first + done + rows.start
            for row, sums in enumerate(_sums(slabs, link, turn, top, unrolled)):
                given: dict[Field, Tile] = {Sum(): sums}
                for each in link.operands:
                    given[each] = widen_tile(slabs.tile("narrow", each, turn.tile, top + row))
                result = turn.finished(value, given)
                with when((first + done + row).value >= own.value) if row < overlap else nullcontext():
                    slabs.put(result, link.result, turn.tile, top + row)


def _sums(slabs: Slabs, link: Link, turn: _Turn, top: Index, rows: int) -> Iterator[Tile]:
    """Yield the rows in turn. Each row of the source is loaded once, and adds to all that it lies under."""
    every_tile = [(each, Index.of(at)) for each in link.sources for at in range(each.tiles)]
    steps = list(product(range(link.taps), [(link.sources[0], turn.tile)] if link.reach else every_tile))
    # Each row gets a copy: where lavapipe splits a tile, it adds to the very one that it is given.
    sums = [Variable(turn.start).value for _ in range(rows)]
    for y in range(rows + 2 * link.reach):
        for step, (x, (slab, tile)) in enumerate(steps):
            pixels = slabs.tile("left", slab, tile, top + (y - link.reach), x - link.reach)
            for row in range(max(y - 2 * link.reach, 0), min(y + 1, rows)):
                sums[row] = multiply_add(pixels, turn.weights[(y - row) * len(steps) + step], sums[row])
        if y >= 2 * link.reach:
            yield sums[y - 2 * link.reach]
