"""The kernel for stages without a convolution: each thread evaluates and stores one group."""

from dataclasses import dataclass

from d4r_kernels.index import Index, ceil_div
from d4r_kernels.output import Output
from d4r_kernels.schedule import Grid, Schedule
from d4r_shaders import Kernel, kernel, local_index, when, workgroup_id

_ACROSS, _DOWN = 32, 4


@dataclass(frozen=True)
class Pointwise(Schedule):
    output: Output

    def grid(self, width: int, height: int) -> Grid:
        threads_across = ceil_div(width, self.output.run) * self.output.groups
        return ceil_div(threads_across, _ACROSS), ceil_div(height, _DOWN), 1

    def trace(self) -> Kernel:
        output = self.output

        @kernel(self.target, workgroup_size=_ACROSS * _DOWN)
        def pointwise() -> None:
            width, height, _ = output.tensor.extent()
            across = Index(workgroup_id()[0] * _ACROSS + local_index() % _ACROSS)
            x = across // output.groups * output.run
            y = Index(workgroup_id()[1] * _DOWN + local_index() // _ACROSS)
            with when((x.value < width) & (y.value < height)):
                output.write(x, y, across % output.groups)

        return pointwise
