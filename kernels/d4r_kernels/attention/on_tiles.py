"""Attention on matrix units. Each subgroup keeps a few strips of queries, and chunks of keys pass them.

Nothing here knows which lane holds which value of a tile. A row's largest score is found through workgroup
memory, its sum by a product with ones, and square tiles of biases by one with the identity.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial, reduce
from itertools import chain
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from d4r_kernels.attention.bias import distinct_tiles, is_added_by_product
from d4r_kernels.attention.problem import NO_KEY, AttentionSchedule, Heads, InWindows, Token
from d4r_kernels.elementwise import LOG2_E
from d4r_kernels.index import Index, ceil_div, round_up
from d4r_kernels.lane_order import IntoLaneOrder, suits_lane_order
from d4r_kernels.schedule import Grid, Preparation
from d4r_kernels.tensors import GROUP
from d4r_kernels.tokens.products import Staged, pitch_for
from d4r_kernels.tokens.tile_math import unpack_group
from d4r_shaders import (
    Buffer,
    Kernel,
    Shared,
    Tile,
    Value,
    Variable,
    barrier,
    exp2,
    f32,
    fma,
    kernel,
    lane_index,
    load_right_by_rows,
    load_tile,
    local_index,
    loop,
    map_tiles,
    maximum,
    multiply_add,
    narrow_pair,
    narrow_tile,
    opaque,
    pack_exact,
    select,
    store_tile,
    subgroup_barrier,
    subgroup_index,
    tile_from_words,
    typed,
    u32,
    u32x4,
    vector,
    when,
    zero_tile,
)
from d4r_shaders.types import TileRole

_BIASES = Buffer("weights", u32x4)
"""For each strip and chunk, a vector holds its tiles' numbers. The tiles follow those."""
_ONE, _NO_KEY_CODE = 0x3C00, int(np.float16(NO_KEY).view(np.uint16))
"""These are f16 codes."""
_MOST_LEAN_CHUNKS = 16


@dataclass(frozen=True, kw_only=True)
class OnTiles(AttentionSchedule):
    subgroups: int
    strips: int
    """A subgroup takes so many tiles of queries."""
    chunk: int
    """So many keys are staged at a time. They make up to four tiles."""
    bias_tiles: int
    """So many tiles of biases differ."""
    is_lean: bool = False
    """This saves registers on Intel: chunks are unrolled, and tiles and addresses are not kept for later."""

    choices: ClassVar[Mapping[str, Sequence[int]]] = {
        "subgroups": (1, 2, 3, 4, 8),
        "strips": (1, 2),
        "chunk": (16, 32, 48, 64),
    }

    @property
    def threads(self) -> int:
        return self.subgroups * self.units.subgroup_size

    @property
    def block(self) -> int:
        return self.subgroups * self.strips * self.units.m

    @property
    def arrays(self) -> dict[str, tuple[int, int]]:
        """The lines and the width of all that lies in workgroup memory. Results take the weights' place."""
        keys, values, units = self.attention.keys.width, self.attention.values.width, self.units
        return {
            "odds": (self.block, max(self.chunk, keys, values)),
            "largest": (self.block, units.n),
            "keys": (self.chunk, keys),
            "values": (self.chunk, values),
            "identity": (units.m, units.m),
            "ones": (1, units.k),
            "mask": (1, self.chunk),
        } | ({"queries": (self.block, keys)} if self.is_lean else {})

    @property
    def _has_few_chunks(self) -> bool:
        attention = self.attention
        return isinstance(attention, InWindows) and attention.key_count <= _MOST_LEAN_CHUNKS * self.chunk

    @property
    def fits(self) -> bool:
        units, attention = self.units, self.attention
        memory = 16 * sum(lines * pitch_for(width) for lines, width in self.arrays.values())
        sums = (attention.values.width + self.chunk) // units.n + 2
        registers = sums * units.m * units.n // units.subgroup_size
        registers += attention.keys.width // units.k * units.operand_registers
        return (
            self.chunk <= 4 * units.n
            and (not self.is_lean or (self.strips == 1 and self._has_few_chunks))
            and self.threads <= self.target.workgroup_size
            and memory <= self.target.workgroup_memory
            and self.strips * registers + 48 <= units.registers
        )

    @property
    def bias_rows(self) -> int:
        """A head has so many strips."""
        return round_up(self.attention.query_count, self.block) // self.units.m

    @property
    def first_bias(self) -> int:
        """The tiles start at this vector."""
        assert isinstance(self.attention, InWindows)
        return round_up(
            self.attention.heads * self.bias_rows * ceil_div(self.attention.key_count, self.chunk), 16
        )

    @property
    def in_lane_order(self) -> bool:
        return suits_lane_order(self.units) and 0 < self.bias_tiles <= self.target.grid_size

    @property
    def preparations(self) -> list[Preparation]:
        if not self.in_lane_order:
            return []
        vectors = self.bias_tiles * self.units.subgroup_size
        return [Preparation(IntoLaneOrder(self.target, "right"), self.first_bias, vectors)]

    def grid(self, width: int, height: int) -> Grid:
        return self.attention.grid(width, height, self.block)

    def pack(self, bias: NDArray[np.float32]) -> bytes:
        (tiles, numbers), each = distinct_tiles(bias, self.units), self.chunk // self.units.n
        padding = (0, 0), (0, self.bias_rows - numbers.shape[1]), (0, -numbers.shape[2] % each)
        vectors = np.pad(np.pad(numbers, padding).reshape(-1, each), ((0, 0), (0, 4 - each)))
        return vectors.astype("<u4").tobytes().ljust(16 * self.first_bias, b"\0") + b"".join(tiles)

    def trace(self) -> Kernel:
        @kernel(self.target, workgroup_size=self.threads)
        def attend_on_tiles() -> None:
            _Block(self).run()

        return attend_on_tiles


