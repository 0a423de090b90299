"""Matrix products that a workgroup's teams share, between workgroup memory and the weights."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from d4r_kernels.fields import CONSTANTS
from d4r_kernels.index import Index
from d4r_kernels.tensors import GROUP
from d4r_kernels.tokens.tile_math import Parts, Side, TileMath
from d4r_shaders import Array, Value, Variable, loop, when


class Operand(ABC):
    """Lines of f16 values: a left operand's rows, or a right one's columns."""

    @abstractmethod
    def tile(self, math: TileMath, side: Side, line: Index, depth: Index) -> Parts:
        """The tile that starts at a line, and at a value within it."""

    def offset(self, lines: Index | int = 0, depth: Index | int = 0) -> "Operand":
        return _Offset(self, Index.of(lines), Index.of(depth))


@dataclass(frozen=True)
class _Offset(Operand):
    whole: Operand
    lines: Index
    depth: Index

    def tile(self, math: TileMath, side: Side, line: Index, depth: Index) -> Parts:
        return self.whole.tile(math, side, line + self.lines, depth + self.depth)


@dataclass(frozen=True)
class Weights(Operand):
    start: int
    """The start counts vectors."""
    lines: int
    depth: int

    def tile(self, math: TileMath, side: Side, line: Index, depth: Index) -> Parts:
        span = math.span(side)
        return math.load_weights(
            side, self.start, line // span, depth // math.k, self.lines // span, self.depth // math.k
        )


def pitch_for(width: int) -> int:
    """The pitch counts vectors. It is odd, so that the lines of a tile fall into different banks."""
    return width // GROUP | 1


@dataclass(frozen=True)
class Staged(Operand):
    """Lines that a workgroup shares. With `joined`, so many of them are seen side by side, as one."""

    array: Array
    width: int
    start: Index | int = 0
    joined: int = 1
    is_tight: bool = False

    def after(self, lines: Index | int) -> "Staged":
        return replace(self, start=Index.of(lines) * self.stride + self.start)

    def in_fours(self) -> "Staged":
        return replace(self, joined=4)

    @property
    def _pitch(self) -> int:
        return self.width // GROUP if self.is_tight else pitch_for(self.width)

    @property
    def stride(self) -> int:
        return self.joined * self._pitch

    def at(self, line: Index, value: Index) -> Index:
        within = value // GROUP
        if self.joined > 1:
            within = value // self.width * self._pitch + value % self.width // GROUP
        return line * self.stride + within + self.start

    def tile(self, math: TileMath, side: Side, line: Index, depth: Index) -> Parts:
        return math.load_operand(side, self.array, self.at(line, depth), self.stride)

    def sums(self, math: TileMath, row: Index, column: Index) -> Parts:
        return math.load_sums(self.array, self.at(row, column), self.stride, half=True)

    def narrow(self, math: TileMath, row: Index, column: Index) -> Parts:
        return math.load_narrow(self.array, self.at(row, column), self.stride)

    def store(self, math: TileMath, sums: Parts, row: Index, column: Index, *, exact: bool) -> None:
        math.store(sums, self.array, self.at(row, column), self.stride, exact=exact)


@dataclass(frozen=True)
class Quarters:
    """Tokens of which four make a line of `cells`. Unlike `in_fours`, its tiles meet no bank twice."""

    cells: Staged

    @property
    def array(self) -> Array:
        return self.cells.array

    def at(self, line: Index, value: Index) -> Index:
        return self.cells.at(line // 4, line % 4 * (self.cells.width // 4) + value)


@dataclass(frozen=True)
class Teams:
    math: TileMath
    count: int
    unroll: bool

    def bias(self, start: int, column: Index) -> Parts:
        """The same constants in every row. `start` counts vectors."""
        return self.math.load_sums(CONSTANTS, column // 4 + start, 0, half=False)

    def share(self, items: int) -> Iterator[Index]:
        """This team's part of so many items."""
        if self.unroll and items % self.count == 0:
            return (self.math.team() + first for first in range(0, items, self.count))
        return map(Index, loop(items, start=self.math.team().value, step=self.count))

    def split(self, rows: int, columns: int) -> tuple[int, int]:
        """Teams down and across a result: as many as divide it evenly, with the fewest tiles to read."""
        row_tiles, column_tiles = rows // self.math.m, columns // self.math.n
        splits = [
            (down, across)
            for down, across in product(range(1, row_tiles + 1), range(1, column_tiles + 1))
            if down * across <= self.count and row_tiles % down == column_tiles % across == 0
        ]
        return min(
            splits,
            key=lambda each: (-each[0] * each[1], row_tiles // each[0] + column_tiles // each[1]),
        )


class Sums:
    """Tiles that one team adds products to. They start as zeros."""

    def __init__(self, teams: Teams, rows: list[Index], columns: list[Index]) -> None:
        self._teams, self._rows, self._columns = teams, rows, columns
        self._held: dict[tuple[Index, Index], list[Variable[Any]]] = {
            place: [Variable(part) for part in teams.math.zero()] for place in product(rows, columns)
        }

    def _mine(self) -> AbstractContextManager[None]:
        return nullcontext()

    def __getitem__(self, place: tuple[Index, Index]) -> Parts:
        return [held.value for held in self._held[place]]

    def _set(self, row: Index, column: Index, parts: Parts) -> None:
        for held, part in zip(self._held[row, column], parts, strict=True):
            held.value = part

    def update(self, function: Callable[[Parts, Index, Index], Parts]) -> None:
        """Replace each tile, given it with its first row and column."""
        with self._mine():
            for place in self._held:
                self._set(*place, function(self[place], *place))

    def for_each(self, function: Callable[[Parts, Index, Index], None]) -> None:
        with self._mine():
            for place in self._held:
                function(self[place], *place)

    def request(self, weights: Operand, depth: int) -> None:
        """Start to read a right operand, so that `add` need not wait for it."""
        math = self._teams.math
        for at, column in product(range(0, depth, math.k), self._columns):
            weights.tile(math, "right", column, Index.of(at))

    def add(self, left: Operand, right: Operand, depth: int) -> None:
        math = self._teams.math
        with self._mine():
            for step in range(depth // math.k) if self._teams.unroll else loop(depth // math.k):
                at = Index.of(step) * math.k
                rights = [right.tile(math, "right", column, at) for column in self._columns]
                for row in self._rows:
                    tile = left.tile(math, "left", row, at)
                    for column, other in zip(self._columns, rights, strict=True):
                        self._set(row, column, math.multiply_add(tile, other, self[row, column]))

    def divide_by_rows(self, left: Operand, ones: Operand, depth: int) -> None:
        """Divide each row by the sum of that row of `left`."""
        math, anywhere = self._teams.math, Index()
        with self._mine():
            totals = Sums(self._teams, self._rows, [anywhere])
            totals.add(left, ones, depth)
            for row in self._rows:
                factors = math.map(lambda total: 1.0 / total, totals[row, anywhere])
                for column in self._columns:
                    self._set(row, column, math.map(Value.__mul__, self[row, column], factors))


class SharedSums(Sums):
    """A whole result, of which each team holds a block. Teams that are left over wait."""

    def __init__(self, teams: Teams, rows: int, columns: int) -> None:
        math = teams.math
        down, across = teams.split(rows, columns)
        self._busy = down * across
        top = math.team() // across * (rows // down) if down > 1 else Index()
        left = math.team() % across * (columns // across) if across > 1 else Index()
        super().__init__(
            teams,
            [top + step for step in range(0, rows // down, math.m)],
            [left + step for step in range(0, columns // across, math.n)],
        )

    def _mine(self) -> AbstractContextManager[None]:
        return (
            nullcontext()
            if self._busy == self._teams.count
            else when(self._teams.math.team().value < self._busy)
        )
