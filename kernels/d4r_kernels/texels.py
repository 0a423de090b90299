"""Images of up to four channels, which kernels read and write a whole pixel at a time."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate
from operator import add
from typing import Any

import numpy as np
from numpy.typing import NDArray

from d4r_kernels.fields import Site
from d4r_kernels.index import Index, round_up
from d4r_kernels.rounding import LARGEST_F16, lanes
from d4r_kernels.tensors import OVERFLOW, SIZES, WHOLE_BITS, Tensor, mix, rounded_code
from d4r_shaders import (
    Buffer,
    Value,
    clamp,
    f32,
    i32,
    maximum,
    minimum,
    pack_half,
    select,
    typed,
    u32,
    u32x2,
    u32x4,
    unpack_half,
    vector,
    when,
)

_FIELD_BITS = {"unorm8": (8,) * 4, "snorm8": (8,) * 4, "unorm10": (10, 10, 10, 2), "unorm11": (11, 11, 10)}
"""Normalised integers share one word, the first channel in the low bits."""


@dataclass(frozen=True, kw_only=True)
class Texels(Tensor):
    storage: str
    """f32, f16, or one of the normalised integers."""
    pool: str | None = None
    """A buffer that it shares with others, since a kernel has only eight bindings."""
    writable: bool = False
    """Whether this kernel writes to its buffer."""
    reports_overflow: bool = False
    """Whether storing a value beyond the range of f16 sets the flag in OVERFLOW."""

    @property
    def pixel_bytes(self) -> int:
        if self.storage in _FIELD_BITS:
            return 4
        return round_up((4 if self.channels == 3 else self.channels) * (2 if self.storage == "f16" else 4), 4)

    @property
    def element(self) -> str:
        return {"f16": "float16", "f32": "float32"}.get(self.storage, "uint32")

    @property
    def binding(self) -> str:
        return self.pool or super().binding

    @property
    def _fields(self) -> list[tuple[int, int, int]]:
        """Each channel's first bit, number of bits, and code for 1.0."""
        widths = _FIELD_BITS[self.storage][: self.channels]
        sign = self.storage == "snorm8"
        starts = accumulate(widths, initial=0)
        return [(start, bits, (1 << bits - sign) - 1) for start, bits in zip(starts, widths, strict=False)]

    # On the host

    def decode(self, stored: NDArray[Any]) -> NDArray[np.float32]:
        if self.storage not in _FIELD_BITS:
            return super().decode(stored)
        starts, bits, ones = np.array(self._fields).T
        codes = stored >> starts & (1 << bits) - 1
        values: NDArray[np.float32] = (np.where(codes > ones, codes - (1 << bits), codes) / ones).astype("f4")
        return values

    def encode(self, values: NDArray[Any]) -> NDArray[Any]:
        if self.storage not in _FIELD_BITS:
            return super().encode(values)
        starts, bits, ones = np.array(self._fields).T
        codes = np.rint(np.nan_to_num(values).clip(-(self.storage == "snorm8"), 1) * ones).astype(np.int64)
        words: NDArray[Any] = ((codes & (1 << bits) - 1) << starts).sum(axis=2, keepdims=True)
        return words.astype(np.uint32)

    # In a kernel

    def _compute(self, site: Site) -> Value:
        texel = self.load(site.x.at_most(self.extent()[0] - 1).value, site.y.value)
        return texel if self.channels == 1 else texel[site.channel.at_most(self.channels - 1).value]

    def _locate(self, pixel: Value) -> tuple[Buffer, list[Value]]:
        """Its own buffer is one of whole pixels. A pool is one of words."""
        words = self.pixel_bytes // 4
        if self.pool is None:
            element = {1: u32, 2: u32x2, 4: u32x4}[words]
            return Buffer(self.binding, element, writable=self.writable), [pixel]
        first = SIZES[self.slot][3] + pixel * words
        return Buffer(self.pool, u32, writable=self.writable), [first + step for step in range(words)]

    def _words(self, pixel: Value) -> list[Value]:
        buffer, places = self._locate(pixel)
        return [word for place in places for word in lanes(buffer[place])]

    def load_words(self, x: Value | int, y: Value | int) -> list[Value]:
        return self._words(self.extent()[2] * y + x)

    def load_from(self, corner: Value, steps: Iterable[tuple[int, int]]) -> list[Value]:
        """The pixels so far right of a corner and below it, which must exist. A row shares one address."""
        return [self._scaled(self._unscaled(words)) for words in self._words_from(corner, steps)]

    def load_clamped_from(self, corner: Value, steps: Iterable[tuple[int, int]]) -> list[Value]:
        """The same for a signed corner, with the edge repeated."""
        return [self.load(*self.inside(corner + vector(typed(x, i32), y))) for x, y in steps]

    def _words_from(self, corner: Value, steps: Iterable[tuple[int, int]]) -> list[list[Value]]:
        pitch = self.extent()[2]
        first = pitch * corner[1].to(u32) + corner[0].to(u32)
        return [self._words(first + pitch * down + right) for right, down in steps]

    def store_words(self, x: Value | int, y: Value | int, words: Sequence[Value]) -> None:
        buffer, places = self._locate(self.extent()[2] * y + x)
        for place, content in zip(
            places, words if len(places) == len(words) else [vector(*words)], strict=True
        ):
            buffer[place] = content

    def load(self, x: Value | int, y: Value | int) -> Value:
        """A pixel that exists: a vector of its channels, or a scalar if it has one."""
        return self._scaled(self._unscaled(self.load_words(x, y)))

    def _unscaled(self, words: list[Value]) -> Value:
        """An integer code stays in its place in the word. A signed one moves to the top."""
        if self.storage == "f32":
            values = [word.bits_as(f32) for word in words]
        elif self.storage == "f16":
            values = [value for word in words for value in unpack_half(word)]
        elif self.storage == "snorm8":
            tops = (words[0] << 24 - start & 0xFF000000 for start, _, _ in self._fields)
            values = [top.bits_as(i32).to(f32) for top in tops]
        else:
            values = [(words[0] & one << start).to(f32) for start, _, one in self._fields]
        return values[0] if self.channels == 1 else vector(*values[: self.channels])

    def _scaled(self, unscaled: Value) -> Value:
        if self.storage not in _FIELD_BITS:
            return unscaled
        units = [2.0 ** -(24 if self.storage == "snorm8" else start) / one for start, _, one in self._fields]
        return unscaled * (units[0] if self.channels == 1 else vector(*units))

    def store(self, x: Value | int, y: Value | int, texel: Value, *, is_small: bool = False) -> None:
        """Finite values. They are rounded to the nearest, and saturate. `is_small` promises f16's range."""
        if self.reports_overflow:
            with when(reduce(maximum, map(abs, lanes(texel))) > LARGEST_F16):
                OVERFLOW[0] = 1
        if self.storage in _FIELD_BITS:
            words = [self._codes(lanes(texel))]
        else:
            saturates = self.storage == "f16" and not is_small
            values = lanes(clamp(texel, -LARGEST_F16, LARGEST_F16) if saturates else texel)
            values += [typed(0.0, f32)] * (self.pixel_elements - self.channels)
            if self.storage == "f16":
                words = [pack_half(*values[at : at + 2]) for at in range(0, len(values), 2)]
            else:
                words = [value.bits_as(u32) for value in values]
        self.store_words(x, y, words)

    def write_run(self, x: Index, y: Index, pixels: Sequence[Value]) -> None:
        for step, texel in enumerate(pixels):
            with when((x + step).value < self.extent()[0]):
                self.store((x + step).value, y.value, texel)

    def _codes(self, values: list[Value]) -> Value:
        """Halves round away from zero."""
        fields, word = list(zip(values, self._fields, strict=True)), typed(0, u32)
        if self.storage != "snorm8":
            codes = (rounded_code(value, bits) << start for value, (start, bits, _) in fields)
            return reduce(add, codes) - sum(WHOLE_BITS << start for start, _, _ in self._fields) % (1 << 32)
        for value, (start, bits, one) in fields:
            scaled = clamp(value, -1.0, 1.0) * float(one)
            code = (scaled + select(scaled < 0.0, -0.5, 0.5)).to(i32).to(u32) & (1 << bits) - 1
            word = code << start | word
        return word

    def size(self) -> Value:
        """Width and height, as floats."""
        return vector(*self.extent()[:2]).to(f32)

    def inside(self, place: Value) -> Value:
        """The nearest place in the image to a pair of signed coordinates."""
        return clamp(place, 0, vector(*self.extent()[:2]).to(i32) - 1).to(u32)

    def bilinear(self, position: Value) -> Value:
        """At a finite position in its own pixels, whose centres lie at halves. The edge is clamped.

        The image must be at least 2×2.
        """
        centred = clamp(position - 0.5, 0.0, self.size() - 1.0)
        corner = minimum(centred.to(u32), vector(*self.extent()[:2]) - 2)
        across, down = centred - corner.to(f32)
        a, b, c, d = map(self._unscaled, self._words_from(corner, [(0, 0), (1, 0), (0, 1), (1, 1)]))
        return self._scaled(mix(mix(a, b, across), mix(c, d, across), down))
