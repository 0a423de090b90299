"""Resamples the frame to the reconstruction size, and blends it with the history."""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

from d4r_kernels.elementwise import LOG2_E
from d4r_kernels.frame import FRAME
from d4r_kernels.temporal.recall import Candidates, Recall
from d4r_kernels.temporal.stage import (
    ACROSS,
    DOWN,
    THREADS,
    Light,
    PixelStage,
    is_within,
    motion_under,
    quotient,
    rgb,
)
from d4r_kernels.tensors import mix
from d4r_kernels.texels import Texels
from d4r_shaders import (
    Kernel,
    Shared,
    Value,
    Variable,
    barrier,
    clamp,
    exp2,
    f32,
    f32x2,
    f32x4,
    fma,
    i32,
    kernel,
    local_index,
    loop,
    maximum,
    minimum,
    opaque,
    select,
    typed,
    u32,
    u32x2,
    unpack_half,
    vector,
    when,
)

_LAST = ACROSS - 1, 2 * DOWN - 2
"""The last thread's upper pixel lies here in the block."""


class _Staged(NamedTuple):
    """The render texels that a block reads, in workgroup memory."""

    width: int
    plane: int

    @property
    def taps(self) -> Shared:
        """The planes are colour, mix and gates. The last lanes hold the filter's shape."""
        return Shared("taps", f32x4, 3 * self.plane)

    @property
    def own(self) -> Shared:
        return Shared("own", f32x2, self.plane)

    @property
    def near_and_far(self) -> Shared:
        return Shared("near_and_far", u32x2, self.plane)


class _Sums(NamedTuple):
    """The taps' total weight, and their weighted sums."""

    weight: Value
    color: Value
    mix: Value
    gates: Value

    @property
    def to_mean(self) -> Value:
        return 1.0 / maximum(self.weight, 1e-30)


def _cell(pixel: Value) -> tuple[Value, Value]:
    """The render texel whose centre lies before a pixel's, signed, and the steps between the two."""
    texel_steps = 2 * FRAME.reconstruction
    # Half a texel is added rather than taken away, to stay unsigned.
    steps = (2 * pixel + 1) * FRAME.render + FRAME.reconstruction + FRAME.reconstruction_steps.to(u32)
    whole = quotient(steps, texel_steps)
    return whole.to(i32) - 1, steps - whole * texel_steps


def _few_texels(steps: Value) -> Value:
    """Count the whole texels in so many steps. Below 32, floats err by less than half a step."""
    to_texels = 0.5 * FRAME.inverse_reconstruction
    return fma(steps.to(f32), to_texels, 0.5 * to_texels).to(u32)


def _own_motions(staged: _Staged, at_cell: Value, offsets: list[Value]) -> list[Value]:
    """Interpolate for both pixels. Offsets count texels from the cell; only the lower pixel's can pass 1."""
    (across, upper), (_, lower) = offsets
    top, middle, bottom = (
        mix(staged.own[at_cell + row * staged.width], staged.own[at_cell + (row * staged.width + 1)], across)
        for row in range(3)
    )
    first_part = mix(top, middle, clamp(lower, 0.0, 1.0))
    return [mix(top, middle, upper), fma(bottom - middle, clamp(lower - 1.0, 0.0, 1.0), first_part)]


