"""What a convolution reads: runs of channels from several tensors, so joining and slicing are free."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from d4r_kernels.index import Index, ceil_div
from d4r_kernels.tensors import GROUP, Tensor
from d4r_shaders import Value, Variable, f32, typed, when


class Run(NamedTuple):
    """Whole groups of a tensor's channels."""

    tensor: Tensor
    first: int
    groups: int


class Piece(NamedTuple):
    """One vector of eight channels, which a thread moves to or from workgroup memory if `is_mine`."""

    row: Index
    x: Index
    group: Index
    is_mine: Value


@dataclass(frozen=True)
class JoinedInput:
    runs: tuple[Run, ...]
    """All the runs' tensors have the same size."""
    repeats: int = 1
    """The convolution sees each of their pixels so many times, across and down."""

    @property
    def channels(self) -> int:
        """The count includes the padding between the runs."""
        last = self.runs[-1]
        unused = max(0, (last.first + last.groups) * GROUP - last.tensor.channels)
        return sum(run.groups for run in self.runs) * GROUP - unused

    @property
    def groups(self) -> int:
        return ceil_div(self.channels, GROUP)

    def extent(self) -> tuple[Value, Value]:
        """Return the size that is stored."""
        width, height, _ = [run.tensor.extent() for run in self.runs][0]  # noqa: RUF015 (Loads all, outside branches.)
        return width, height

    @property
    def starts(self) -> list[int]:
        """Each run's first group."""
        return list(accumulate((run.groups for run in self.runs[:-1]), initial=0))

    def group(self, x: Index, y: Index, group: Index) -> Sequence[Value]:
        if len(self.runs) == 1:
            return self.runs[0].tensor.group(x, y, group + self.runs[0].first)
        held = [Variable(typed(0.0, f32)) for _ in range(GROUP)]
        for run, start in zip(self.runs, self.starts, strict=True):
            with when(group.value - start < run.groups):
                own = Index(group.value - start if run.groups > 1 else None) + run.first
                for each, value in zip(held, run.tensor.group(x, y, own), strict=True):
                    each.value = value
        return [each.value for each in held]
