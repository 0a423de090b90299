"""Looks through a tensor of f32 for values that f16 could not be trusted to hold."""

from dataclasses import dataclass
from functools import reduce

from d4r_kernels.index import Index, ceil_div
from d4r_kernels.rounding import LARGEST_F16
from d4r_kernels.schedule import Grid, Schedule
from d4r_kernels.tensors import GROUP, OVERFLOW, SIZES, Tensor
from d4r_shaders import Kernel, kernel, local_index, loop, maximum, when, workgroup_id

_THREADS = 64
_NEAR = LARGEST_F16 / 4
"""A tensor that comes so close in one frame is likely to overflow in another."""


@dataclass(frozen=True)
class CheckHeadroom(Schedule):
    """It sets the word of OVERFLOW that entry 2 of its sizes names. The tensor is entry 1."""

    tensor: Tensor

    def grid(self, width: int, height: int) -> Grid:
        """Threads loop, so any grid would do."""
        return min(ceil_div(width, _THREADS), self.target.grid_size), min(height, self.target.grid_size), 1

    def trace(self) -> Kernel:
        @kernel(self.target, workgroup_size=_THREADS)
        def check_headroom() -> None:
            (width, height, _), (across, down, _, _) = self.tensor.extent(), SIZES[0]
            for y in loop(height, start=workgroup_id()[1], step=down):
                for x in loop(
                    width, start=workgroup_id()[0] * _THREADS + local_index(), step=across * _THREADS
                ):
                    for group in loop(ceil_div(self.tensor.channels, GROUP)):
                        values = self.tensor.group(Index(x), Index(y), Index(group))
                        with when(reduce(maximum, map(abs, values)) > _NEAR):
                            OVERFLOW[SIZES[2][0]] = 1

        return check_headroom
