"""CNN2. With 12 channels in and 4 out, matrix tiles would be mostly padding, so threads do the sums."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

from d4r_kernels.elementwise import FUNCTIONS
from d4r_kernels.frame import FRAME
from d4r_kernels.index import Index, ceil_div
from d4r_kernels.schedule import Grid, Schedule
from d4r_kernels.tensors import RUN, Picture, Tensor, mix
from d4r_kernels.texels import Texels
from d4r_kernels.trigonometry import sine_and_cosine
from d4r_shaders import (
    Buffer,
    Kernel,
    Shared,
    Value,
    Variable,
    barrier,
    clamp,
    f32,
    f32x4,
    floor,
    fma,
    i32,
    kernel,
    local_index,
    loop,
    maximum,
    minimum,
    select,
    typed,
    u32,
    vector,
    when,
    workgroup_id,
)

WEIGHTS = Buffer("weights", f32x4)
"""[y][x][input channel], a vector of the four outputs each; then one that starts with the blend amount."""

_THREADS = 128
_ACTIVATIONS = {
    "clamp": lambda x: clamp(x, 0.0, 1.0),
    "sigmoid": FUNCTIONS["sigmoid"],
    "relu": FUNCTIONS["relu"],
}


@dataclass(frozen=True, kw_only=True)
class GatherCnn2Inputs(Schedule):
    """Colour at a mip level, and depth, as one image that the layers read with a single load."""

    result: Picture | Texels
    color: Tensor
    depth: Tensor | None
    """Without it, depth is 1."""
    mip_level: int

    def grid(self, width: int, height: int) -> Grid:
        return ceil_div(width, 8 * RUN), ceil_div(height, 16), 1

    def trace(self) -> Kernel:
        @kernel(self.target, workgroup_size=_THREADS)
        def gather_cnn2_inputs() -> None:
            width, height, _ = self.result.extent()
            corner = vector(workgroup_id()[0] * (8 * RUN), workgroup_id()[1] * 16)
            left, y = (
                Index(workgroup_id()[0] * 8 + local_index() % 8) * RUN,
                Index(corner[1] + local_index() // 8),
            )
            blocks = _Blocks(self.color, corner, 1 << self.mip_level) if self.mip_level else None
            with when((left.value < width) & (y.value < height)):
                run = []
                for x in (left + step for step in range(RUN)):
                    colour = blocks.enlarged(x, y) if blocks else self.color.channels_at(x, y)
                    run.append(vector(*colour, *(self.depth.channels_at(x, y) if self.depth else [1.0])))
                self.result.write_run(left, y, run)

        return gather_cnn2_inputs


class _Blocks:
    """The means of the whole picture's blocks round a workgroup's 32×16 pixels, in workgroup memory."""

    def __init__(self, color: Tensor, corner: Value, side: int) -> None:
        self._side, self._across, down = side, 8 * RUN // side + 2, 16 // side + 2
        self._means = Shared("means", f32x4, self._across * down)
        self._first = floor(self._in_blocks(corner)).to(i32)
        last_block, last_pixel = (FRAME.whole - 1) // side, vector(*color.extent()[:2]).to(i32) - 1
        for item in loop(self._across * down, start=local_index(), step=_THREADS):
            block = clamp(
                self._first + vector(item % self._across, item // self._across).to(i32), 0, last_block.to(i32)
            )
            total = Variable(vector(0.0, 0.0, 0.0))
            for step in loop(side * side):
                place = block * side + vector(step % side, step // side).to(i32) - FRAME.origin.to(i32)
                total.value += vector(*color.channels_at(*map(Index, clamp(place, 0, last_pixel).to(u32))))
            self._means[item] = vector(*(total.value * (1 / side**2)), 0.0)
        barrier()

    def _in_blocks(self, place: Value) -> Value:
        """Blocks have their centres at whole numbers."""
        return fma((place + FRAME.origin).to(f32) + 0.5, 1 / self._side, -0.5)

    def enlarged(self, x: Index, y: Index) -> list[Value]:
        position = self._in_blocks(vector(x.value, y.value))
        (column, row), (across, down) = (
            (floor(position).to(i32) - self._first).to(u32),
            position - floor(position),
        )
        starts = (row * self._across + column + step for step in (0, self._across))
        upper, lower = (mix(self._means[at], self._means[at + 1], across) for at in starts)
        return list(mix(upper, lower, down))[:3]


class _Line(NamedTuple):
    """A column or a row under the kernel."""

    place: Index
    """The nearest one that exists."""
    is_inside: Value
    share: Value
    """u or v."""
    wave: Value | None


@dataclass(frozen=True, kw_only=True)
class ConvolveCnn2(Schedule):
    """A thread keeps the sums of a run of pixels in a few rows, and makes the static features itself."""

    result: Picture | Texels
    images: tuple[Tensor, ...]
    """The layer before, and the colour and depth. Where they are one image, their weights are added."""
    original: Tensor | None
    """What the colour is blended with."""
    size: int
    activation: str
    wave: str
    border: str
    columns: int
    """Of the kernel, that are unrolled and so share their pixels: all of them, or one."""
    across: int = 8
    rows: int = 2

    def variants(self) -> Iterator["ConvolveCnn2"]:
        """Itself, if that compiles in good time, and then forms that need fewer registers."""
        if self.size <= 5 and not self.target.software:
            yield self
        yield replace(self, columns=1)
        yield replace(self, columns=1, rows=1)

    @property
    def _block_height(self) -> int:
        return self.rows * _THREADS // self.across

    def grid(self, width: int, height: int) -> Grid:
        return ceil_div(width, RUN * self.across), ceil_div(height, self._block_height), 1

    def trace(self) -> Kernel:
        inputs, margin = 4 * len(self.images) + 4, self.size // 2

        @kernel(self.target, workgroup_size=_THREADS)
        def convolve_cnn2() -> None:
            width, height, _ = self.result.extent()
            left = Index(workgroup_id()[0] * self.across + local_index() % self.across) * RUN
            top = workgroup_id()[1] * self._block_height + local_index() // self.across * self.rows
            with when((left.value < width) & (top < height)):
                sums = [[Variable(typed(0.0, f32x4)) for _ in range(RUN)] for _ in range(self.rows)]
                for first in loop(self.size) if self.columns < self.size else [0]:
                    steps = range(RUN + self.columns - 1)
                    columns = [self._line(left.value + first + step, margin, 0) for step in steps]
                    for dy in loop(self.size):
                        first_weight = (dy * self.size + first) * inputs
                        for row, held in enumerate(sums):
                            line = self._line(top + dy + row, margin, 1)
                            self._accumulate(
                                held, [self._features(each, line) for each in columns], first_weight
                            )
                for row, held in enumerate(sums):
                    with when(top + row < height):
                        y = Index(top + row)
                        run = [
                            self._finish(each.value, left + step, y, inputs) for step, each in enumerate(held)
                        ]
                        self.result.write_run(left, y, run)

        return convolve_cnn2

    def _accumulate(
        self, sums: list[Variable[Value]], pixels: list[list[Value]], first_weight: Value
    ) -> None:
        inputs = len(pixels[0])
        for dx, channel in product(range(self.columns), range(inputs)):
            weights = WEIGHTS[first_weight + (dx * inputs + channel)]
            for step, held in enumerate(sums):
                held.value = fma(weights, pixels[step + dx][channel], held.value)

    def _line(self, shifted: Value, margin: int, axis: int) -> _Line:
        length = self.result.extent()[axis]
        place = minimum(maximum(shifted, margin) - margin, length - 1)
        share = (place + FRAME.origin[axis]).to(f32) / FRAME.whole[axis].to(f32)
        wave = sine_and_cosine(share * (10.0, 20.0)[axis])[0] if self.wave == "uv"[axis] else None
        return _Line(Index(place), (shifted - margin) < length, share, wave)

    def _features(self, column: _Line, row: _Line) -> list[Value]:
        stored = [value for image in self.images for value in image.channels_at(column.place, row.place)]
        wave = column.wave if self.wave == "u" else row.wave
        assert wave is not None
        values = [*stored, column.share, row.share, wave, typed(1.0, f32)]
        if self.border == "clamp":
            return values
        inside = select(column.is_inside & row.is_inside, 1.0, 0.0)
        return [value * inside for value in values]

    def _finish(self, sums: Value, x: Index, y: Index, inputs: int) -> Value:
        values = [_ACTIVATIONS[self.activation](each) for each in list(sums)[: self.result.channels]]
        if self.original:
            amount, before = WEIGHTS[self.size**2 * inputs][0], self.original.channels_at(x, y)
            values[:3] = (
                fma(old, 1.0 - amount, new * amount) for old, new in zip(before, values[:3], strict=False)
            )
        return vector(*values)
