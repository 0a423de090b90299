"""A layer in which each subgroup has windows of its own, and one product's sums are the next one's operand.

That needs no barrier and no memory if a lane holds the same values of a tile of sums as of an operand.
NVIDIA's do, but no specification says so. So the device is asked once, and the kernel has a second, slow
form that passes tiles through workgroup memory.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import or_
from typing import ClassVar

from d4r_kernels.index import Index
from d4r_kernels.schedule import Grid, Preparation, Schedule
from d4r_kernels.tensors import GROUP
from d4r_kernels.tokens.block import Block, rectified
from d4r_kernels.tokens.functions import attention_weight
from d4r_kernels.tokens.layer import FINDING_VECTORS, HEAD, WINDOW
from d4r_kernels.tokens.products import Operand, SharedSums, Staged, Sums
from d4r_kernels.tokens.row import RowSchedule
from d4r_kernels.tokens.tile_math import WEIGHTS, Parts, Side, TileMath
from d4r_shaders import (
    Buffer,
    Kernel,
    Shared,
    Tile,
    Value,
    barrier,
    kernel,
    lane_index,
    load_tile,
    select,
    subgroup_barrier,
    tile_from_words,
    tile_words,
    u32,
    u32x4,
    vector,
    when,
)

_SIDES: tuple[Side, Side] = "left", "right"


def _in_lanes(side: Side, narrow: Tile) -> Tile:
    """Take sums for an operand with the same lines. A left one has its words in another order."""
    a, b, c, d = tile_words(narrow)
    return tile_from_words(side, vector(a, c, b, d) if side == "left" else vector(a, b, c, d))


@dataclass(frozen=True)
class CompareLanes(Schedule):
    """Writes 1 if `_in_lanes` gives the same operands as a load does, for a tile whose values all differ."""

    def grid(self, width: int, height: int) -> Grid:
        return 1, 1, 1

    def trace(self) -> Kernel:
        units = self.target.matrix
        assert units
        lanes, stride = units.subgroup_size, units.k // GROUP

        @kernel(self.target, workgroup_size=lanes)
        def compare_lanes() -> None:
            values, faults = Shared("values", u32x4, lanes), Shared("faults", u32, lanes)
            first = (0x3C00 + GROUP * lane_index()) * 0x10001 + 0x10000
            values[lane_index()] = vector(*(first + 0x20002 * word for word in range(4)))
            barrier()
            narrow = load_tile("narrow", values, 0, stride)
            pairs = [(_in_lanes(side, narrow), load_tile(side, values, 0, stride)) for side in _SIDES]
            faults[lane_index()] = reduce(or_, (w for a, b in pairs for w in tile_words(a) ^ tile_words(b)))
            barrier()
            with when(lane_index().equals(0)):
                is_same = reduce(or_, (faults[lane] for lane in range(lanes))).equals(0)
                Buffer("tiles", u32x4, writable=True)[0] = select(is_same, 1, 0)

        return compare_lanes


@dataclass(frozen=True, kw_only=True)
class OwnWindows(RowSchedule):
    """It needs tiles that suit lane order, and a layer with heads."""

    in_place: ClassVar[bool] = True
    choices: ClassVar[Mapping[str, Sequence[int]]] = {
        "windows": (4, 8),
        "threads": (64, 128, 256),
        "hidden": (32, 64, 128),
    }

    @property
    def own_tokens(self) -> int:
        return self.tokens // self.teams.count

    @property
    def block_vectors(self) -> int:
        """The slow form takes a tile for each subgroup, which is a vector for each thread."""
        return self.threads

    @property
    def fits(self) -> bool:
        return super().fits and self.windows in (self.teams.count, 2 * self.teams.count)

    @property
    def preparations(self) -> list[Preparation]:
        return [
            *super().preparations,
            Preparation(CompareLanes(self.target), self.layer.finding, FINDING_VECTORS),
        ]

    def transform(self, lines: Staged, scratch: Shared) -> None:
        math, finding = self.math, WEIGHTS[self.layer.finding][0]
        barrier()
        own = lines.after(math.team() * self.own_tokens)
        passage = Staged(scratch, math.n, math.team() * math.team_size, is_tight=True)
        with when(finding.equals(1)):
            _OwnBlock(self, own, None).run()
        with when(finding.equals(0)):
            _OwnBlock(replace(self, hidden=HEAD), own, passage).run()


@dataclass(frozen=True)
class _Held(Operand):
    """Tiles of f16 sums, by their first row and column."""

    tiles: dict[tuple[int, int], Parts]
    passage: Staged | None
    """The slow form stores each tile here, and loads it again."""

    def tile(self, math: TileMath, side: Side, line: Index, depth: Index) -> Parts:
        narrow = self.tiles[line.offset, depth.offset]
        if not self.passage:
            return [_in_lanes(side, *narrow)]
        subgroup_barrier()
        self.passage.store(math, narrow, Index(), Index(), exact=True)
        subgroup_barrier()
        return self.passage.tile(math, side, Index(), Index())


class _OwnBlock(Block):
    def __init__(self, schedule: OwnWindows, lines: Staged, passage: Staged | None) -> None:
        super().__init__(schedule, lines, schedule.own_tokens)
        self.teams = replace(self.teams, count=1)
        self._hidden, self._passage = schedule.hidden, passage

    @property
    def member(self) -> Value:
        return lane_index()

    def wait(self) -> None:
        subgroup_barrier()

    def _held(self, sums: Sums, to_fp8: Callable[[Value], Value] | None = None) -> _Held:
        tiles = {}

        def hold(tile: Parts, row: Index, column: Index) -> None:
            narrow = self.math.narrow(tile)
            tiles[row.offset, column.offset] = self.math.map(to_fp8, narrow) if to_fp8 else narrow

        sums.for_each(hold)
        return _Held(tiles, self._passage)

    def run(self) -> None:
        if self.layer.embeds:
            between = self._held(self.dense(self.lines, self.tokens, "embed"), rectified)
            sums = self.dense(between, self.tokens, "embedded")
            self.wait()
            self.store(sums, self.lines)
            self.wait()
        super().run()

    def feed_forward(self, residual: Sums) -> None:
        width = self._hidden
        for step in self.steps(4 * self.layer.width // width):
            hidden = self._held(
                self.dense(self.lines, self.tokens, "hidden", step * width, width), self.activated
            )
            residual.add(hidden, self.weights["output"].offset(depth=step * width), width)
        self.wait()

    def attend(self, residual: Sums) -> None:
        for head in self.steps(self.layer.heads):
            # Transposed, for they are a right operand whose k runs over tokens.
            transposed = SharedSums(self.teams, HEAD, self.tokens)
            transposed.add(self.weights["value"].offset(head * HEAD), self.lines, self.layer.width)
            values = self._held(transposed)
            queries = self._held(
                self.dense(self.lines, self.tokens, "query", head * HEAD, HEAD), self.inner_fp8
            )
            attended: dict[tuple[int, int], Parts] = {}
            for first in range(0, self.tokens, WINDOW):
                means = self._means(head, queries.offset(first), values.offset(depth=first))
                attended |= {(first + row, column): tile for (row, column), tile in means.tiles.items()}
            projection = self.weights["projection"].offset(depth=head * HEAD)
            residual.add(_Held(attended, self._passage), projection, HEAD)
        self.wait()

    def _means(self, head: Index, queries: Operand, values: Operand) -> _Held:
        """Attend within one window."""
        scores, means = SharedSums(self.teams, WINDOW, WINDOW), SharedSums(self.teams, WINDOW, HEAD)
        scores.add(self.weights["score_bias"].offset(head * WINDOW), self.weights["identity"], WINDOW)
        scores.add(queries, queries, HEAD)
        weights = self._held(scores, attention_weight)
        means.add(weights, values, WINDOW)
        means.divide_by_rows(weights, self.weights["ones"], WINDOW)
        return self._held(means, self.inner_fp8)
