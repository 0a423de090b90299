"""Tensors in device memory. All are channels-last, with no border: kernels test their own bounds."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from operator import mul
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from d4r_kernels.fields import Field, Site
from d4r_kernels.index import Index, ceil_div, round_up
from d4r_shaders import (
    Buffer,
    Uniforms,
    Value,
    clamp,
    f32,
    fma,
    minimum,
    pack_half,
    select,
    typed,
    u32,
    u32x4,
    unpack_half,
    vector,
)

SIZES = Uniforms("sizes")
"""Entry 0 is the launch's grid. Entry `slot` is that tensor's width, height and row pitch, in pixels,
and where it starts in its buffer, in words."""

OVERFLOW = Buffer("overflow", u32, writable=True)
"""Its first word starts each frame as 0."""

GROUP = 8
"""Features are read and written this many channels at a time."""

RUN = 4
"""So many neighbouring pixels of any picture fill whole words."""

Sample = Literal["uint8", "uint16", "float32"]
_SAMPLE_BITS = {"uint8": 8, "uint16": 16, "float32": 32}
_WHOLE, WHOLE_BITS = 2.0**23, 0x4B000000
"""Floats from here on are whole numbers, which their low bits count."""


@dataclass(frozen=True)
class Extent:
    """The size of a tensor that is never stored."""

    slot: int

    def extent(self) -> tuple[Value, Value]:
        return SIZES[self.slot][0], SIZES[self.slot][1]


@dataclass(frozen=True)
class Anchor:
    """Where the part of a tensor that a launch covers lies in the whole tensor. Pairs are x, y."""

    slot: int

    @property
    def origin(self) -> Value:
        """The origin wraps below 0 where the picture does."""
        return vector(SIZES[self.slot][0], SIZES[self.slot][1])

    @property
    def whole(self) -> Value:
        return vector(SIZES[self.slot][2], SIZES[self.slot][3])


@dataclass(frozen=True, kw_only=True)
class Tensor(Field, ABC):
    channels: int
    row_multiple: int = 1
    """Rows are padded to a multiple of this many pixels."""
    slot: int = 0
    """This is its number within one kernel, from 1."""

    @property
    @abstractmethod
    def pixel_bytes(self) -> int: ...

    @property
    @abstractmethod
    def element(self) -> str:
        """This is NumPy's name for the type of its values."""

    @property
    def pixel_elements(self) -> int:
        return self.pixel_bytes // np.dtype(self.element).itemsize

    @property
    def binding(self) -> str:
        return f"tensor{self.slot}"

    def pitch(self, width: int) -> int:
        return round_up(width, self.row_multiple)

    def bytes(self, width: int, height: int) -> int:
        return round_up(self.pitch(width) * height * self.pixel_bytes, 16)

    def decode(self, stored: NDArray[Any]) -> NDArray[np.float32]:
        """Turn H×W×N elements, padding included, into its H×W×C values."""
        return stored[..., : self.channels].astype(np.float32)

    def encode(self, values: NDArray[Any]) -> NDArray[Any]:
        with np.errstate(over="ignore"):
            return np.pad(
                values.astype(self.element), ((0, 0), (0, 0), (0, self.pixel_elements - self.channels))
            )

    def extent(self) -> tuple[Value, Value, Value]:
        width, height, pitch, _ = SIZES[self.slot]
        return width, height, pitch

    def size(self) -> Value:
        return vector(*self.extent()[:2])

    def pixel(self, x: Index, y: Index) -> Index:
        return Index(y.value * self.extent()[2] + x.value)

    def _pixel_inside(self, site: Site) -> Index:
        return self.pixel(site.x.at_most(self.extent()[0] - 1), site.y)

    def channels_at(self, x: Index, y: Index) -> list[Value]:
        return [self.at(Site(x, y, Index.of(channel))) for channel in range(self.channels)]

    def between(self, corner: Value, fraction: Value, is_wanted: Value) -> list[Value]:
        """Mix a pixel bilinearly with those right of it and below, or give 0. An edge has no fraction."""
        x, y = map(Index, corner)
        rows = [
            (self.channels_at(x, row), self.channels_at(x + 1, row))
            for row in (y, (y + 1).at_most(self.extent()[1] - 1))
        ]
        upper, lower = ([mix(a, b, fraction[0]) for a, b in zip(*row, strict=True)] for row in rows)
        return [select(is_wanted, mix(a, b, fraction[1]), 0.0) for a, b in zip(upper, lower, strict=True)]

    def group(self, x: Index, y: Index, group: Index) -> list[Value]:
        """Read channels `GROUP · group` onward of a pixel that exists, with zeros past the last one."""
        channels = [group * GROUP + lane for lane in range(GROUP)]
        return [zero_past_end(self, Site(x, y, channel), self.channels) for channel in channels]

    def packed_group(self, x: Index, y: Index, group: Index) -> Value:
        """Read a group as one vector of f16."""
        return pack_group(self.group(x, y, group))


