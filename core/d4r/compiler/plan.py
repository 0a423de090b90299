"""A graph made ready for one target, for pictures of any size."""

import math
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from d4r.graph.shapes import GRIDS, Grid, Sizes
from d4r_kernels.index import round_up
from d4r_kernels.schedule import Schedule
from d4r_kernels.tensors import Tensor
from d4r_shaders import Kernel

Precision = Literal["f16", "f32"]

BINDING_ALIGNMENT = 256
"""Bindings, and tensors that share one, start at multiples of this many bytes."""


LEAST_RATIOS = (Fraction(31, 14), Fraction(3, 2))
"""A temporal plan serves ratios of the reconstruction size to the render size from one of these up. The first
is an output of just under 1.5 times the render size, and the second one of the same size."""


def least_ratio(sizes: Sizes) -> Fraction:
    ratio = min(map(Fraction, GRIDS["reconstruction"].size(sizes), sizes.input))
    return next((each for each in LEAST_RATIOS if each <= ratio), LEAST_RATIOS[-1])


class Samples(NamedTuple):
    """What a plan must know of the user's arrays. Types go by NumPy's names."""

    picture: str
    """Of the first input."""
    further: str = "float32"
    """Of any other input whose storage the graph leaves open."""
    packs_result: bool = False
    """Whether the result is RGB10A2 instead."""
    absent: frozenset[str] = frozenset()
    """The optional inputs that were left out."""
    result: str | None = None
    """Of the outputs, if it is not the picture's."""
    least_ratio: Fraction = LEAST_RATIOS[-1]


@dataclass(frozen=True, eq=False)
class Stored:
    """A tensor that lies in device memory between two stages."""

    name: str
    tensor: Tensor
    grid: Grid

    def bytes(self, sizes: Sizes) -> int:
        return self.tensor.bytes(*self.grid.size(sizes))


@dataclass(frozen=True, eq=False)
class Stage:
    """One launch."""

    nodes: tuple[str, ...]
    """What it computes, in running order."""
    schedule: Schedule
    results: tuple[Stored, ...]
    entries: tuple[Stored | Grid, ...]
    """Of its `sizes` buffer: its tensors, and the grids of those that it does not store."""
    bindings: dict[str, Stored]
    """A tensor in each of its bindings."""
    data: dict[str, bytes]
    """Weights and constants, by binding."""
    grid: Grid
    """The pixels that its schedule covers."""
    pixel_flops: int = 0

    @property
    def name(self) -> str:
        return self.results[0].name

    @cached_property
    def slots(self) -> tuple[Stored, ...]:
        """All that it writes and reads."""
        return tuple(each for each in self.entries if isinstance(each, Stored))

    def flops(self, sizes: Sizes) -> int:
        return self.pixel_flops * math.prod(self.grid.size(sizes))

    def workgroups(self, sizes: Sizes) -> tuple[int, int, int]:
        return self.schedule.grid(*self.grid.size(sizes))

    def sizes(self, sizes: Sizes, offsets: dict[Stored, int]) -> bytes:
        """The content of its `sizes` buffer."""
        entries = [(*self.workgroups(sizes), 0)]
        for each in self.entries:
            if isinstance(each, Grid):
                entries.append((*each.size(sizes), 0, 0))
            else:
                width, height = each.grid.size(sizes)
                entries.append((width, height, each.tensor.pitch(width), offsets[each] // 4))
        return np.array(entries, "<u4").tobytes()


class Placement(NamedTuple):
    buffers: dict[Stored, int]
    """Which buffer holds each tensor. Tensors that are never needed together may overlie each other."""
    pools: frozenset[int]
    """The buffers whose tensors lie one after another instead."""
    twins: dict[int, int]
    """The buffers of the state and of the previous state, which change places on odd frames."""


class Layout(NamedTuple):
    """A plan's needs at one size."""

    buffer_bytes: list[int]
    offsets: dict[Stored, int]
    total_bytes: int
    longest_grid: int
    most_flops: int
    """In one launch."""


@dataclass(frozen=True, eq=False)
class Plan:
    stages: tuple[Stage, ...]
    stored: dict[str, Stored]
    """By the graph's names."""
    outputs: dict[str, Stored]
    placement: Placement
    value_names: tuple[str, ...]
    state: dict[str, str]
    """As the graph has it."""

    @cached_property
    def kernels(self) -> dict[str, Kernel]:
        """By key. Equal layers share one."""
        schedules = [stage.schedule for stage in self.stages]
        schedules += [each.schedule for schedule in schedules for each in schedule.preparations]
        return {schedule.kernel.key: schedule.kernel for schedule in schedules}

    @cached_property
    def buffer_names(self) -> set[str]:
        """Of all that any of its kernels binds."""
        return {buffer.name for kernel in self.kernels.values() for buffer in kernel.buffers}

    @cached_property
    def _data_bytes(self) -> int:
        blocks = [len(block) for stage in self.stages for block in stage.data.values()]
        blocks += [16 * (1 + len(stage.entries)) for stage in self.stages]
        return sum(round_up(size, BINDING_ALIGNMENT) for size in blocks)

    def layout(self, sizes: Sizes) -> Layout:
        buffers, pools, _ = self.placement
        buffer_bytes, offsets = [0] * (max(buffers.values()) + 1), {}
        for stored, buffer in buffers.items():
            offsets[stored] = round_up(buffer_bytes[buffer], BINDING_ALIGNMENT) if buffer in pools else 0
            buffer_bytes[buffer] = max(buffer_bytes[buffer], offsets[stored] + stored.bytes(sizes))
        return Layout(
            buffer_bytes,
            offsets,
            total_bytes=sum(buffer_bytes) + self._data_bytes,
            longest_grid=max(max(stage.workgroups(sizes)) for stage in self.stages),
            most_flops=max(stage.flops(sizes) for stage in self.stages),
        )
