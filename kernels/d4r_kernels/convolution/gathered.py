"""The last resort, for windows too wide to stage: each thread reads every tap from memory."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from d4r_kernels.convolution.base import ConvolutionSchedule
from d4r_kernels.convolution.direct import WEIGHTS
from d4r_kernels.index import Index
from d4r_kernels.output import Output
from d4r_kernels.pointwise import Gather, Pointwise
from d4r_kernels.schedule import Grid
from d4r_kernels.tensors import GROUP
from d4r_shaders import Kernel, Value, Variable, f32x4, fma, loop, typed, when


class Gathered(ConvolutionSchedule, Gather):
    """The weights are f32, as [group][y][x][input channel][sum]."""

    @property
    def fits(self) -> bool:
        return True

    def pack(self, weight: NDArray[np.float32]) -> NDArray[Any]:
        convolution = self.convolution
        ordered = self._ordered(weight, convolution.sums, convolution.source.groups * GROUP)
        return ordered.reshape(convolution.output.groups, -1, *ordered.shape[1:]).transpose(0, 3, 4, 2, 1)

    def grid(self, width: int, height: int) -> Grid:
        return Pointwise(self.target, self.convolution.output).grid(width, height)

    def trace(self) -> Kernel:
        return Pointwise(self.target, self.convolution.output, self).trace()

    def sums(self, output: Output, x: Index, y: Index, group: Index) -> Sequence[Value]:
        source, window = self.convolution.source, self.convolution.window
        (rows, columns), vectors = window.taps, output.group_sums // 4
        totals = [Variable(typed(0.0, f32x4)) for _ in range(vectors)]
        for tap in map(Index, loop(rows * columns)):
            at_x, at_y, exists = self.convolution.source_pixel(
                x * window.stride[1] + tap % columns * window.dilation[1],
                y * window.stride[0] + tap // columns * window.dilation[0],
            )
            with when(exists):
                for inputs in map(Index, loop(source.groups)):
                    first = ((group * (rows * columns) + tap) * source.groups + inputs) * (GROUP * vectors)
                    for member, value in enumerate(source.group(at_x, at_y, inputs)):
                        for part, total in enumerate(totals):
                            total.value = fma(
                                value, WEIGHTS[(first + (member * vectors + part)).value], total.value
                            )
        return [value for total in totals for value in total.value]
