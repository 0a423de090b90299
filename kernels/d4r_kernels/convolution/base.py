"""What all convolution schedules share: the problem, and how its weights are ordered."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from d4r_kernels.index import Index, ceil_div
from d4r_kernels.output import Output
from d4r_kernels.schedule import Schedule
from d4r_kernels.tensors import GROUP, Tensor
from d4r_shaders import Value


@dataclass(frozen=True)
class Convolution:
    """Stride 1, odd sizes, zero padding that keeps the picture's size. The bias is part of `output`."""

    source: Tensor
    kernel_height: int
    kernel_width: int
    output: Output

    @property
    def source_groups(self) -> int:
        return ceil_div(self.source.channels, GROUP)

    @property
    def sums(self) -> int:
        return self.output.groups * self.output.group_sums

    def source_pixel(self, x: Index, y: Index) -> tuple[Index, Index, Value]:
        """The source pixel under the kernel's top left tap for output (x, y), and whether it exists."""
        width, height, _ = self.source.extent()
        # Left of or above the picture these wrap round, and fail the same test as beyond it.
        source_x = x.value - self.kernel_width // 2
        source_y = y.value - self.kernel_height // 2
        return Index(source_x), Index(source_y), (source_x < width) & (source_y < height)


@dataclass(frozen=True)
class ConvolutionSchedule(Schedule):
    convolution: Convolution

    @property
    @abstractmethod
    def fits(self) -> bool:
        """Whether the target has the workgroup memory, threads and registers for it."""

    @abstractmethod
    def pack(self, weight: NDArray[np.float32]) -> NDArray[Any]:
        """[output][input][y][x] weights → the content of the kernel's `weights` buffer."""

    def _ordered(self, weight: NDArray[np.float32], sums: int, channels: int) -> NDArray[np.float32]:
        """The weights in the order of the output's sums, padded with zeros to `sums` × `channels`."""
        ordered = np.zeros((sums, channels, *weight.shape[2:]), np.float32)
        for place, channel in enumerate(self.convolution.output.channel_order()):
            if channel is not None:
                ordered[place, : weight.shape[1]] = weight[channel]
        return ordered
