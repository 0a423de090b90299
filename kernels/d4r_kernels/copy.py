"""Copies a region of one array into another, which may have another layout and sample type."""

from dataclasses import dataclass

import numpy as np

from d4r_kernels.index import ceil_div
from d4r_kernels.schedule import Grid, Schedule
from d4r_kernels.tensors import SIZES, rounded_code
from d4r_shaders import (
    Buffer,
    Kernel,
    Value,
    f32,
    kernel,
    local_index,
    loop,
    minimum,
    pack_half,
    select,
    u32,
    unpack_half,
    workgroup_id,
)

_ACROSS, _DOWN = 64, 2
_SOURCE, _RESULT = Buffer("source", u32), Buffer("result", u32, writable=True)


def _bits(element: str) -> int:
    return 8 * np.dtype(element).itemsize


@dataclass(frozen=True)
class Copy(Schedule):
    """A thread makes a whole word of the result, and keeps those of its samples that lie outside the region.

    Its `sizes` count samples. After the launch's grid come:

    1. the region's x and y in the source, and the source's width and height;
    2. the source's first sample, and its strides along x, y and channels, which may wrap below 0;
    3. the region's x, y, width and height in the result;
    4. the result's first word, its pixels in a row, its channels, and how many of them the source has.

    The result's other channels become 1.
    """

    source: str
    result: str
    wraps: bool = False
    """If this is set, the source repeats beyond its right and bottom edges."""

    def grid(self, width: int, height: int) -> Grid:
        """Threads loop, so any grid would do."""
        across, down, _ = self.full_grid(width, height)
        return min(across, self.target.grid_size), min(down, self.target.grid_size), 1

    def full_grid(self, width: int, height: int) -> Grid:
        """Give each word a thread. The width counts the result's samples."""
        words = ceil_div(width * _bits(self.result), 32) + 1
        return ceil_div(words, _ACROSS), ceil_div(height, _DOWN), 1

    def trace(self) -> Kernel:
        bits = _bits(self.result)
        per_word = 32 // bits

        @kernel(self.target, workgroup_size=_ACROSS * _DOWN)
        def copy() -> None:
            across, down, _, _ = SIZES[0]
            left, top, width, height = SIZES[3]
            first_word, pitch, channels, _ = SIZES[4]
            first_row = workgroup_id()[1] * _DOWN + local_index() // _ACROSS
            for row in loop(height, start=first_row, step=down * _DOWN):
                begin = ((top + row) * pitch + left) * channels
                stop = (begin + width * channels + (per_word - 1)) // per_word
                start = begin // per_word + workgroup_id()[0] * _ACROSS + local_index() % _ACROSS
                for at in loop(stop, start=start, step=across * _ACROSS):
                    if per_word == 1:
                        x = (at - begin) // channels
                        _RESULT[first_word + at] = self._sample(x, row, at - begin - x * channels)
                        continue
                    # Two rows may share a word. Both of their threads then store the same value.
                    word, pixel = _RESULT[first_word + at], at * per_word // channels
                    channel, y = at * per_word - pixel * channels, pixel // pitch
                    x = pixel - y * pitch
                    for shift in range(0, 32, bits):
                        code = self._sample(
                            minimum(x - left, width - 1), minimum(y - top, height - 1), channel
                        )
                        changed = code << shift | word & (0xFFFFFFFF ^ (1 << bits) - 1 << shift)
                        word = select((x - left < width) & (y - top < height), changed, word)
                        channel = select(channel + 1 < channels, channel + 1, 0)
                        x = select(channel.equals(0), x + 1, x)
                        x, y = select(x < pitch, x, 0), select(x < pitch, y, y + 1)
                    _RESULT[first_word + at] = word

        return copy

    def _sample(self, x: Value, y: Value, channel: Value) -> Value:
        """Return the result's code for a place in the region."""
        left, top, width, height = SIZES[1]
        first, x_stride, y_stride, channel_stride = SIZES[2]
        channels, bits = SIZES[4][3], _bits(self.source)
        x, y = ((x + left) % width, (y + top) % height) if self.wraps else (x + left, y + top)
        at = first + x * x_stride + y * y_stride + minimum(channel, channels - 1) * channel_stride
        code = _SOURCE[at // (32 // bits)]
        if bits < 32:
            code = code >> at % (32 // bits) * bits & (1 << bits) - 1
        if self.source != self.result:
            code = self._converted(code)
        one = np.array(np.iinfo(self.result).max if self.result.startswith("u") else 1, self.result)
        return select(channel < channels, code, int(one.view(f"u{one.itemsize}")))

    def _converted(self, code: Value) -> Value:
        """Integers stand for 0..1."""
        if self.source.startswith("u"):
            value = code.to(f32) * (1 / np.iinfo(self.source).max)
        else:
            value = code.bits_as(f32) if self.source == "float32" else unpack_half(code)[0]
        if self.result == "float32":
            return value.bits_as(u32)
        bits = _bits(self.result)
        code = pack_half(value, value) if self.result == "float16" else rounded_code(value, bits)
        return code & (1 << bits) - 1
