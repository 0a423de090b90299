"""What a convolution reads: runs of channels from several tensors, so joining and slicing are free."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from d4r_kernels.index import Index, ceil_div
from d4r_kernels.tensors import GROUP, Tensor
from d4r_shaders import Value, Variable, f32, typed, u32x4, when


class Run(NamedTuple):
    """Whole groups of a tensor's channels."""

    tensor: Tensor
    first: int
    groups: int


@dataclass(frozen=True)
class Source:
    runs: tuple[Run, ...]
    """Of tensors of one size."""

    @property
    def channels(self) -> int:
        """With the padding between the runs."""
        last = self.runs[-1]
        unused = max(0, (last.first + last.groups) * GROUP - last.tensor.channels)
        return sum(run.groups for run in self.runs) * GROUP - unused

    @property
    def groups(self) -> int:
        return ceil_div(self.channels, GROUP)

    def extent(self) -> tuple[Value, Value]:
        width, height, _ = [run.tensor.extent() for run in self.runs][0]  # noqa: RUF015 (Loads all, outside branches.)
        return width, height

    def group(self, x: Index, y: Index, group: Index) -> Sequence[Value]:
        return self._read(group, [typed(0.0, f32)] * GROUP, lambda tensor, own: tensor.group(x, y, own))

    def packed_group(self, x: Index, y: Index, group: Index) -> Value:
        return self._read(group, [typed(0, u32x4)], lambda tensor, own: [tensor.packed_group(x, y, own)])[0]

    def _read(
        self, group: Index, zeros: list[Value], read: Callable[[Tensor, Index], list[Value]]
    ) -> list[Value]:
        if len(self.runs) == 1:
            return read(self.runs[0].tensor, group + self.runs[0].first)
        held, start = [Variable(zero) for zero in zeros], 0
        for run in self.runs:
            with when(group.value - start < run.groups):
                own = Index(group.value - start if run.groups > 1 else None) + run.first
                for each, value in zip(held, read(run.tensor, own), strict=True):
                    each.value = value
            start += run.groups
        return [each.value for each in held]
