"""The four kernels that stepped layers are made of.

A tensor is a grid of cells with no gaps. A cell holds a square of tokens in reading order, and a token is a
row of f16 codes, two to a word. Each launch writes `result`, whose grid is entry 1 of its sizes. Widths and
strides come from the `settings` buffer, so that all layers share the kernels, and so that any operand may be
a tensor or a weight.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from d4r_kernels.frame import FRAME
from d4r_kernels.index import ceil_div
from d4r_kernels.schedule import Grid, Schedule
from d4r_kernels.stepped.halves import ONE, ExactSum, add, code_at, multiply
from d4r_kernels.tensors import SIZES
from d4r_shaders import (
    Buffer,
    Kernel,
    Target,
    Value,
    Variable,
    i32,
    kernel,
    local_index,
    loop,
    maximum,
    minimum,
    select,
    typed,
    u32,
    when,
    workgroup_id,
)

_THREADS = 128
_PLAIN = Target()
"""Every device can run what is traced for this, and it has no f16."""
_SETTINGS, _LEFT, _RIGHT, _START, _TABLE, _FACTORS = (
    Buffer(name, u32) for name in ("settings", "left", "right", "start", "finish", "factors")
)
_RESULT = Buffer("result", u32, writable=True)

NEVER = 1 << 31
"""As a period, this is that of an operand that does not repeat."""


@dataclass(frozen=True, kw_only=True)
class SteppedKernel(Schedule):
    threads: int
    """So many serve each cell."""

    @property
    @abstractmethod
    def numbers(self) -> Sequence[int]:
        """The `settings` buffer holds these, after the number of threads."""

    @property
    def setting_bytes(self) -> bytes:
        return np.array([self.threads, *self.numbers]).astype("<u4").tobytes()

    def grid(self, width: int, height: int) -> Grid:
        return ceil_div(width * self.threads, _THREADS), height, 1


def _settings(count: int) -> list[Value]:
    return [_SETTINGS[1 + at] for at in range(count)]


@contextmanager
def _thread() -> Iterator[Value]:
    """Give the thread's number in the whole result, if it has work."""
    along, in_a_line = workgroup_id()[0] * _THREADS + local_index(), SIZES[1][0] * _SETTINGS[0]
    with when(along < in_a_line):
        yield workgroup_id()[1] * in_a_line + along


def _finished(code: Value, finishes: Value) -> Value:
    """`finishes` is 1 if the code is to be looked up in the table `finish`, and else 0."""
    return select(finishes.equals(1), code_at(_TABLE, code * finishes), code)


def _store_pair(word: Value, code: Callable[[Value], Value]) -> None:
    """Fill a word of the result, with `code` of each of its two places."""
    pair = Variable(typed(0, u32))
    for half in loop(2):
        found = code(half)
        pair.value |= found << half * 16
    _RESULT[word] = pair.value


