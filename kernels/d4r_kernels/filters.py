"""Windows over each channel alone: depthwise convolution, and pooling. They wait on memory, not on maths."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from d4r_kernels.borders import Window
from d4r_kernels.fields import Site
from d4r_kernels.index import Index, round_up
from d4r_kernels.output import Output
from d4r_kernels.pointwise import Gather
from d4r_kernels.reductions import Accumulator
from d4r_kernels.tensors import GROUP, Tensor
from d4r_shaders import Buffer, Value, Variable, f32, f32x4, fma, loop, select, typed

_WEIGHTS = Buffer("weights", f32x4)
"""The weights are f32, as [y][x][channel]."""


@dataclass(frozen=True, kw_only=True)
class _Filter(Gather):
    source: Tensor
    window: Window
    unrolled: int
    """The most taps that are written out."""

    def _taps(self, x: Index, y: Index, channels: Sequence[Index]) -> Iterator["_Tap"]:
        window, (rows, columns) = self.window, self.window.taps
        width, height, _ = self.source.extent()
        for row in map(Index.of, range(rows) if rows * columns <= self.unrolled else loop(rows)):
            for column in map(Index.of, range(columns) if columns <= self.unrolled else loop(columns)):
                padded_x = x * window.stride[1] + column * window.dilation[1]
                padded_y = y * window.stride[0] + row * window.dilation[0]
                at_x, at_y, exists = window.locate(padded_x, padded_y, width, height)
                values = [self.source.at(Site(at_x, at_y.at_most(height - 1), each)) for each in channels]
                yield _Tap(row * columns + column, padded_x.value, padded_y.value, exists, values)


@dataclass
class _Tap:
    number: Index
    padded_x: Value
    padded_y: Value
    exists: Value
    values: list[Value]


class Depthwise(_Filter):
    def pack(self, weight: NDArray[np.float32]) -> NDArray[Any]:
        return np.pad(weight[:, 0].transpose(1, 2, 0), ((0, 0), (0, 0), (0, -len(weight) % GROUP)))

    def sums(self, output: Output, x: Index, y: Index, group: Index) -> Sequence[Value]:
        channels = output.channels(group)
        totals = [Variable(typed(0.0, f32)) for _ in channels]
        for tap in self._taps(x, y, channels):
            for total, value, channel in zip(totals, tap.values, channels, strict=True):
                at = tap.number * round_up(self.source.channels, GROUP) + channel
                weight = _WEIGHTS[(at // 4).value][(at % 4).value]
                total.value = select(tap.exists, fma(value, weight, total.value), total.value)
        return [total.value for total in totals]


@dataclass(frozen=True, kw_only=True)
class Pooling(_Filter):
    accumulator: Accumulator
    counted_padding: tuple[int, ...] | None
    """The padding of both ends together, for y and x, if a mean counts it."""

    def sums(self, output: Output, x: Index, y: Index, group: Index) -> Sequence[Value]:
        width, height, _ = self.source.extent()
        channels = output.channels(group)
        totals, count = [self.accumulator.start() for _ in channels], Variable(typed(0.0, f32))
        for tap in self._taps(x, y, channels):
            for total, value in zip(totals, tap.values, strict=True):
                self.accumulator.add(total, value, tap.exists)
            counts = tap.exists
            if padding := self.counted_padding:
                counts = (tap.padded_x < width + padding[1]) & (tap.padded_y < height + padding[0])
            count.value += select(counts, 1.0, 0.0)
        return [self.accumulator.result(total, count.value) for total in totals]