def mix(a: Value, b: Value, share: Value) -> Value:
    return fma(b - a, share, a)


def zero_past_end(field: Field, site: Site, channels: int) -> Value:
    """Read a site whose channel lies in a group that exists, or zero if the channel does not."""
    value = field.at(site)
    if site.channel.offset % GROUP < (channels % GROUP or GROUP):
        return value
    return select(site.channel.value < channels, value, 0.0)


def pack_group(values: Sequence[Value]) -> Value:
    return vector(*(pack_half(*values[at : at + 2]) for at in range(0, GROUP, 2)))


@dataclass(frozen=True, kw_only=True)
class Features(Tensor):
    """What passes between kernels: f16 or f32, with each pixel padded to `depth` channels.

    Padding that shares a group with real channels is finite, so zero weights cancel it. Other padding
    may hold anything.
    """

    depth: int
    half: bool

    @property
    def pixel_bytes(self) -> int:
        return self.depth * (2 if self.half else 4)

    @property
    def element(self) -> str:
        return "float16" if self.half else "float32"

    @property
    def pixel_vectors(self) -> int:
        return self.pixel_bytes // 16

    @property
    def vector_channels(self) -> int:
        return 8 if self.half else 4

    def buffer(self, *, writable: bool = False) -> Buffer:
        return Buffer(self.binding, u32x4, writable=writable)

    def address(self, pixel: Index, channel: Index) -> Index:
        return pixel * self.pixel_vectors + channel // self.vector_channels

    def _lane(self, words: Value, channel: Index) -> Value:
        if self.half:
            return unpack_half(words[(channel // 2 % 4).value])[(channel % 2).value]
        return words[(channel % 4).value].bits_as(f32)

    def _compute(self, site: Site) -> Value:
        within = (site.channel // self.vector_channels).at_most(self.pixel_vectors - 1)
        words = self.buffer()[(self._pixel_inside(site) * self.pixel_vectors + within).value]
        return self._lane(words, site.channel)

    def group(self, x: Index, y: Index, group: Index) -> list[Value]:
        pixel = self.pixel(x, y)
        channels = [group * GROUP + lane for lane in range(GROUP)]
        return [self._lane(self.buffer()[self.address(pixel, each).value], each) for each in channels]

    def packed_group(self, x: Index, y: Index, group: Index) -> Value:
        if not self.half:
            return super().packed_group(x, y, group)
        return self.buffer()[self.address(self.pixel(x, y), group * GROUP).value]

    def write(self, x: Index, y: Index, group: Index, values: Sequence[Value]) -> None:
        first = self.address(self.pixel(x, y), group * GROUP)
        if self.half:
            vectors = [pack_group(values)]
        else:
            vectors = [vector(*values[at : at + 4]).bits_as(u32) for at in (0, 4)]
        for step, words in enumerate(vectors):
            self.buffer(writable=True)[(first + step).value] = words

    def write_value(self, x: Index, y: Index, channel: Index, value: Value) -> None:
        """Store one f32. A kernel that does this may not store groups too."""
        assert not self.half
        Buffer(self.binding, f32, writable=True)[(self.pixel(x, y) * self.depth + channel).value] = value


@dataclass(frozen=True, kw_only=True)
class Picture(Tensor):
    """A network's input or output, laid out as the host's array is. Integers stand for 0..1."""

    sample: Sample
    slack: int = 0
    """So many bytes follow the last pixel. Reads of whole words may reach them, and do not use them."""

    def bytes(self, width: int, height: int) -> int:
        return super().bytes(width, height) + self.slack

    @property
    def element(self) -> str:
        return self.sample

    @property
    def bits(self) -> int:
        return _SAMPLE_BITS[self.sample]

    @property
    def pixel_bytes(self) -> int:
        return self.channels * self.bits // 8

    def _compute(self, site: Site) -> Value:
        per_word, largest = 32 // self.bits, (1 << self.bits) - 1
        at = self._pixel_inside(site) * self.channels + site.channel.at_most(self.channels - 1)
        word = Buffer(self.binding, u32)[(at // per_word).value]
        if self.sample == "float32":
            return word.bits_as(f32)
        return ((word >> (at % per_word * self.bits).value) & largest).to(f32) * (1 / largest)

    def _sample(self, words: Sequence[Value], at: int) -> tuple[Value, float]:
        """Return a sample of some words, and the factor that brings it to 0..1. It is not shifted."""
        word, place = divmod(at * self.bits, 32)
        largest = (1 << self.bits) - 1
        if place + self.bits == 32:
            return (words[word] >> place).to(f32), 1 / largest
        return (words[word] & largest << place).to(f32), 1 / (largest << place)

    def _words_at(self, x: Value, y: Value, pixels: int) -> list[Value]:
        """Read the words of some pixels at once, shifted to start on a whole one. All rows need one shift."""
        start = x * self.pixel_bytes
        first, shift = y * (self.extent()[2] // RUN * self.pixel_bytes) + start // 4, start % 4 * 8
        raise_by = typed(2, u32) << 31 - shift  # For no shift it wraps round to 0.
        count = ceil_div(pixels * self.pixel_bytes, 4) + 1
        read = [Buffer(self.binding, u32)[first + at] for at in range(count)]
        return [high * raise_by + (low >> shift) for low, high in pairwise(read)]

    def channels_at(self, x: Index, y: Index) -> list[Value]:
        step = (x % RUN).known
        if self.sample == "float32" or self.row_multiple % RUN or (step is None and not self.slack):
            return super().channels_at(x, y)
        if step is None:
            step, read = 0, self._words_at(x.at_most(self.extent()[0] - 1).value, y.value, 1)
        else:  # The whole run is read, which its other pixels then find at hand.
            words = RUN * self.pixel_bytes // 4
            first = (y.value * (self.extent()[2] // RUN) + (x // RUN).value) * words
            read = [Buffer(self.binding, u32)[first + at] for at in range(words)]
        return [mul(*self._sample(read, step * self.channels + channel)) for channel in range(self.channels)]

    def between(self, corner: Value, fraction: Value, is_wanted: Value) -> list[Value]:
        if self.sample == "float32" or not self.slack or self.row_multiple % RUN:
            return super().between(corner, fraction, is_wanted)
        x, top = corner
        rows = [self._words_at(x, y, 2) for y in (top, minimum(top + 1, self.extent()[1] - 1))]
        values = []
        for channel in range(self.channels):
            mixed = []
            for words in rows:
                (left, unit), (right, right_unit) = (
                    self._sample(words, channel + at) for at in (0, self.channels)
                )
                mixed.append(fma(fma(right, right_unit / unit, -left), fraction[0], left))
            values.append(mix(mixed[0], mixed[1], fraction[1]) * select(is_wanted, unit, 0.0))
        return values

    def write_run(self, x: Index, y: Index, pixels: Sequence[Value]) -> None:
        self.write(x, y, [value for pixel in pixels for value in pixel])

    def write(self, x: Index, y: Index, values: Sequence[Value]) -> None:
        """Store samples from pixel x onward. They must fill whole words, for WGSL stores nothing smaller."""
        per_word = 32 // self.bits
        first = self.pixel(x, y) * self.channels // per_word
        for step in range(len(values) // per_word):
            word, *others = map(self._code, values[step * per_word : (step + 1) * per_word])
            for place, code in enumerate(others, start=1):
                word += code * (1 << place * self.bits)
            if self.sample != "float32":  # Each code came with the bits of its power of two.
                word -= sum(WHOLE_BITS << place * self.bits for place in range(per_word)) % (1 << 32)
            Buffer(self.binding, u32, writable=True)[(first + step).value] = word

    def _code(self, value: Value) -> Value:
        return value.bits_as(u32) if self.sample == "float32" else rounded_code(value, self.bits)


def rounded_code(value: Value, bits: int) -> Value:
    """Clamp and round a value on the 0..1 scale. The low bits hold the code, and the rest `WHOLE_BITS`."""
    return fma(clamp(value, 0.0, 1.0), float((1 << bits) - 1), _WHOLE).bits_as(u32)