@dataclass(frozen=True, kw_only=True)
class ReconstructPixels(PixelStage):
    """A thread takes an even row's pixel and the one below, which share their taps."""

    packed: Texels
    history: Texels
    half: Texels
    color: Texels
    gates: Texels
    mix: Texels
    shape: Texels
    near: Texels | None = None
    far: Texels | None = None
    own: Texels | None = None
    motion: Texels | None = None
    """Motion of the output's size takes the place of those three."""
    previous_history: Texels
    exposure: Texels | None = None
    previous_exposure: Texels | None = None
    taps: int
    """The number of taps along each axis, from one texel before the cell."""
    mixes_linearly: bool
    """True if the two histories are mixed in linear light, rather than compressed."""
    gate_gain: float
    least_ratio: Fraction
    """The reconstruction size over the render size. More needs less workgroup memory, which is faster."""

    @property
    def block(self) -> tuple[int, int]:
        return ACROSS, 2 * DOWN

    @property
    def _margins(self) -> tuple[int, int]:
        """The texels that a thread reads along each axis. The lower pixel's motion needs a fourth row."""
        return self.taps, 4

    @property
    def _staged(self) -> _Staged:
        width, height = (
            math.ceil(pixels / self.least_ratio) + margin
            for pixels, margin in zip(_LAST, self._margins, strict=True)
        )
        return _Staged(width, width * height)

    def trace(self) -> Kernel:
        @kernel(self.target, workgroup_size=THREADS)
        def reconstruct() -> None:
            light, (first_cell, steps) = Light(self.exposure, self.previous_exposure), _cell(self.corner())
            self._stage(light, first_cell - 1)
            barrier()
            self._store_half(light, self._pair(light, first_cell, steps))

        return reconstruct

    def _stage(self, light: Light, origin: Value) -> None:
        """Decode and compress each of the block's taps once."""
        staged = self._staged
        # This rounds up, since no fraction of two sizes is so small.
        spans = fma(vector(*_LAST).to(f32), FRAME.inverse_ratio, 1 - 2.0**-16).to(u32)
        width, height = spans + vector(*self._margins)
        for item in loop(width * height, start=local_index(), step=THREADS):
            row = ((item.to(f32) + 0.5) / width.to(f32)).to(u32)
            column = item - row * width
            x, y = self.color.inside(origin + vector(column, row).to(i32))
            # The exponent's coefficients, for a power of two.
            shape = self.shape.load(x, y) * (vector(-0.5, -0.5, -1.0) * LOG2_E)
            planes = (light.present(self.color.load(x, y)), self.mix.load(x, y), self.gates.load(x, y))
            at = row * staged.width + column + self._draw_history(item)
            for plane, values in enumerate(planes):
                staged.taps[at + plane * staged.plane] = vector(*values, shape[plane])
            if self.near and self.own and self.far:
                staged.own[at] = self.own.load(x, y)
                staged.near_and_far[at] = vector(*self.near.load_words(x, y), *self.far.load_words(x, y))

    def _draw_history(self, item: Value) -> Value:
        """Draw some of the block's own history into the cache. Returns a 0 that needs the load."""
        place = self.corner() + vector(4 * item % ACROSS, 4 * item // ACROSS % (2 * DOWN))
        return self.previous_history.load_words(*minimum(place, FRAME.reconstruction - 1))[0] & opaque(0)

    def _pair(self, light: Light, first_cell: Value, first_steps: Value) -> Value:
        """Make this thread's two pixels. Returns the sum of the levels that are kept."""
        staged, place = self._staged, self.thread() * vector(1, 2)
        steps = first_steps + place * (2 * FRAME.render)
        cell = _few_texels(steps)
        row_steps = [
            steps - cell * (2 * FRAME.reconstruction) + FRAME.render * vector(0, down) for down in (0, 2)
        ]
        to_texels = 0.5 * FRAME.inverse_reconstruction
        offsets = [(each.to(f32) + FRAME.reconstruction_rest) * to_texels for each in row_steps]
        first_tap = cell[1] * staged.width + cell[0]
        resampled, at_cell = self._resample(first_tap, offsets), first_tap + (staged.width + 1)
        own = [] if self.motion else _own_motions(staged, at_cell, offsets)

        kept = vector(0.0, 0.0, 0.0)
        for row, sums in enumerate(resampled):
            pixel = self.corner() + place + vector(0, row)
            (x, y), (half_x, half_y) = row_steps[row], FRAME.reconstruction
            # The lower pixel can lie up to one and two thirds of a texel past the cell's centre.
            beyond = select(y < 3 * half_y, 1, 2) if row else 1
            past = vector(select(x < half_x, 0, 1), select(y < half_y, 0, beyond))
            if self.motion:
                # The limit keeps a driver from joining the two products. No stored pixel reaches it.
                share = minimum((pixel.to(f32) + 0.5) * FRAME.inverse_reconstruction, 1.0)
                motions = [motion_under(self.motion, share * FRAME.output.to(f32))]
            else:
                near, far = map(unpack_half, staged.near_and_far[at_cell + past[1] * staged.width + past[0]])
                motions = [near, own[row], far]
            kept += self._blend(light, pixel, first_cell + (cell + past).to(i32), motions, sums)
        return kept

    def _resample(self, first_tap: Value, offsets: list[Value]) -> list[_Sums]:
        staged = self._staged
        totals = [Variable(typed(0.0, f32)) for _ in offsets]
        sums = [[Variable(vector(0.0, 0.0, 0.0)) for _ in range(3)] for _ in offsets]
        for row in loop(self.taps):
            for column in range(self.taps):
                at = first_tap + row * staged.width
                planes = [staged.taps[at + (column + plane * staged.plane)] for plane in range(3)]
                along_x, along_y, across = (plane[3] for plane in planes)
                dx = (column - 1.0) - offsets[0][0]
                for offset, total, held in zip(offsets, totals, sums, strict=True):
                    dy = (row.to(f32) - 1.0) - offset[1]
                    weight = exp2(fma(fma(along_y, dy, across * dx), dy, along_x * (dx * dx)))
                    total.value += weight
                    for each, plane in zip(held, planes, strict=True):
                        each.value = fma(rgb(plane), weight, each.value)
        return [
            _Sums(total.value, *(each.value for each in held))
            for total, held in zip(totals, sums, strict=True)
        ]

    def _blend(self, light: Light, pixel: Value, nearest: Value, motions: list[Value], sums: _Sums) -> Value:
        """Store what is kept and what is shown. Returns the first one's level."""
        current = light.expand(sums.color, sums.to_mean)
        recall = Recall(light, self.previous_history, self.color, self.mixes_linearly)
        old = recall.level(pixel, Candidates.of(motions, sums.mix * sums.to_mean), nearest, current)
        coverage = clamp(sums.gates[0] * self.gate_gain, 0.0, 1.0)
        uncovered = (1.0 - coverage) * sums.to_mean
        keep, show = (mix(old, current, fma(sums.gates[at], uncovered, coverage)) for at in (1, 2))
        with when(is_within(pixel, FRAME.reconstruction)):
            self.history.store(pixel[0], pixel[1], light.compress(keep), is_small=light.is_hdr)
            self.packed.store(pixel[0], pixel[1], light.compress(show) * (1 / light.range))
        return keep

    def _store_half(self, light: Light, column_sum: Value) -> None:
        """The sums take the taps' place: NVIDIA's compiler spends more registers the more memory it sees."""
        sums, item = self._staged.taps, local_index()
        barrier()
        sums[item] = vector(*column_sum, 0.0)
        barrier()
        place = self.corner() // 2 + vector(item % (ACROSS // 2), item // (ACROSS // 2))
        with when((item < THREADS // 2) & is_within(place, FRAME.reconstruction // 2)):
            mean = rgb(sums[2 * item] + sums[2 * item + 1]) * 0.25
            self.half.store(place[0], place[1], light.compress(mean) * (1 / light.range))
