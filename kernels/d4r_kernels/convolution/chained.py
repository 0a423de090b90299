"""The schedule for a chain of light layers, whose results pass through workgroup memory."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import reduce
from itertools import product
from math import gcd
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from d4r_kernels.borders import moved
from d4r_kernels.convolution.chain import Chain, Link, Plane
from d4r_kernels.convolution.computed import Computed
from d4r_kernels.fields import CONSTANTS, Field, PerChannel, Site, Sum, Uniform
from d4r_kernels.index import Index, ceil_div
from d4r_kernels.lane_order import IntoLaneOrder, suits_lane_order
from d4r_kernels.schedule import Grid, Preparation, Schedule
from d4r_kernels.tensors import GROUP, SIZES, Features
from d4r_shaders import (
    Buffer,
    Kernel,
    MatrixUnits,
    Shared,
    Target,
    Tile,
    Value,
    Variable,
    barrier,
    kernel,
    lane_index,
    load_tile,
    local_index,
    loop,
    map_tiles,
    minimum,
    multiply_add,
    narrow_tile,
    select,
    store_tile,
    subgroup_index,
    tile_from_words,
    tile_words,
    typed,
    u32x4,
    when,
    widen_tile,
    workgroup_id,
    zero_tile,
)

_WEIGHTS = Buffer("weights", u32x4)
"""The weights are f16, as [link][output tile][y][x][input tile][output channel][input channel]."""


class Epilogue(NamedTuple):
    bias: PerChannel | None
    """The sums start from this."""
    value: Field
    """It is an element-wise function of the sums, constants and the link's operands."""


class _Turn(NamedTuple):
    """A subgroup's work on one tile of a link's channels."""

    tile: Index
    weights: list[Tile]
    start: Tile
    finish: Callable[[dict[Field, Tile]], Tile]


