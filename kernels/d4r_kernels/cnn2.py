"""CNN2. With 12 channels in and 4 out, matrix tiles would be mostly padding, so threads do the sums."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import product
from typing import ClassVar, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from d4r_kernels.elementwise import FUNCTIONS
from d4r_kernels.fields import CONSTANTS
from d4r_kernels.index import Index, ceil_div
from d4r_kernels.schedule import Grid, Schedule
from d4r_kernels.tensors import RUN, Anchor, Picture, Tensor, mix
from d4r_kernels.texels import Texels
from d4r_kernels.trigonometry import sine_and_cosine
from d4r_shaders import (
    Buffer,
    Kernel,
    Shared,
    Uniforms,
    Value,
    Variable,
    barrier,
    boolean,
    clamp,
    f32,
    f32x4,
    floor,
    fma,
    i32,
    kernel,
    local_index,
    loop,
    minimum,
    opaque,
    select,
    typed,
    u32,
    u32x4,
    vector,
    when,
    workgroup_id,
)
from d4r_shaders.ir import UNIFORM_VECTORS

_ACROSS, _DOWN = 32, 4
_THREADS = _ACROSS * _DOWN
_WAVE_RADIANS = {"u": 10.0, "v": 20.0}
_ACTIVATIONS = {
    "clamp": lambda x: clamp(x, 0.0, 1.0),
    "sigmoid": FUNCTIONS["sigmoid"],
    "relu": FUNCTIONS["relu"],
}


_Place = TypeVar("_Place", int, Value)


def _spaced(pixel: _Place) -> _Place:
    """A gap after every eighth pixel keeps neighbouring runs in different banks of workgroup memory."""
    return pixel + pixel // 8


def _padded(channels: Iterable[Value]) -> Value:
    given = list(channels)
    return vector(*given, *[0.0] * (4 - len(given)))


@dataclass(frozen=True, kw_only=True)
class _InColumns(Schedule):
    """A thread takes a short column of pixels, so that neighbouring threads read and write side by side."""

    result: Picture | Texels
    anchor: Anchor
    rows: int = 4

    @property
    def height(self) -> int:
        return _DOWN * self.rows

    @property
    def swap_length(self) -> int:
        """The vectors of workgroup memory that `store` needs."""
        return 0 if isinstance(self.result, Texels) else _spaced(_ACROSS * self.height)

    def grid(self, width: int, height: int) -> Grid:
        return ceil_div(width, _ACROSS), ceil_div(height, self.height), 1

    def corner(self) -> Value:
        return vector(workgroup_id()[0] * _ACROSS, workgroup_id()[1] * self.height)

    def within(self) -> Value:
        """Return the place of the thread's first pixel among the workgroup's."""
        return vector(local_index() % _ACROSS, local_index() // _ACROSS * self.rows)

    def top(self) -> Value:
        """Return the thread's first pixel. It may lie outside."""
        return self.corner() + self.within()

    def nearest(self, row: int) -> list[Index]:
        """Return the pixel that exists and is nearest to one of the thread's."""
        return list(map(Index, minimum(self.top() + vector(0, row), vector(*self.result.extent()[:2]) - 1)))

    def store(self, column: list[Value], scratch: Shared) -> None:
        (x, top), (width, height, _), result = self.top(), self.result.extent(), self.result
        if isinstance(result, Texels):
            for row, pixel in enumerate(column):
                with when((x < width) & (top + row < height)):
                    result.store(x, top + row, pixel)
            return
        # A picture is stored in whole words, for which threads swap their columns for runs.
        first = _spaced(self.within()[1] * _ACROSS + self.within()[0])
        for row, pixel in enumerate(column):
            scratch[first + _spaced(row * _ACROSS)] = _padded(pixel)
        barrier()
        for at in loop(_ACROSS * self.height, start=local_index() * RUN, step=_THREADS * RUN):
            left = Index(workgroup_id()[0]) * _ACROSS + Index(at % _ACROSS // RUN) * RUN
            y = self.corner()[1] + at // _ACROSS
            with when((left.value < width) & (y < height)):
                run = [scratch[_spaced(at) + step] for step in range(RUN)]
                result.write(left, Index(y), [each[lane] for each in run for lane in range(result.channels)])


@dataclass(frozen=True, kw_only=True)
class GatherCnn2Inputs(_InColumns):
    """Colour at a mip level, and depth, as one image that the layers read with a single load."""

    color: Tensor
    depth: Tensor | None
    """Without it, depth is 1."""
    mip_level: int

    def trace(self) -> Kernel:
        @kernel(self.target, workgroup_size=_THREADS)
        def gather_cnn2_inputs() -> None:
            blocks = (
                _Blocks(self.color, self.anchor, self.corner(), self.height, 1 << self.mip_level)
                if self.mip_level
                else None
            )
            column = []
            for row in range(self.rows):
                x, y = self.nearest(row)
                colour = blocks.enlarged(x, y) if blocks else self.color.channels_at(x, y)
                column.append(vector(*colour, *(self.depth.channels_at(x, y) if self.depth else [1.0])))
            self.store(column, Shared("scratch", f32x4, self.swap_length))

        return gather_cnn2_inputs


class _Blocks:
    """The means of the whole picture's blocks round a workgroup's pixels, in workgroup memory."""

    def __init__(self, color: Tensor, anchor: Anchor, corner: Value, height: int, side: int) -> None:
        self._side, self._across, down = side, _ACROSS // side + 2, height // side + 2
        self._anchor = anchor
        self._means = Shared("means", f32x4, self._across * down)
        self._first = floor(self._in_blocks(corner)).to(i32)
        last_block, last_pixel = (anchor.whole - 1) // side, vector(*color.extent()[:2]).to(i32) - 1
        for item in loop(self._across * down, start=local_index(), step=_THREADS):
            block = clamp(
                self._first + vector(item % self._across, item // self._across).to(i32), 0, last_block.to(i32)
            )
            total = Variable(vector(0.0, 0.0, 0.0))
            for step in loop(side * side):
                place = block * side + vector(step % side, step // side).to(i32) - anchor.origin.to(i32)
                total.value += vector(*color.channels_at(*map(Index, clamp(place, 0, last_pixel).to(u32))))
            self._means[item] = vector(*(total.value * (1 / side**2)), 0.0)
        barrier()

    def _in_blocks(self, place: Value) -> Value:
        """Blocks have their centres at whole numbers."""
        return fma((place + self._anchor.origin).to(f32) + 0.5, 1 / self._side, -0.5)

    def enlarged(self, x: Index, y: Index) -> list[Value]:
        position = self._in_blocks(vector(x.value, y.value))
        (column, row), (across, down) = (
            (floor(position).to(i32) - self._first).to(u32),
            position - floor(position),
        )
        starts = (row * self._across + column + step for step in (0, self._across))
        upper, lower = (mix(self._means[at], self._means[at + 1], across) for at in starts)
        return list(mix(upper, lower, down))[:3]


class Image(NamedTuple):
    """Up to four of a layer's inputs: the first channels of some tensors that lie side by side."""

    tensors: tuple[Tensor, ...]
    channels: int

    def at(self, x: Value, y: Value) -> list[Value]:
        values = [value for tensor in self.tensors for value in tensor.channels_at(Index(x), Index(y))]
        return values[: self.channels]


@dataclass(frozen=True, kw_only=True)
class ConvolveCnn2(_InColumns):
    """A workgroup stages each image in turn, with its border, and its threads add that to their sums.

    u, v, the wave and 1 each depend on a column or a row alone. So a pixel's sums start from a term for its
    column and one for its row, which the workgroup works out once.
    """

    images: tuple[Image, ...]
    """The layer before, and the colour and depth."""
    original: Tensor | None
    """What the colour is blended with."""
    size: int
    activation: str
    wave: str
    border: str
    unrolled: int
    """Rows of the kernel that share the pixels they stage: all of them, or one."""

    choices: ClassVar[Mapping[str, Sequence[int]]] = {"rows": (3, 4, 6, 8)}

    @property
    def fits(self) -> bool:
        return 16 * self._scratch_length <= self.target.workgroup_memory

    def variants(self) -> Iterator["ConvolveCnn2"]:
        """Itself, if that fits and compiles in good time, and then the form that needs the least of all."""
        if self.fits and not self.target.software:
            yield self
        yield replace(self, unrolled=1)

    @property
    def _staged(self) -> tuple[int, int]:
        """The columns and rows of an image that a workgroup holds at once."""
        return _ACROSS + self.size - 1, self.height + self.unrolled - 1

    @property
    def _terms(self) -> int:
        """A set of terms has one for each of the workgroup's columns, and then one for each row."""
        return _ACROSS + self.height

    @property
    def _scratch_length(self) -> int:
        return max((self.size + 1) * self._terms, math.prod(self._staged), self.swap_length)

    def data(self, weight: NDArray[np.float32], blend: float) -> dict[str, bytes]:
        """Fill its buffers. `weight` is [output][input][y][x], for the images' channels and the static four.

        `weights` has a vector of the four outputs for each [x][y][channel]. `constants` has the blend, and
        then such a vector for each [set of terms][axis][tap along it][u or v, the wave, 1].
        """
        taps = weight.transpose(2, 3, 1, 0)
        u, v, wave, one = np.moveaxis(taps[:, :, -4:], 2, 0)
        of_columns = np.stack([u, wave * (self.wave == "u"), one], axis=2)
        of_rows = np.stack([v, wave * (self.wave == "v"), np.zeros_like(one)], axis=2).swapaxes(0, 1)
        lines = np.stack([of_columns, of_rows], axis=1)
        constants = np.concatenate([np.full(4, blend), lines.sum(axis=0), lines], axis=None, dtype="<f4")
        return {"weights": taps[:, :, :-4].swapaxes(0, 1).tobytes(), "constants": constants.tobytes()}

    def trace(self) -> Kernel:
        @kernel(self.target, workgroup_size=_THREADS)
        def convolve_cnn2() -> None:
            scratch = Shared("scratch", f32x4, self._scratch_length)
            self._write_terms(scratch)
            barrier()
            sums = self._static_sums(scratch)
            barrier()
            for dy in map(Index, loop(self.size)) if self.unrolled < self.size else [Index()]:
                for number, image in enumerate(self.images):
                    self._stage(scratch, image, dy)
                    barrier()
                    self._accumulate(sums, scratch, number, dy)
                    barrier()
            self.store([self._finished(held.value, row) for row, held in enumerate(sums)], scratch)

        return convolve_cnn2

    def _locate(self, shifted: Value, length: Value) -> tuple[Value, Value]:
        """For a column or row that counts from the border's start, return one to read, and if it counts."""
        wanted = shifted - self.size // 2
        if self.border == "zero":
            return minimum(wanted, length - 1), wanted < length
        return clamp(wanted.to(i32), 0, (length - 1).to(i32)).to(u32), typed(True, boolean)

    def _lines_to_check(self) -> Value:
        """Count the kernel's lines if any of the workgroup's pixels sees a zero border, and else give 0."""
        (left, top), (width, height, _), margin = self.corner(), self.result.extent(), self.size // 2
        is_near = (left + (_ACROSS + margin) > width) | (top + (self.height + margin) > height)
        return select(is_near | (minimum(left, top) < margin), self.size if self.border == "zero" else 0, 0)

    def _write_terms(self, terms: Shared) -> None:
        """The first set is summed over the whole kernel. Each further one has just one of its lines."""
        for item in loop((self._lines_to_check() + 1) * self._terms, start=local_index(), step=_THREADS):
            is_column = item % self._terms < _ACROSS
            first, length, origin, whole = (
                select(is_column, *pair)
                for pair in (
                    self.corner() - vector(0, _ACROSS),
                    self.result.extent()[:2],
                    self.anchor.origin,
                    self.anchor.whole,
                )
            )
            start = (item // self._terms * 2 + select(is_column, 0, 1)) * (3 * self.size) + 1
            total = Variable(typed(0.0, f32x4))
            for tap in loop(opaque(self.size)):  # Unrolled, it would take more registers than all the rest.
                place, counts = self._locate(first + item % self._terms + tap, length)
                share = (place + origin).to(f32) / whole.to(f32)
                wave = sine_and_cosine(share * _WAVE_RADIANS[self.wave])[0]
                of_share, of_wave, of_one = (CONSTANTS[start + 3 * tap + each] for each in range(3))
                term = fma(of_share, share, fma(of_wave, wave, of_one))
                total.value = fma(term, select(counts, 1.0, 0.0), total.value)
            terms[item] = total.value

    def _static_sums(self, terms: Shared) -> list[Variable[Value]]:
        """A column's term loses the kernel's rows that lie in a zero border, and a row's term the columns.

        Other pixels lose exactly 0, so it does not matter which workgroup or tile a pixel falls to.
        """
        (column, top), (x, y), (width, height, _) = self.within(), self.top(), self.result.extent()

        def read(start: Value | int) -> tuple[Value, list[Value]]:
            return terms[column + start], [terms[top + start + (_ACROSS + row)] for row in range(self.rows)]

        of_column, of_rows = read(0)
        sums = [Variable(of_column + each) for each in of_rows]
        for line in loop(self._lines_to_check()):
            of_column, of_rows = read((line + 1) * self._terms)
            across = select(self._locate(x + line, width)[1], 0.0, -1.0)
            for row, (held, of_row) in enumerate(zip(sums, of_rows, strict=True)):
                down = select(self._locate(y + line + row, height)[1], 0.0, -1.0)
                held.value = fma(of_column, down, fma(of_row, across, held.value))
        return sums

    def _stage(self, staged: Shared, image: Image, dy: Index) -> None:
        """A thread keeps to one column. It asks for all its pixels before it waits for the first."""
        (left, top), (width, height, _), (columns, rows) = self.corner(), self.result.extent(), self._staged
        at_once, first = _THREADS // columns, local_index() // columns
        x, x_counts = self._locate(left + local_index() % columns, width)
        with when(first < at_once):
            pixels = {}
            for row in range(0, rows, at_once):
                y, y_counts = self._locate(top + first + (dy + row).value, height)
                pixels[row] = _padded(select(x_counts & y_counts, value, 0.0) for value in image.at(x, y))
            for row, pixel in pixels.items():
                with when(first < rows - row) if row + at_once > rows else nullcontext():
                    staged[local_index() + row * columns] = pixel

    def _accumulate(self, sums: list[Variable[Value]], staged: Shared, number: int, dy: Index) -> None:
        (column, top), columns = self.within(), self._staged[0]
        counts = [image.channels for image in self.images]
        are_uniforms = self.size**2 * sum(counts) <= UNIFORM_VECTORS
        for dx in loop(self.size):
            start = top * columns + column + dx
            pixels = [staged[start + row * columns] for row in range(self.rows + self.unrolled - 1)]
            for step, channel in product(range(self.unrolled), range(counts[number])):
                tap = Index(dx) * self.size + dy + step
                at = (tap * sum(counts) + sum(counts[:number]) + channel).value
                weight = (Uniforms("weights") if are_uniforms else Buffer("weights", u32x4))[at].bits_as(f32)
                for held, pixel in zip(sums, pixels[step:], strict=False):
                    held.value = fma(weight, pixel[channel], held.value)

    def _finished(self, total: Value, row: int) -> Value:
        values = [_ACTIVATIONS[self.activation](each) for each in list(total)[: self.result.channels]]
        if self.original:
            amount, before = CONSTANTS[0][0], self.original.channels_at(*self.nearest(row))
            values[:3] = (
                fma(old, 1.0 - amount, new * amount) for old, new in zip(before, values[:3], strict=False)
            )
        return vector(*values)
