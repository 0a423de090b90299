"""A frame as both of preset K's stages see it: its colour, its light and its motion."""

import math
from dataclasses import dataclass

from d4r_kernels.frame import FRAME
from d4r_kernels.rounding import LARGEST_F16, finite_or_zero
from d4r_kernels.temporal.stage import rgb
from d4r_kernels.texels import Texels
from d4r_shaders import Value, exp2, f32, fma, i32, log2, minimum, select, typed, u32, vector

_KNEE, _LIFT = 0.9990010261535645, 0.012675800360739231
_BRIGHTEST = 1e30
"""Exposed HDR colour is limited to this, so that nothing that follows from it overflows."""


def away(value: Value) -> Value:
    """Round to signed whole numbers, with halves away from zero."""
    return (value + (value.bits_as(u32) & 0x80000000 | 0x3F000000).bits_as(f32)).to(i32)


def in_texels(position: Value) -> Value:
    """Take a position in output pixels to render texels, whose centres are whole numbers."""
    return fma(position, FRAME.render_step, FRAME.jitter - 0.5)


def is_usable(position: Value) -> Value:
    """Say whether the history has a value at a position in output pixels."""
    (x, y), (across, down) = position, position * FRAME.inverse_output
    usable: Value = FRAME.has_history & (x >= 0.0) & (y >= 0.0) & (across <= 1.0) & (down <= 1.0)
    return usable


@dataclass(frozen=True)
class Scene:
    """Without a depth, the motion has the output's size. Without an exposure, the model is LDR."""

    color: Texels
    motion: Texels
    depth: Texels | None = None
    exposure: Texels | None = None

    def way_of_texel(self, texel: Value) -> Value:
        """Return the motion of the pixels nearest to a signed render texel, in output pixels."""
        assert self.depth
        (left, top), (x, y), (right, bottom) = (self.depth.inside(texel + step) for step in (-1, 0, 1))
        places = [(x, y), (left, top), (right, top), (left, bottom), (right, bottom)]
        sign = select(FRAME.depth_inverted, 1.0, -1.0)
        own, *around = (self.depth.load(*place) * sign for place in places)
        limit = 2.0 * fma(abs(own), 0.001, own)
        is_behind = (limit < around[0] + around[3]) | (limit < around[1] + around[2])
        nearest = own
        for depth, place in zip(around, places[1:], strict=True):
            is_nearer = is_behind & (depth > nearest)
            nearest = select(is_nearer, depth, nearest)
            x, y = select(is_nearer, place[0], x), select(is_nearer, place[1], y)
        return _scaled(self.motion.load(x, y), FRAME.given_motion_scale * FRAME.output_ratio)

    def way_of_pixel(self, pixel: Value) -> Value:
        if self.depth:
            return self.way_of_texel(away(in_texels(pixel.to(f32) + 0.5)))
        return _scaled(self.motion.load(*minimum(pixel, FRAME.output - 1)), FRAME.given_motion_scale)


def _scaled(texel: Value, scale: Value) -> Value:
    way: Value = (finite_or_zero(texel) + FRAME.motion_offset) * scale
    return way


class Exposed:
    """A frame's exposure and compression, which in an LDR model change nothing."""

    def __init__(self, scene: Scene) -> None:
        self.is_hdr = scene.exposure is not None
        factors = scene.exposure.load(0, 0) if scene.exposure else [typed(1.0, f32)] * 4
        self.exposure, self.ratio, self.gain, _ = factors

    def ycc(self, texel: Value) -> Value:
        """Expose a colour, and give its Y, Co and Cg. What is negative or not finite counts as 0."""
        known = vector(*(select(each.bits_as(u32) < 0x7F800000, each, 0.0) for each in rgb(texel)))
        red, green, blue = minimum(known * self.exposure, _BRIGHTEST if self.is_hdr else LARGEST_F16) * 0.5
        return vector(fma(red + blue, 0.5, green), red - blue, fma(red + blue, -0.5, green))

    def down(self, luma: Value) -> Value:
        """Return the factor that compresses a colour of this luma."""
        if not self.is_hdr:
            return typed(1.0, f32)
        is_low, high = luma < 1000.0, fma(log2(fma(luma, 9.0, 1.0)), math.log(2) / 9, -_LIFT)
        return select(is_low, 1.0, high) / select(is_low, 1.0 + luma, luma)

    def up(self, luma: Value) -> Value:
        """Return the factor that undoes `down`, from the compressed luma."""
        if not self.is_hdr:
            return typed(1.0, f32)
        is_low, high = luma < _KNEE, exp2((luma + _LIFT) * (9 / math.log(2))) - 1.0
        return select(is_low, 1.0, high) / select(is_low, 1.0 - luma, 9.0 * luma)
