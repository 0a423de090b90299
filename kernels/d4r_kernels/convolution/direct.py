"""Convolution without matrix units: each thread keeps a row of pixels × one output group in registers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from d4r_kernels.convolution.base import ConvolutionSchedule
from d4r_kernels.index import Index, ceil_div
from d4r_kernels.schedule import Grid
from d4r_kernels.tensors import GROUP
from d4r_shaders import (
    Buffer,
    Kernel,
    Shared,
    Value,
    Variable,
    barrier,
    f32,
    f32x4,
    fma,
    kernel,
    local_index,
    loop,
    minimum,
    typed,
    vector,
    when,
    workgroup_id,
)

WEIGHTS = Buffer("weights", f32x4)
"""Weights are f32 [group][input channel][y][x][sum]. Neighbours share a group, so reads are broadcasts."""


@dataclass(frozen=True, kw_only=True)
class Direct(ConvolutionSchedule):
    """A workgroup stages its pixels eight input channels at a time, one f32 plane a channel.

    A thread then reads its row of a plane once for all the kernel's columns.
    """

    pixels: int
    """The number of neighbouring pixels in a thread, which is a multiple of 4."""
    across: int
    """The number of threads side by side."""
    rows: int
    groups: int
    """The number of output groups in a workgroup."""
    unroll_rows: bool = True

    choices: ClassVar[Mapping[str, Sequence[int]]] = {
        "pixels": (4, 8),
        "across": (1, 2, 4, 8),
        "rows": (1, 4, 8, 16),
        "groups": (1, 2, 4, 8),
        "unroll_rows": (False, True),
    }

    @property
    def _threads(self) -> int:
        return self.across * self.rows * self.groups

    @property
    def _thread_quads(self) -> int:
        """Vectors of four pixels that a thread reads from a staged row."""
        return ceil_div(self.convolution.window.covered(1, self.pixels), 4)

    @property
    def _row_quads(self) -> int:
        return (self.across - 1) * self.pixels // 4 * self.convolution.window.stride[1] + self._thread_quads

    @property
    def _pitch(self) -> int:
        """The pitch is odd, so that neighbouring rows fall into different banks."""
        return self._row_quads | 1

    @property
    def _staged_rows(self) -> int:
        return self.convolution.window.covered(0, self.rows)

    @property
    def _planes(self) -> int:
        return min(GROUP, self.convolution.source.channels)

    @property
    def _plane_size(self) -> int:
        return self._staged_rows * self._pitch

    @property
    def fits(self) -> bool:
        memory = self._planes * self._plane_size * 16
        has_registers = self._thread_quads <= 12
        return (
            has_registers
            and memory <= self.target.workgroup_memory
            and self._threads <= self.target.workgroup_size
        )

    def grid(self, width: int, height: int) -> Grid:
        group_blocks = ceil_div(self.convolution.output.groups, self.groups)
        return ceil_div(width, self.across * self.pixels), ceil_div(height, self.rows), group_blocks

    def pack(self, weight: NDArray[np.float32]) -> NDArray[Any]:
        output = self.convolution.output
        ordered = self._ordered(weight, self.convolution.sums, weight.shape[1])
        return ordered.reshape(output.groups, output.group_sums, -1).transpose(0, 2, 1)

    def trace(self) -> Kernel:
        convolution, output = self.convolution, self.convolution.output
        channels, kernel_height = convolution.source.channels, convolution.kernel_height
        (down, across), (row_gap, _) = convolution.window.stride, convolution.window.dilation

        @kernel(self.target, workgroup_size=self._threads)
        def convolve_direct() -> None:
            output.read_extents()
            convolution.source.extent()
            width, height = output.extent()
            staged = Shared("staged", f32x4, self._planes * self._plane_size)
            block_x, block_y, group_block = map(Index, workgroup_id())
            left, top = block_x * (self.across * self.pixels), block_y * self.rows
            thread = Index(local_index())
            column, row = thread % self.across, thread // self.across % self.rows
            group = group_block * self.groups + thread // (self.across * self.rows)

            first_quad = (row * (down * self._pitch) + column * (self.pixels // 4 * across)).value
            first_channel = group.at_most(output.groups - 1).value * channels
            zero = typed(0.0, f32x4)
            sums = [[Variable(zero) for _ in range(output.group_sums // 4)] for _ in range(self.pixels)]
            for source_group in loop(convolution.source.groups):
                self._stage(
                    staged, left * across, top * down, Index(source_group if channels > GROUP else None)
                )
                barrier()
                for plane in loop(minimum(channels - source_group * GROUP, GROUP)):
                    channel = first_channel + source_group * GROUP + plane
                    for y in range(kernel_height) if self.unroll_rows else loop(kernel_height):
                        quad = first_quad + plane * self._plane_size + y * (row_gap * self._pitch)
                        self._accumulate(sums, staged, quad, channel * kernel_height + y)
                barrier()

            y_out = top + row
            for start in range(0, self.pixels, output.run):
                x_out = left + column * self.pixels + start
                with when((x_out.value < width) & (y_out.value < height) & (group.value < output.groups)):
                    run = [
                        [lane for each in pixel for lane in each.value]
                        for pixel in sums[start : start + output.run]
                    ]
                    output.write(x_out, y_out, group, run)

        return convolve_direct

    def _stage(self, staged: Shared, left: Index, top: Index, source_group: Index) -> None:
        """Each thread turns four pixels × eight channels into one vector of each plane."""
        convolution = self.convolution
        for item in loop(self._staged_rows * self._row_quads, start=local_index(), step=self._threads):
            row, quad = Index(item) // self._row_quads, Index(item) % self._row_quads
            pixels = [[Variable(typed(0.0, f32)) for _ in range(self._planes)] for _ in range(4)]
            for step, pixel in enumerate(pixels):
                x, y, exists = convolution.source_pixel(left + quad * 4 + step, top + row)
                with when(exists):
                    for held, value in zip(pixel, convolution.source.group(x, y, source_group), strict=False):
                        held.value = value
            for plane in range(self._planes):
                at = row * self._pitch + quad + plane * self._plane_size
                staged[at.value] = vector(*(pixel[plane].value for pixel in pixels))

    def _accumulate(
        self, sums: list[list[Variable[Value]]], staged: Shared, quad: Value, kernel_row: Value
    ) -> None:
        """Add one row of the kernel, for one input channel."""
        kernel_width, vectors = self.convolution.kernel_width, len(sums[0])
        across, gap = self.convolution.window.stride[1], self.convolution.window.dilation[1]
        inputs = [value for step in range(self._thread_quads) for value in staged[quad + step]]
        first_weight = kernel_row * (kernel_width * vectors)
        for x in range(kernel_width):
            for part in range(vectors):
                weights = WEIGHTS[first_weight + (x * vectors + part)]
                for pixel, held in enumerate(sums):
                    held[part].value = fma(inputs[pixel * across + x * gap], weights, held[part].value)
