"""Brings a strip's rows into workgroup memory, a step ahead of their products."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import product

from d4r_kernels.convolution.source import JoinedInput, Piece
from d4r_kernels.convolution.tiled import Tiled
from d4r_kernels.index import Index
from d4r_kernels.tensors import Features
from d4r_shaders import (
    Shared,
    Value,
    Variable,
    barrier,
    boolean,
    kept,
    local_index,
    loop,
    maximum,
    minimum,
    select,
    typed,
    when,
)


def _pieces(schedule: Tiled, groups: int) -> Iterator[Piece]:
    """Share a step's input among the threads.

    As far as a row has a vector for each thread, a thread takes the same one of every row, and so needs one
    address for them all. What is left of the rows is shared out together.
    """
    threads, line = schedule.threads, schedule.staged_width * groups
    whole, rest = line - line % threads, line % threads
    for first, row in product(range(0, whole, threads), range(schedule.rows)):
        item = Index(local_index()) + first
        yield Piece(Index.of(row), item // groups, item % groups, typed(True, boolean))
    for first in range(0, schedule.rows * rest, threads):
        share = Index(local_index()) + first
        item = share % rest + whole
        is_mine = (
            typed(True, boolean)
            if first + threads <= schedule.rows * rest
            else share.value < schedule.rows * rest
        )
        yield Piece(share // rest, item // groups, item % groups, is_mine)


class Loader(ABC):
    """Rows count from the top of the padded source."""

    def __init__(self, schedule: Tiled, staged: Shared, left: Index) -> None:
        self.schedule, self.staged = schedule, staged
        self.left = left * schedule.convolution.window.stride[1]

    @abstractmethod
    def advance(self, first: Value, first_staged: Index) -> None:
        """Stage the step that starts at this row, pass a barrier, and have the next one on its way."""


class CarefulLoader(Loader):
    """Takes any source, and tests each load against the border."""

    def __init__(self, schedule: Tiled, staged: Shared, left: Index, top: Value) -> None:
        super().__init__(schedule, staged, left)
        self._pieces = list(_pieces(schedule, schedule.staged_groups))
        self._ahead = [Variable(each) for each in self._fetch(top)]

    def _fetch(self, first: Value) -> list[Value]:
        places = [
            Piece(row + first, self.left + x, group, is_mine) for row, x, group, is_mine in self._pieces
        ]
        return self.schedule.fetch(places, Index())

    def advance(self, first: Value, first_staged: Index) -> None:
        for (row, x, group, is_mine), held in zip(self._pieces, self._ahead, strict=True):
            with when(is_mine):
                self.staged[self.schedule.staged_at(first_staged + row, x, group)] = held.value
        barrier()
        for held, value in zip(self._ahead, self._fetch(first + self.schedule.rows), strict=True):
            held.value = value


def suits_blind_loads(source: JoinedInput) -> bool:
    first, *others = (run.tensor for run in source.runs)
    return isinstance(first, Features) and first.half and not others


class BlindLoader(Loader):
    """Loads one tensor of f16 with no tests, and afterwards mends the few steps that touch a zero border.

    On an H200, any other instruction keeps the matrix units waiting, so a step must have as few as it can.
    """

    def __init__(self, schedule: Tiled, staged: Shared, left: Index, top: Value) -> None:
        super().__init__(schedule, staged, left)
        convolution = schedule.convolution
        ((tensor, first_group, groups),) = convolution.source.runs
        assert isinstance(tensor, Features)
        self._tensor, self._pieces = tensor, list(_pieces(schedule, groups))
        self._rows = [row if row.known is not None else Index(kept(row.value)) for row, *_ in self._pieces]
        self._columns, self._places = [], []
        for row, x, group, _ in self._pieces:
            column = convolution.source_pixel(self.left + x, Index())[0] * tensor.pixel_vectors
            self._columns.append(kept((column + group + first_group).value))
            own_row = row if row.known is None else Index()
            self._places.append(
                Index(kept(schedule.staged_at(own_row, x, group))) + (row.known or 0) * self._line
            )
        self._ahead = [Variable(each) for each in self._fetch(top)]
        self._whole_steps = self._count_whole_steps()

    @staticmethod
    def clear(schedule: Tiled, staged: Shared) -> None:
        """Groups that only fill up a tile are never loaded, so they must start as zeros."""
        if schedule.convolution.source.runs[0].groups < schedule.staged_groups:
            for at in loop(schedule.staged_vectors, start=local_index(), step=schedule.threads):
                staged[at] = 0
            barrier()

    @property
    def _line(self) -> int:
        return self.schedule.staged_width * self.schedule.pixel_stride

    def _count_whole_steps(self) -> Value:
        """Count the source's rows from which a step of this strip lies wholly inside it."""
        schedule, convolution = self.schedule, self.schedule.convolution
        top, below = Index.of(convolution.window.lead[0]), schedule.rows - 1
        first, last = (
            convolution.source_pixel(self.left + x, top)[2] for x in (0, schedule.staged_width - 1)
        )
        height = convolution.source.extent()[1] * convolution.source.repeats
        return select(first & last, maximum(height, below) - below, 0)

    def _fetch(self, first: Value) -> list[Value]:
        _, height, pitch = self._tensor.extent()
        line = pitch * self._tensor.pixel_vectors
        ys = (self.schedule.convolution.source_pixel(Index(), row + first)[1] for row in self._rows)
        return [
            self._tensor.buffer().load_now(minimum(y.value * line + column, height * line - 1))
            for y, column in zip(ys, self._columns, strict=True)
        ]

    def advance(self, first: Value, first_staged: Index) -> None:
        convolution, start = self.schedule.convolution, first_staged * self._line
        for piece, place, held in zip(self._pieces, self._places, self._ahead, strict=True):
            with when(piece.is_mine):
                self.staged[(place + start).value] = held.value
        if convolution.window.border == "constant":
            with when(first - convolution.window.lead[0] >= self._whole_steps):
                for (row, x, _, is_mine), place in zip(self._pieces, self._places, strict=True):
                    exists = convolution.source_pixel(self.left + x, row + first)[2]
                    with when(is_mine & ~exists):
                        self.staged[(place + start).value] = 0
        for held, value in zip(self._ahead, self._fetch(first + self.schedule.rows), strict=True):
            held.value = value
        barrier()