@dataclass(frozen=True, kw_only=True)
class Chained(Schedule):
    """A workgroup takes a block that is one tile wide, halo included, through all the links.

    A depthwise filter runs on the matrix units too, with a diagonal tile for each tap.
    """

    chain: Chain
    inputs: tuple[Computed, ...]
    epilogues: tuple[Epilogue, ...]
    results: tuple[Features, ...]
    """These three follow the chain's inputs, links and kept planes."""
    rows: int
    """A block stores so many."""
    subgroups: int
    deferred: int = 1
    mode: int = 0
    fence: int = 2
    waves: int = 0

    choices: ClassVar[Mapping[str, Sequence[int]]] = {
        "rows": (2, 4, 6, 8, 10, 12, 16),
        "subgroups": (2, 3, 4, 6, 8),
    }

    @property
    def units(self) -> MatrixUnits:
        assert self.target.matrix
        return self.target.matrix

    @property
    def threads(self) -> int:
        return self.subgroups * self.units.subgroup_size

    @property
    def columns(self) -> int:
        """A block stores so many."""
        return self.units.m - 2 * self.chain.halo

    @property
    def fits(self) -> bool:
        return (
            self.threads <= self.target.workgroup_size
            and 16 * _block_vectors(self.chain, self.units, self.rows) <= self.target.workgroup_memory
        )

    @property
    def preparations(self) -> list[Preparation]:
        vectors = (
            sum(link.result.tiles * link.products for link in self.chain.links) * self.units.subgroup_size
        )
        return [Preparation(IntoLaneOrder(self.target, "right"), 0, vectors)] * suits_lane_order(self.units)

    def pack(self, weights: Sequence[NDArray[np.float32]]) -> NDArray[Any]:
        """Each link's weights are [output][input][y][x]. A filter has one input, and a 1×1 layer whole tiles."""
        n, packed = self.units.n, []
        for link, weight in zip(self.chain.links, weights, strict=True):
            whole = np.zeros((link.result.tiles * n, *weight.shape[1:]), np.float32)
            whole[: len(weight)] = weight
            if link.reach:
                whole = whole * np.tile(np.eye(n), (link.result.tiles, 1))[..., None, None]
            tiles = whole.reshape(-1, n, link.depth, n, link.taps, link.taps)
            packed.append(tiles.transpose(0, 4, 5, 2, 1, 3).ravel())
        return np.concatenate(packed).astype(np.float16)

    def grid(self, width: int, height: int) -> Grid:
        blocks = ceil_div(width, self.columns) * ceil_div(height, self.rows)
        workgroups = ceil_div(blocks, 4)
        if self.target.compute_units:
            room = (
                2 * self.target.workgroup_memory // (16 * _block_vectors(self.chain, self.units, self.rows))
            )
            workgroups = min(
                blocks, self.target.compute_units * (self.waves or min(room, max(1, 12 // self.subgroups)))
            )
        return min(workgroups, self.target.grid_size), 1, 1

    def trace(self) -> Kernel:
        @kernel(self.target, workgroup_size=self.threads)
        def convolve_chained() -> None:
            width, height, _ = self.results[0].extent()
            across = (width + (self.columns - 1)) // self.columns
            blocks, workgroups = (height + (self.rows - 1)) // self.rows * across, SIZES[0][0]
            inputs = dict(zip(self.chain.inputs, self.inputs, strict=True))
            stored = {plane: each for plane, each in inputs.items() if isinstance(each.value, Features)}
            computed = {plane: each for plane, each in inputs.items() if plane not in stored}
            links = self.chain.links
            filters = [at for at, link in enumerate(links) if link.reach]
            heavy = filters[-1] if filters else len(links) - 1
            last = len(links) - 1
            when_to, held_from = [(0, 0), (last, last + 1), (heavy, heavy + 1), (0, 1), (heavy, heavy)][
                self.mode
            ]
            held = {at: self._turns(at, Index()) for at in range(held_from, len(links))}

            def block_at(number: Value) -> _Block:
                number = minimum(number, blocks - 1)
                return _Block(self, number % across, number // across)

            ahead = [Variable(each) for each in block_at(workgroup_id()[0]).fetch(stored)]
            for number in loop(blocks, start=workgroup_id()[0], step=workgroups):
                block = block_at(number)
                others = block.fetch(computed)
                barrier()
                block.stage(stored | computed, [*(each.value for each in ahead), *others])
                fresh = self.chain.inputs
                for at, link in enumerate(links):
                    turns = held.get(at) or self._turns(at, Index(number >> 31))
                    block.settle(fresh, link.result)
                    if at == when_to:
                        following = number + workgroups
                        if at not in held and suits_lane_order(self.units):
                            words = [tile_words(each)[0] for turn in turns for each in turn.weights]
                            following += reduce(Value.__or__, words) & SIZES[0][3]
                        with _when_if(self.fence == 1, following < blocks):
                            for each, vector in zip(ahead, block_at(following).fetch(stored), strict=True):
                                each.value = vector
                        if self.fence == 2:
                            for _ in loop(SIZES[0][3]):
                                barrier()
                    for turn in turns:
                        self._run(block, link, turn)
                    fresh = [link.result]
                barrier()
                block.store(fresh[0])

        return convolve_chained

    def _turns(self, at: int, zero: Index) -> list[_Turn]:
        """Load what this subgroup needs for each of its tiles of a link."""
        link, (bias, value) = self.chain.links[at], self.epilogues[at]
        first = zero + sum(each.result.tiles * each.products for each in self.chain.links[:at])
        across = gcd(link.result.tiles, self.subgroups)
        own = Index(subgroup_index()) % across if across > 1 else Index()
        return [
            _Turn(
                tile,
                [self._weight(tile * link.products + first + step) for step in range(link.products)],
                self._constant(bias, tile + zero) if bias else zero_tile(),
                self._finisher(value, tile + zero),
            )
            for tile in (own + each for each in range(0, link.result.tiles, across))
        ]

    def _run(self, block: "_Block", link: Link, turn: _Turn) -> None:
        """Subgroups share out the tiles of channels, as far as those divide evenly, and then the rows."""
        across = gcd(link.result.tiles, self.subgroups)
        rows, bands = block.rows_of(link.result), self.subgroups // across
        count = ceil_div(len(rows), bands)
        # Bands that would pass the end start earlier, and leave out the rows that are another's.
        own = Index(subgroup_index()) // across * count if bands > 1 else Index()
        overlap = bands * count - len(rows)
        first = own.at_most(len(rows) - count) if overlap else own
        top, tile, waiting = first + rows.start, turn.tile, []
        for row, sums in enumerate(self._sums(block, link, tile, top, count, turn.weights, turn.start)):
            operands = {
                each: widen_tile(block.tile("narrow", each, tile, top + row)) for each in link.operands
            }
            waiting.append((row, narrow_tile(turn.finish({Sum(): sums, **operands}))))
            if len(waiting) == self.deferred or row == count - 1:
                for at, result in waiting:
                    with _when_if(at < overlap, (first + at).value >= own.value):
                        block.put(result, link.result, tile, top + at)
                waiting = []

    def _sums(
        self,
        block: "_Block",
        link: Link,
        tile: Index,
        top: Index,
        rows: int,
        weights: list[Tile],
        start: Tile,
    ) -> Iterator[Tile]:
        """Yield the rows in turn. Each row of the source is loaded once, and adds to all that it lies under."""
        taken = [(each, Index.of(at)) for each in link.sources for at in range(each.tiles)]
        steps = list(product(range(link.taps), [(link.sources[0], tile)] if link.reach else taken))
        sums = [Variable(start).value for _ in range(rows)]
        for y in range(rows + 2 * link.reach):
            for step, (x, (plane, its_tile)) in enumerate(steps):
                pixels = block.tile("left", plane, its_tile, top + (y - link.reach), x - link.reach)
                for row in range(max(y - 2 * link.reach, 0), min(y + 1, rows)):
                    sums[row] = multiply_add(pixels, weights[(y - row) * len(steps) + step], sums[row])
            if y >= 2 * link.reach:
                yield sums[y - 2 * link.reach]

    def _weight(self, number: Index) -> Tile:
        at = number * (self.units.n * self.units.k // GROUP)
        if suits_lane_order(self.units):
            return tile_from_words("right", _WEIGHTS[(at + lane_index()).value])
        return load_tile("right", _WEIGHTS, at.value, self.units.k // GROUP)

    def _constant(self, field: PerChannel, tile: Index) -> Tile:
        return load_tile("sum", CONSTANTS, (tile * (self.units.n // 4) + field.start).value, 0, half=False)

    def _finisher(self, value: Field, tile: Index) -> Callable[[dict[Field, Tile]], Tile]:
        """Load an epilogue's constants, and return what applies it to the tiles of its sums and operands."""
        nowhere, fields = Site(Index(), Index(), Index()), dict.fromkeys(value.walk())
        constants = {each: self._constant(each, tile) for each in fields if isinstance(each, PerChannel)}
        uniforms: dict[Field, Value] = {
            each: each.at(nowhere) for each in fields if isinstance(each, Uniform)
        }

        def finish(given: dict[Field, Tile]) -> Tile:
            tiles = given | constants

            def evaluate(*values: Value) -> Value:
                return value.at(nowhere._replace(known=uniforms | dict(zip(tiles, values, strict=True))))

            return given[value] if value in given else map_tiles(evaluate, *tiles.values())

        return finish


class _Block:
    """A workgroup's pixels. Rows and columns count from the corner of its halo, which may wrap below 0."""

    def __init__(self, schedule: Chained, x: Value, y: Value) -> None:
        chain, units = self._chain, self._units = schedule.chain, schedule.units
        self._schedule, self._stride = schedule, _pixel_stride(chain, units)
        self._planes = Shared("planes", u32x4, _block_vectors(chain, units, schedule.rows))
        self._results = dict(zip(chain.kept, schedule.results, strict=True))
        self._width, self._height, _ = schedule.results[0].extent()
        self._left = Index(moved(x * schedule.columns, -chain.halo))
        self._top = Index(moved(y * schedule.rows, -chain.halo))

    def rows_of(self, plane: Plane) -> range:
        margin, halo = self._chain.margins[plane], self._chain.halo
        return range(halo - margin, halo + self._schedule.rows + margin)

    def tile(self, role: Any, plane: Plane, tile: Index, row: Index, x: int = 0) -> Tile:
        at = self._at(plane, row, Index.of(x), tile * (self._units.n // GROUP))
        return load_tile(role, self._planes, at, self._stride)

    def put(self, values: Tile, plane: Plane, tile: Index, row: Index) -> None:
        at = self._at(plane, row, Index(), tile * (self._units.n // GROUP))
        store_tile(values, self._planes, at, self._stride)

    def fetch(self, inputs: Mapping[Plane, Computed]) -> list[Value]:
        """Load this thread's vectors. What lies outside the picture is read from an edge."""
        fetched = []
        for plane, source in inputs.items():
            groups = plane.tiles * self._units.n // GROUP
            for row, column, group, _ in self._share(self.rows_of(plane), groups):
                x, y = (
                    (self._left + column).at_most(self._width - 1),
                    (self._top + row).at_most(self._height - 1),
                )
                real = group.at_most(source.groups - 1) if source.groups < groups else group
                if isinstance(source.value, Features):
                    fetched.append(source.value.packed_group(x, y, real))
                else:
                    fetched += source.column(x, y, 1, real, self._height)
        return fetched

    def stage(self, inputs: Mapping[Plane, Computed], fetched: Sequence[Value]) -> None:
        """Groups that are all padding get a copy of the last real one, which is finite."""
        places = [
            (self._at(plane, row, x, group), is_mine)
            for plane in inputs
            for row, x, group, is_mine in self._share(
                self.rows_of(plane), plane.tiles * self._units.n // GROUP
            )
        ]
        for (at, is_mine), words in zip(places, fetched, strict=True):
            with _when_if(is_mine is not None, is_mine):
                self._planes[at] = words

    def settle(self, fresh: Sequence[Plane], following: Plane) -> None:
        """Wait for planes that were just written, store any that is kept, and give filters their border."""
        barrier()
        for plane in filter(self._results.__contains__, fresh):
            self.store(plane)
            if -following.tiles < self._chain.places[following] - self._chain.places[plane] < plane.tiles:
                barrier()
        if filtered := [
            each for each in fresh if any(link.reach and each in link.sources for link in self._chain.links)
        ]:
            last_x, last_y = self._units.m - 1, self._schedule.rows + 2 * self._chain.halo - 1
            corners = self._exists(Index(), Index()) & self._exists(Index.of(last_x), Index.of(last_y))
            with when(select(corners, 0, 1).equals(1)):
                for plane in filtered:
                    self._clear_outside(plane)
                barrier()

    def store(self, plane: Plane) -> None:
        """Padding is written too: a memory sector that is written in part must first be read."""
        tensor, halo = self._results[plane], self._chain.halo
        share = list(self._share(range(halo, halo + self._schedule.rows), tensor.pixel_vectors))
        vectors = [self._planes[self._at(plane, row, x, group)] for row, x, group, _ in share]
        for (row, x, group, is_mine), words in zip(share, vectors, strict=True):
            is_wanted = self._exists(x, row) & (x.value - halo < self._schedule.columns)
            at = tensor.address(tensor.pixel(self._left + x, self._top + row), group * GROUP)
            with when(is_wanted if is_mine is None else is_wanted & is_mine):
                tensor.buffer(writable=True)[at.value] = words

    def _clear_outside(self, plane: Plane) -> None:
        rows, width = self.rows_of(plane), self._units.m
        for pixel in map(Index, loop(len(rows) * width, start=local_index(), step=self._schedule.threads)):
            row, x = pixel // width + rows.start, pixel % width
            with when(select(self._exists(x, row), 0, 1).equals(1)):
                for group in range(plane.tiles * self._units.n // GROUP):
                    self._planes[self._at(plane, row, x, Index.of(group))] = typed(0, u32x4)

    def _exists(self, x: Index, row: Index) -> Value:
        return ((self._left + x).value < self._width) & ((self._top + row).value < self._height)

    def _at(self, plane: Plane, row: Index, x: Index, group: Index) -> Value:
        pixel = row * self._units.m + x + self._chain.halo
        return (pixel * self._stride + group + self._chain.places[plane] * (self._units.n // GROUP)).value

    def _share(self, rows: range, groups: int) -> Iterator[tuple[Index, Index, Index, Value | None]]:
        """Yield the row, column and group of this thread's vectors, and a test for one that may be past the end."""
        line, threads = self._units.m * groups, self._schedule.threads
        for first in range(0, len(rows) * line, threads):
            # Whole rows are counted apart, so that vectors above one another share most of their address.
            item = Index(local_index()) + first % line
            row, is_mine = item // line + (rows.start + first // line), None
            if first + threads > len(rows) * line:
                row, is_mine = row.at_most(rows.stop - 1), row.value < rows.stop
            yield row, item % line // groups, item % groups, is_mine


def _when_if(is_needed: bool, condition: Value | None) -> AbstractContextManager[None]:
    return when(condition) if is_needed and condition is not None else nullcontext()


def _pixel_stride(chain: Chain, units: MatrixUnits) -> int:
    """The stride counts vectors. It is odd, so that the rows of a tile fall into different banks."""
    return chain.tiles * units.n // GROUP | 1


def _block_vectors(chain: Chain, units: MatrixUnits, rows: int) -> int:
    """A filter's tiles pass the ends of a row, which spoils only the halo. So a few pixels lie at both ends."""
    return ((rows + 2 * chain.halo) * units.m + 2 * chain.halo) * _pixel_stride(chain, units)


KNOBS = dict(
    memory=48 << 10,
    rows=12,
    flat_rows=6,
    subgroups=6,
    deferred=1,
    early=True,
    work=0.06,
    halo=2,
    links=8,
    lone=True,
    scaled=True,
)


def suits_chains(units: MatrixUnits) -> bool:
    return units.n == units.k and units.has_narrow_sums


def block_rows(chain: Chain, target: Target) -> int:
    """Return how many rows a block should store, or 0 if the chain does not suit the target."""
    units = target.matrix
    if (
        not units
        or units.n != units.k
        or not units.has_narrow_sums
        or 4 * chain.halo > units.m
        or chain.halo > KNOBS["halo"]
    ):
        return 0
    if max(link.products for link in chain.links) * units.operand_registers > units.registers // 2:
        return 0
    most = 4 if target.software else KNOBS["rows"] if chain.halo else KNOBS["flat_rows"]
    memory = min(target.workgroup_memory, KNOBS["memory"])
    return next((rows for rows in range(most, 3, -2) if 16 * _block_vectors(chain, units, rows) <= memory), 0)


def chain_cost(chain: Chain, target: Target) -> float:
    """Estimate the time, as that of moving so many tiles of channels for each pixel."""
    if not (rows := block_rows(chain, target)):
        return np.inf
    assert target.matrix
    work = sum(
        link.result.tiles * (link.products + 4) * (rows + 2 * chain.margins[link.result] + 2) / rows
        for link in chain.links
    )
    moves = sum(each.tiles * (1 + chain.margins[each] / rows) for each in (*chain.inputs, *chain.kept))
    return moves + KNOBS["work"] * work * target.matrix.m / (target.matrix.m - 2 * chain.halo)


def chained_candidates(
    target: Target,
    chain: Chain,
    inputs: Sequence[Computed],
    epilogues: Sequence[Epilogue],
    results: Sequence[Features],
) -> Iterator[Chained]:
    subgroups = KNOBS["subgroups"]
    for rows in range(block_rows(chain, target), 0, -2):
        yield Chained(
            target,
            chain=chain,
            inputs=tuple(inputs),
            epilogues=tuple(epilogues),
            results=tuple(results),
            rows=rows,
            subgroups=subgroups,
            deferred=KNOBS["deferred"],
        )
        break