class _Strip:
    """A tile's worth of queries, and their sums so far, which are relative to their largest scores so far."""

    def __init__(self, row: Index, queries: list[Tile], value_tiles: int) -> None:
        self.row, self.queries = row, queries
        self.largest = Variable(map_tiles(lambda _: typed(NO_KEY, f32), zero_tile()))
        self.total, *self.sums = (Variable(zero_tile()) for _ in range(1 + value_tiles))
        self.scores: list[Variable[Tile]] = []


class _Block:
    def __init__(self, schedule: OnTiles) -> None:
        self.schedule, self.attention, self.units = schedule, schedule.attention, schedule.units
        self.at = {
            name: Staged(Shared(name, u32x4, lines * pitch_for(width)), width)
            for name, (lines, width) in schedule.arrays.items()
        }
        self.head, self.block = self.attention.head_and_block()
        self.chunks = (self.attention.key_count + (schedule.chunk - 1)) // schedule.chunk
        self.is_single = isinstance(self.chunks, int) and self.chunks == 1
        self.has_biases = isinstance(self.attention, InWindows)
        self.first_row = Index(subgroup_index()) * (schedule.strips * self.units.m)

    def _fresh(self, number: int) -> Value | int:
        return opaque(number) if self.schedule.is_lean else number

    def _load(self, role: TileRole, place: Staged, line: Index | int, value: Index | int = 0) -> Tile:
        return load_tile(
            role, place.array, place.at(Index.of(line), Index.of(value)).value, self._fresh(place.stride)
        )

    def _store(self, tile: Tile, place: Staged, line: Index | int, value: Index | int = 0) -> None:
        at = place.at(Index.of(line), Index.of(value)).value
        store_tile(narrow_tile(tile), place.array, at, self._fresh(place.stride))

    def _shares(self, count: int) -> list[Index]:
        """Share items among the threads. Those that are left over repeat the first."""
        items = [Index(local_index()) + first for first in range(0, count, self.schedule.threads)]
        return [*items[:-1], items[-1] % count if count % self.schedule.threads else items[-1]]

    def _fetch(self, heads: Heads, lines: int, token: Callable[[Index], Token]) -> list[Value]:
        items = self._shares(lines * heads.groups)
        return [heads.packed(token(each // heads.groups), self.head, each % heads.groups) for each in items]

    def _put(self, name: str, heads: Heads, lines: int, fetched: Iterable[Value]) -> None:
        place, count = self.at[name], lines * heads.groups
        for number, (item, words) in enumerate(zip(self._shares(count), fetched, strict=True)):
            with self._unless_repeated(count - number * self.schedule.threads):
                place.array[place.at(item // heads.groups, item % heads.groups * GROUP).value] = words

    def _unless_repeated(self, left: int) -> AbstractContextManager[None]:
        return when(local_index() < left) if left < self.schedule.threads else nullcontext()

    def _fill(self, name: str, lines: int, code: Callable[[Index, Index], Value]) -> None:
        """Set each value to the f16 code for its line and its place."""
        place = self.at[name]
        groups = place.width // GROUP
        for item in map(Index, loop(lines * groups, start=local_index(), step=self.schedule.threads)):
            codes = [code(item // groups, item % groups * GROUP + lane) for lane in range(GROUP)]
            words = vector(*(low | high << 16 for low, high in zip(codes[::2], codes[1::2], strict=True)))
            place.array[place.at(item // groups, item % groups * GROUP).value] = words

    def _query(self, line: Index) -> Token:
        return self.attention.query(self.block * self.schedule.block + line)

    def _key(self, chunk: Index, line: Index) -> Token:
        return self.attention.key(chunk * self.schedule.chunk + line + self._fresh(0))

    def _fetch_chunk(self, chunk: Index) -> list[list[Value]]:
        both = self.attention.keys, self.attention.values
        return [self._fetch(heads, self.schedule.chunk, partial(self._key, chunk)) for heads in both]

    def _put_chunk(self, chunk: Index, fetched: Sequence[Iterable[Value]]) -> None:
        self._put("keys", self.attention.keys, self.schedule.chunk, fetched[0])
        self._put("values", self.attention.values, self.schedule.chunk, fetched[1])
        for _ in self._if_masked(chunk):
            self._fill("mask", 1, lambda _, at: select(self._key(chunk, at).counts, 0, _NO_KEY_CODE))

    def _if_masked(self, chunk: Index) -> Iterator[None]:
        if (lacks := self.attention.may_lack_keys((chunk + 1) * self.schedule.chunk)) is not None:
            with nullcontext() if self.schedule.is_lean else when(lacks):  # A branch copies the scores.
                yield

    def run(self) -> None:
        schedule, attention, units = self.schedule, self.attention, self.units
        attention.output.read_extents()
        queries, first = (
            self._fetch(attention.queries, schedule.block, self._query),
            self._fetch_chunk(Index()),
        )
        if self.has_biases and is_added_by_product(units):
            self._fill("identity", units.m, lambda line, at: select(line.value.equals(at.value), _ONE, 0))
        self._fill("ones", 1, lambda line, at: typed(_ONE, u32))
        self._put("queries" if schedule.is_lean else "odds", attention.queries, schedule.block, queries)
        self._put_chunk(Index(), first)
        barrier()
        kept = () if schedule.is_lean else range(0, attention.keys.width, units.k)
        strips = [
            _Strip(
                row,
                [self._load("left", self.at["odds"], row, at) for at in kept],
                attention.values.width // units.n,
            )
            for row in (self.first_row + at * units.m for at in range(schedule.strips))
        ]
        if self.is_single:
            self._attend(strips, Index())
        elif schedule.is_lean:
            assert isinstance(self.chunks, int)
            self._attend(strips, Index())
            for chunk in map(Index.of, range(1, self.chunks)):
                barrier()
                self._put_chunk(chunk, self._fetch_chunk(chunk))
                barrier()
                self._attend(strips, chunk)
        else:
            for chunk in map(Index, loop(self.chunks)):
                # The next keys are on their way while these are weighed. After the last come none.
                ahead = self._fetch_chunk(chunk + 1)
                self._attend(strips, chunk)
                barrier()
                self._put_chunk(chunk + 1, ahead)
                barrier()
        self._write(strips)

    def _attend(self, strips: Sequence[_Strip], chunk: Index) -> None:
        self._score(strips, chunk)
        subgroup_barrier()
        self._spread_largest()
        subgroup_barrier()
        for strip in strips:
            self._weigh(strip)
        subgroup_barrier()
        self._add_values(strips)

    def _bias(self, strip: _Strip, chunk: Index, number: int) -> Tile:
        schedule, m, n = self.schedule, self.units.m, self.units.n
        row = self.head * schedule.bias_rows + (self.block * schedule.block + strip.row) // m
        at = _BIASES[row.value * self.chunks + chunk.value][number] * (m * n // GROUP) + schedule.first_bias
        if not is_added_by_product(self.units):
            return load_tile("sum", _BIASES, at, self._fresh(n // GROUP))
        if schedule.in_lane_order:
            return tile_from_words("right", _BIASES[at + lane_index()])
        return load_tile("right", _BIASES, at, m // GROUP)

    def _score(self, strips: Sequence[_Strip], chunk: Index) -> None:
        """Find the chunk's scores, and stage a tile whose rows hold each query's largest so far."""
        depth, columns = self.units.k, range(0, self.schedule.chunk, self.units.n)
        starts_from_bias = self.has_biases and not is_added_by_product(self.units)
        for strip in strips:
            strip.scores = []
        for at, key in enumerate(columns):
            for strip in strips:
                first = self._bias(strip, chunk, at) if starts_from_bias else zero_tile()
                strip.scores.append(Variable(first))
            for step in range(self.attention.keys.width // depth):
                keys = self._load("right", self.at["keys"], key, step * depth)
                for strip in strips:
                    queries = (
                        strip.queries[step]
                        if strip.queries
                        else self._load("left", self.at["queries"], strip.row, step * depth)
                    )
                    strip.scores[at].value = multiply_add(queries, keys, strip.scores[at].value)
        if self.has_biases and not starts_from_bias:
            identity = self._load("left", self.at["identity"], 0)
            for strip in strips:
                for at, held in enumerate(strip.scores):
                    held.value = multiply_add(identity, self._bias(strip, chunk, at), held.value)
        for _ in self._if_masked(chunk):
            for at, key in enumerate(columns):
                mask = load_tile("sum", self.at["mask"].array, key // GROUP, self._fresh(0))
                for held in (strip.scores[at] for strip in strips):
                    held.value = map_tiles(Value.__add__, held.value, mask)
        for strip in strips:
            tiles = [each.value for each in strip.scores] + [strip.largest.value] * (not self.is_single)
            self._store(map_tiles(lambda *each: reduce(maximum, each), *tiles), self.at["largest"], strip.row)

    def _spread_largest(self) -> None:
        """Put each row's largest value in all its places."""
        largest, rows = self.at["largest"], self.schedule.strips * self.units.m
        for first in range(0, rows, self.schedule.units.subgroup_size):
            with when(lane_index() < rows - first):
                line = self.first_row + lane_index() + first
                places = [largest.at(line, Index.of(at)).value for at in range(0, self.units.n, GROUP)]
                pairs = (narrow_pair(word) for at in places for word in largest.array[at])
                value = reduce(maximum, reduce(maximum, pairs))
                for at in places:
                    largest.array[at] = pack_exact(value, value)

    def _weigh(self, strip: _Strip) -> None:
        largest = self._load("sum", self.at["largest"], strip.row)
        if not self.is_single:
            kept = map_tiles(
                lambda before, after: exp2((before - after) * LOG2_E), strip.largest.value, largest
            )
            for held in (strip.total, *strip.sums):
                held.value = map_tiles(Value.__mul__, held.value, kept)
            strip.largest.value = largest
        offsets = map_tiles(lambda each: each * -LOG2_E, largest)
        for at, held in enumerate(strip.scores):
            odds = map_tiles(lambda score, offset: exp2(fma(score, LOG2_E, offset)), held.value, offsets)
            self._store(odds, self.at["odds"], strip.row, at * self.units.n)

    def _add_values(self, strips: Sequence[_Strip]) -> None:
        units, values = self.units, self.at["values"]
        ones = load_tile("right", self.at["ones"].array, 0, self._fresh(0))
        for key in range(0, self.schedule.chunk, units.k):
            places = (values.at(Index.of(key), Index.of(at)) for at in range(0, values.width, units.n))
            loads = (
                load_right_by_rows(values.array, each.value, self._fresh(values.stride)) for each in places
            )
            tiles = loads if self.schedule.is_lean else list(loads)
            for strip in strips:
                odds = self._load("left", self.at["odds"], strip.row, key)
                for held, tile in zip((strip.total, *strip.sums), chain([ones], tiles), strict=True):
                    held.value = multiply_add(odds, tile, held.value)

    def _write(self, strips: Sequence[_Strip]) -> None:
        odds, groups, lanes = self.at["odds"], self.attention.values.groups, self.schedule.units.subgroup_size
        subgroup_barrier()
        for strip in strips:
            factors = map_tiles(lambda total: 1.0 / total, strip.total.value)
            for at, held in enumerate(strip.sums):
                self._store(map_tiles(Value.__mul__, held.value, factors), odds, strip.row, at * self.units.n)
        subgroup_barrier()
        count = len(strips) * self.units.m * groups
        items = (lane_index() + first for first in range(0, count, lanes))
        is_even = count % lanes == 0 and not self.schedule.target.software
        for item in map(Index, items if is_even else loop(count, start=lane_index(), step=lanes)):
            line, group = self.first_row + item // groups, item % groups
            low, high = unpack_group(odds.array[odds.at(line, group * GROUP).value])
            with when((query := self._query(line)).exists):
                self.attention.output.write(query.x, query.y, self.head * groups + group, [[*low, *high]])
