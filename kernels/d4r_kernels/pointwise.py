"""The kernel whose threads share nothing: each evaluates and stores one group."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from d4r_kernels.index import Index, ceil_div
from d4r_kernels.output import Output
from d4r_kernels.schedule import Grid, Schedule
from d4r_shaders import Kernel, Value, kernel, local_index, when, workgroup_id

_ACROSS, _DOWN = 32, 4
THREADS = _ACROSS * _DOWN


def grid_of_groups(output: Output, width: int, height: int) -> Grid:
    """Launch a thread for each group of each run of pixels."""
    return ceil_div(ceil_div(width, output.run) * output.groups, _ACROSS), ceil_div(height, _DOWN), 1


def my_group(output: Output) -> tuple[Index, Index, Index]:
    """Return this thread's x, y and group in such a launch."""
    across = Index(workgroup_id()[0] * _ACROSS + local_index() % _ACROSS)
    y = Index(workgroup_id()[1] * _DOWN + local_index() // _ACROSS)
    return across // output.groups * output.run, y, across % output.groups


class Gather(ABC):
    """Makes the sums that an output's value is computed from, in one thread."""

    @abstractmethod
    def sums(self, output: Output, x: Index, y: Index, group: Index) -> Sequence[Value]:
        """Return one sum for each member of the group."""


@dataclass(frozen=True)
class Pointwise(Schedule):
    output: Output
    gather: Gather | None = None

    def grid(self, width: int, height: int) -> Grid:
        return grid_of_groups(self.output, width, height)

    def trace(self) -> Kernel:
        output, gather = self.output, self.gather

        @kernel(self.target, workgroup_size=THREADS)
        def pointwise() -> None:
            (width, height), (x, y, group) = output.extent(), my_group(output)
            with when((x.value < width) & (y.value < height)):
                sums = (
                    [gather.sums(output, x + step, y, group) for step in range(output.run)] if gather else ()
                )
                output.write(x, y, group, sums)

        return pointwise
