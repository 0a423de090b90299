"""What preset K's output stage takes from the present frame, for some rows of a block of 16×16 pixels."""

from functools import reduce
from typing import NamedTuple

from d4r_kernels.frame import FRAME
from d4r_kernels.rounding import LARGEST_F16, is_finite, nearest_f16
from d4r_kernels.temporal.preset_k.scene import Exposed, away, in_texels
from d4r_kernels.temporal.stage import quotient
from d4r_kernels.texels import Texels
from d4r_shaders import (
    Shared,
    Value,
    clamp,
    exp2,
    f32,
    f32x4,
    floor,
    fma,
    i32,
    local_index,
    loop,
    maximum,
    narrow,
    narrow_pair,
    pack_half,
    round_even,
    select,
    typed,
    u32,
    u32x2,
    unpack_half,
    vector,
    when,
)

BLOCK = 16
_MARGIN = 4
"""Positions count from so many texels before the block's first. Their rounding to f16 depends on it."""
_TAG = 0x7FF
"""These low bits of an exponent give way to its tap's address, so that one maximum finds both."""
_LEAST_EXPONENT = -12 - _TAG * 2.0**-20


class Filtered(NamedTuple):
    """Each has a lane for each sub-pixel."""

    lumas: Value
    confidences: Value


class Present:
    """The compressed texels and the pixels' positions for the rows from `corner` on, in workgroup memory.

    `steepest` bounds the filters' slopes, and so how far their taps lie from a pixel.
    """

    def __init__(self, corner: Value, rows: int, steepest: int) -> None:
        self._corner, self._top = (corner // BLOCK * BLOCK).to(f32), corner[1] % BLOCK
        self._rows, self._reach = rows, 2 * steepest
        self._first = away(in_texels(self._corner + 0.5)) - _MARGIN
        self._extra = self._reach + 2 - _MARGIN
        side = BLOCK + 2 * (self._reach + 2)
        self._pitch = side + 1
        self._plane = side * self._pitch
        assert 2 * self._plane <= _TAG
        self._texels = Shared("texels", u32x2, self._plane)
        self._lumas = Shared("lumas", f32, 2 * self._plane)
        """The planes are for axis A along y and along x. They run backward, so the last tap wins a tie."""
        self._axes = Shared("axes", f32x4, 2 * BLOCK)
        """Each column, and then each row, has its pixel's position, its sub-pixels', and the steepness."""

    def _position(self, within: Value | float) -> Value:
        return in_texels(self._corner + within) - self._first.to(f32)

    def stage(self, color: Texels, light: Exposed) -> None:
        """A barrier must follow."""
        # A line's middle lies up to half a texel beyond the reach, and its outer taps one more.
        top = self._top.to(f32)
        last = self._position(vector(BLOCK - 0.5, top + (self._rows - 0.5)))
        width, height = (last + (self._extra + self._reach + 2.6)).to(u32)
        skipped = maximum(self._position(top + 0.5)[1] + (self._extra - self._reach - 0.6), 0.0).to(u32)
        for item in loop(width * height, start=skipped * width + local_index(), step=BLOCK * self._rows):
            y = quotient(item, width)
            x = item - y * width
            texel = color.load(*color.inside(self._first - self._extra + vector(x, y).to(i32)))
            colour = light.ycc(texel)
            luma, co, cg = colour * light.down(colour[0])
            alpha = clamp(select(is_finite(texel[3]), texel[3], 0.0), -LARGEST_F16, LARGEST_F16)
            at, luma = y * self._pitch + x, nearest_f16(luma)
            self._texels[at] = vector(pack_half(luma, co), pack_half(cg, alpha))
            self._lumas[self._plane - 1 - at] = luma
            self._lumas[2 * self._plane - 1 - (x * self._pitch + y)] = luma
        with when(local_index() < 2 * BLOCK):
            within, is_row = (local_index() % BLOCK).to(f32), local_index() >= BLOCK
            pairs = [
                *(self._position(within + each) for each in (0.5, 0.25, 0.75)),
                FRAME.output_ratio * -16.0,
            ]
            self._axes[local_index()] = nearest_f16(vector(*(select(is_row, y, x) for x, y in pairs)))

    def bilinear(self, thread: Value) -> Value:
        """Return the compressed Y, Co and Cg, and alpha. Each step rounds, for a threshold follows."""
        position = vector(self._axes[thread[0]][0], self._axes[thread[1] + self._top + BLOCK][0])
        x, y = position.to(u32) + self._extra
        part = narrow(position - floor(position))
        across, down = (vector(1.0 - each, each) for each in part)
        sums: list[Value] = []
        for b in (0, 1):
            for a, weight in enumerate(nearest_f16(across * down[b])):
                pairs = map(narrow_pair, self._texels[y * self._pitch + x + (b * self._pitch + a)])
                sums = [
                    nearest_f16(fma(each, weight, sums[at]) if sums else each * weight)
                    for at, each in enumerate(pairs)
                ]
        return vector(*sums[0].to(f32), *sums[1].to(f32))

    def filtered(self, thread: Value, entry: Value) -> Filtered:
        """`entry` has the words of the pixel's filter."""
        (kaa, kbb), (kab, _), (a_is_x, gain), (base, _) = map(unpack_half, entry)
        slope, a_is_x = narrow_pair(entry[1])[1], a_is_x > 0.0
        column, row = thread[0], thread[1] + self._top + BLOCK
        (pixel_a, *subs_a, steepness_a), (pixel_b, *subs_b, steepness_b) = (
            self._axes[select(a_is_x, *each)] for each in ((column, row), (row, column))
        )
        line = floor(pixel_a) - 1.0
        middle = nearest_f16(narrow(pixel_b) + nearest_f16(narrow(line - pixel_a) * slope))
        last = select(a_is_x, 2 * self._plane, self._plane) - (1 + self._extra * (self._pitch + 1))
        start = last - line.to(u32) * self._pitch

        # For each sub-pixel, by its place along A and B: the taps' lumas, addresses and exponents.
        taps: dict[tuple[int, int], list[tuple[Value, Value, Value]]] = {}
        for number in range(4):
            centre = round_even(middle.to(f32))
            last_tap = start - centre.to(i32).to(u32) - (number * self._pitch + 1)
            addresses = [last_tap + step for step in (2, 1, 0)]
            lumas = [self._lumas[each] for each in addresses]
            for a, sub_a in enumerate(subs_a):
                to_a = line - sub_a + float(number)
                for b, sub_b in enumerate(subs_b):
                    to_b = centre - sub_b
                    linear = fma(kbb, to_b, kab * to_a)
                    own, rise = fma(linear, to_b, kaa * to_a * to_a), fma(kbb, to_b, linear)
                    exponents = (own + kbb - rise, own, own + kbb + rise)
                    taps.setdefault((a, b), []).extend(zip(lumas, addresses, exponents, strict=True))
            middle = nearest_f16(middle + slope)

        confidences = []
        for sub_a in subs_a:
            to_a = round_even(sub_a) - sub_a
            near = fma(gain, clamp(fma(steepness_a, abs(to_a), 4.5), 0.0, 1.0), base)
            crossing = nearest_f16(fma(narrow(to_a), slope, narrow(vector(*subs_b)))).to(f32)
            gaps = abs(round_even(crossing) - crossing)
            confidences.append(near * clamp(fma(gaps, steepness_b, 4.5), 0.0, 1.0))

        def by_x_and_y(first: Value, along_b: Value, along_a: Value, both: Value) -> Value:
            return vector(first, select(a_is_x, along_a, along_b), select(a_is_x, along_b, along_a), both)

        return Filtered(
            by_x_and_y(*map(self._mean, taps.values())), by_x_and_y(*confidences[0], *confidences[1])
        )

    def _mean(self, taps: list[tuple[Value, Value, Value]]) -> Value:
        """If the filter misses all of its taps, the nearest one stands for them."""
        total = weighted = typed(0.0, f32)
        for at, (luma, _, exponent) in enumerate(taps):
            weight = exp2(exponent)
            total, weighted = (total + weight, fma(weight, luma, weighted)) if at else (weight, weight * luma)
        tagged = ((exponent.bits_as(u32) & (0xFFFFFFFF ^ _TAG) | at).bits_as(f32) for _, at, exponent in taps)
        best = reduce(maximum, tagged)
        return select(best < _LEAST_EXPONENT, self._lumas[best.bits_as(u32) & _TAG], weighted / total)