@dataclass(frozen=True, kw_only=True)
class Regroup(SteppedKernel):
    """Copies the tokens of `left` into cells of another size. A thread copies a word.

    A position outside the source reads the mirrored cell, at its own place within a cell.
    """

    words: int
    """A token has so many."""
    side: int
    source_side: int
    offsets: tuple[int, ...]
    """These lead from a position in the result to the source's: x and y for each of eight frames."""

    @property
    def numbers(self) -> Sequence[int]:
        return self.words, self.side, self.source_side, *self.offsets

    def trace(self) -> Kernel:
        @kernel(_PLAIN, workgroup_size=_THREADS)
        def regroup() -> None:
            words, side, source_side = _settings(3)
            with _thread() as word:
                cell, token = word // _SETTINGS[0], word % _SETTINGS[0] // words
                places = ((cell % SIZES[1][0], token % side), (cell // SIZES[1][0], token // side))
                found = []
                for axis, (outer, inner) in enumerate(places):
                    # Eight cells are added and taken away again, so that the division is unsigned.
                    offset = _SETTINGS[4 + axis + 2 * FRAME.number]
                    position = outer * side + inner + offset + 8 * source_side
                    signed, length = (position // source_side).to(i32) - 8, SIZES[2][axis].to(i32)
                    distance = maximum(signed, 0 - signed)
                    mirrored = maximum(minimum(distance, 2 * length - 2 - distance), 0).to(u32)
                    found.append((mirrored, position % source_side))
                (x, inner_x), (y, inner_y) = found
                source = ((y * SIZES[2][0] + x) * source_side + inner_y) * source_side + inner_x
                _RESULT[word] = _LEFT[source * words + word % words]

        return regroup


@dataclass(frozen=True, kw_only=True)
class Product(SteppedKernel):
    """`start` + `left` · `right`, rounded after every `step` terms. A thread makes a word."""

    depth: int
    step: int
    columns: int
    left_period: int
    """The rows of `left` repeat after so many, and those of `start` after `start_period`."""
    start_period: int
    right_strides: tuple[int, int, int]
    """These count codes from cell to cell, from term to term, and from column to column."""
    finishes: bool

    @property
    def numbers(self) -> Sequence[int]:
        periods = self.left_period, self.start_period
        return self.depth, self.step, self.columns, *periods, *self.right_strides, self.finishes

    def trace(self) -> Kernel:
        @kernel(_PLAIN, workgroup_size=_THREADS)
        def stepped_product() -> None:
            depth, step, columns, left_period, start_period, by_cell, by_term, by_column, finishes = (
                _settings(9)
            )
            with _thread() as word:
                row, column = 2 * word // columns, 2 * word % columns
                left, right = row % left_period * depth, word // _SETTINGS[0] * by_cell + column * by_column
                totals = [
                    Variable(code_at(_START, row % start_period * columns + column + at)) for at in (0, 1)
                ]
                for first in loop(depth, step=step):
                    sums = [ExactSum(), ExactSum()]
                    for term in loop(minimum(first + step, depth), start=first):
                        factor = code_at(_LEFT, left + term)
                        for at, each in enumerate(sums):
                            each.add(factor, code_at(_RIGHT, right + term * by_term + at * by_column))
                    for total, each in zip(totals, sums, strict=True):
                        each.add(total.value)
                        total.value = each.rounded()
                low, high = (_finished(each.value, finishes) for each in totals)
                _RESULT[word] = low | high << 16

        return stepped_product


@dataclass(frozen=True, kw_only=True)
class Combine(SteppedKernel):
    """The sum or the product of `left` and `right`, code by code. A thread makes a word."""

    multiplies: bool
    period: int
    """`right` repeats after so many codes."""

    @property
    def numbers(self) -> Sequence[int]:
        return self.multiplies, self.period

    def trace(self) -> Kernel:
        @kernel(_PLAIN, workgroup_size=_THREADS)
        def combine() -> None:
            multiplies, period = _settings(2)
            with _thread() as word:

                def code(half: Value) -> Value:
                    a, b = code_at(_LEFT, 2 * word + half), code_at(_RIGHT, (2 * word + half) % period)
                    return select(multiplies.equals(1), multiply(a, b), add(a, b))

                _store_pair(word, code)

        return combine


@dataclass(frozen=True, kw_only=True)
class Normalise(SteppedKernel):
    """Scales each row of `left` by the gains in `right`, times the entry of `factors` for the row's sum.

    A thread takes a row.
    """

    columns: int
    squares: bool
    """If this is set, the sum is that of the squares."""
    tree: tuple[int, ...]
    """The terms that lie so far apart are added, one distance after another, and each term and each sum is
    rounded. With no distances, only the whole sum is."""
    finishes: bool

    @property
    def numbers(self) -> Sequence[int]:
        return self.columns, self.squares, self.finishes

    def trace(self) -> Kernel:
        @kernel(_PLAIN, workgroup_size=_THREADS)
        def normalise() -> None:
            columns, squares, finishes = _settings(3)
            with _thread() as row:
                first = row * columns

                def term(column: Value) -> tuple[Value, Value]:
                    code = code_at(_LEFT, first + column)
                    return code, select(squares.equals(1), code, ONE)

                def branch(column: Value, distances: Sequence[int]) -> Value:
                    if not distances:
                        return multiply(*term(column))
                    total = Variable(typed(0, u32))
                    for each in loop(
                        minimum(column + distances[-1] + 1, columns), start=column, step=distances[-1]
                    ):
                        part = branch(each, distances[:-1])
                        total.value = add(total.value, part)
                    return total.value

                if self.tree:
                    total = branch(typed(0, u32), self.tree)
                else:
                    whole = ExactSum()
                    for column in loop(columns):
                        whole.add(*term(column))
                    total = whole.rounded()
                factor = code_at(_FACTORS, total)
                for column in loop(columns, step=2):

                    def code(half: Value, column: Value = column) -> Value:
                        gain = multiply(factor, code_at(_RIGHT, column + half))
                        return _finished(multiply(code_at(_LEFT, first + column + half), gain), finishes)

                    _store_pair((first + column) >> 1, code)

        return normalise
