"""A graph made ready for one target, for pictures of any size."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from d4r_kernels.index import round_up
from d4r_kernels.schedule import Grid, Schedule
from d4r_kernels.tensors import Tensor
from d4r_shaders import Kernel

Precision = Literal["f16", "f32"]

INPUT_BUFFER, OUTPUT_BUFFER = 0, 1
BINDING_ALIGNMENT = 256
"""Bindings start at multiples of this many bytes."""


@dataclass(frozen=True, eq=False)
class Stored:
    """A tensor that lies in device memory between two stages."""

    node: str
    tensor: Tensor
    scale: int

    def bytes(self, width: int, height: int) -> int:
        return self.tensor.bytes(width * self.scale, height * self.scale)


@dataclass(frozen=True, eq=False)
class Stage:
    """One launch."""

    nodes: tuple[str, ...]
    """What it computes, in running order."""
    schedule: Schedule
    tensors: dict[str, Stored]
    """By binding, in the order of their slots. It writes the first and reads the others."""
    data: dict[str, bytes]
    """Weights and constants, by binding."""
    scale: int
    """Its grid's pixels over the input's."""
    flops: int
    """For each input pixel."""

    @property
    def result(self) -> Stored:
        return next(iter(self.tensors.values()))

    def grid(self, width: int, height: int) -> Grid:
        return self.schedule.grid(width * self.scale, height * self.scale)

    def sizes(self, width: int, height: int) -> bytes:
        """The content of its `sizes` buffer."""
        entries = [(*self.grid(width, height), 0)]
        for stored in self.tensors.values():
            across = width * stored.scale
            entries.append((across, height * stored.scale, stored.tensor.pitch(across), 0))
        return np.array(entries, "<u4").tobytes()


class Layout(NamedTuple):
    """A plan's needs at one picture size."""

    buffer_bytes: list[int]
    total_bytes: int
    longest_grid: int
    most_flops: int
    """In one launch."""


@dataclass(frozen=True, eq=False)
class Plan:
    stages: tuple[Stage, ...]
    buffers: dict[Stored, int]
    """Which buffer holds each tensor. Tensors that are never needed together share one."""

    @property
    def source(self) -> Stored:
        return next(stored for stored, buffer in self.buffers.items() if buffer == INPUT_BUFFER)

    @property
    def result(self) -> Stored:
        return self.stages[-1].result

    @cached_property
    def kernels(self) -> dict[str, Kernel]:
        """By key. Equal layers share one."""
        return {stage.schedule.kernel.key: stage.schedule.kernel for stage in self.stages}

    @cached_property
    def _data_bytes(self) -> int:
        blocks = [block for stage in self.stages for block in (*stage.data.values(), stage.sizes(1, 1))]
        return sum(round_up(len(block), BINDING_ALIGNMENT) for block in blocks)

    def layout(self, width: int, height: int) -> Layout:
        buffer_bytes = [0] * (max(self.buffers.values()) + 1)
        for stored, buffer in self.buffers.items():
            buffer_bytes[buffer] = max(buffer_bytes[buffer], stored.bytes(width, height))
        return Layout(
            buffer_bytes,
            total_bytes=sum(buffer_bytes) + self._data_bytes,
            longest_grid=max(max(stage.grid(width, height)) for stage in self.stages),
            most_flops=max(stage.flops for stage in self.stages) * width * height,
        )
