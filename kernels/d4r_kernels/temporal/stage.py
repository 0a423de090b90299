"""What the temporal kernels share: their images, the exposure, and the compression of HDR colour."""

import math
from dataclasses import dataclass

from d4r_kernels.frame import FRAME
from d4r_kernels.index import ceil_div
from d4r_kernels.rounding import finite_or_zero
from d4r_kernels.schedule import Grid, Schedule
from d4r_kernels.texels import Texels
from d4r_shaders import (
    Value,
    clamp,
    exp2,
    f32,
    fma,
    i32,
    local_index,
    log2,
    maximum,
    minimum,
    select,
    typed,
    u32,
    vector,
    workgroup_id,
)

THREADS = 128
ACROSS, DOWN = 32, 4
_FARTHEST_MOTION = 1e9
"""Motion is clamped to this many pixels, so that its square is still finite."""
_SLOPE = 0.36 * math.log10(2)


@dataclass(frozen=True, kw_only=True)
class PixelStage(Schedule):
    """A workgroup is 32 threads wide."""

    @property
    def block(self) -> tuple[int, int]:
        """The width and height of the pixels that a workgroup covers."""
        return ACROSS, DOWN

    def grid(self, width: int, height: int) -> Grid:
        return ceil_div(width, self.block[0]), ceil_div(height, self.block[1]), 1

    def corner(self) -> Value:
        return vector(workgroup_id()[0], workgroup_id()[1]) * vector(*self.block)

    def corner_from_below(self, height: Value) -> Value:
        """Count blocks from the bottom, so that the rows shared with a neighbouring stage stay cached."""
        left, top = self.corner()
        return vector(left, (height - 1) // self.block[1] * self.block[1] - top)

    def thread(self) -> Value:
        return vector(local_index() % ACROSS, local_index() // ACROSS)


def is_within(place: Value, size: Value) -> Value:
    return (place[0] < size[0]) & (place[1] < size[1])


def quotient(dividend: Value, divisor: Value) -> Value:
    """Divide in a third of the steps of `//`, exactly below 2¹⁸. The estimate is right or one too low."""
    estimate = (dividend.to(f32) * ((1 - 2.0**-19) / divisor.to(f32))).to(u32)
    excess = minimum(maximum(dividend - estimate * divisor + 1, divisor) - divisor, 1)
    return estimate + excess


def rgb(texel: Value) -> Value:
    return vector(texel[0], texel[1], texel[2])


def scaled_motion(texel: Value, scale: Value) -> Value:
    return clamp(finite_or_zero((texel + FRAME.motion_offset) * scale), -_FARTHEST_MOTION, _FARTHEST_MOTION)


def motion_under(motion: Texels, position: Value) -> Value:
    """Read motion of the output's size at a position in output pixels, in reconstruction pixels."""
    return scaled_motion(motion.load(*motion.inside(position.to(i32))), FRAME.given_motion_scale * 1.5)


class Light:
    """A frame's exposure and compression. Without an exposure image (LDR), all of it changes nothing.

    Compression is the logarithm of a *level*, 1 + 100 · linear light. Levels mix as linear light does, so
    kernels need not go further back.
    """

    def __init__(self, exposure: Texels | None, previous: Texels | None = None) -> None:
        self.is_hdr = exposure is not None
        self.range = 2.45 if self.is_hdr else 1.0
        """The compressed value that integer images store as their largest code."""
        self.exposure = self._read(exposure)
        self.previous_exposure = select(FRAME.has_history, self._read(previous), 1.0)

    @staticmethod
    def _read(image: Texels | None) -> Value:
        stored = image.load(0, 0) if image else typed(1.0, f32)
        return select(stored.equals(0.0), 1.0, stored)

    def level(self, linear: Value) -> Value:
        return fma(linear, 100.0, 1.0) if self.is_hdr else linear

    def unexposed(self, level: Value) -> Value:
        """Return linear light, as it was before the exposure."""
        return (level - 1.0) * (0.01 / self.exposure) if self.is_hdr else level

    def brightened(self, level: Value) -> Value:
        """Move a level from the previous frame's exposure to this one's."""
        ratio = self.exposure / self.previous_exposure
        return fma(level, ratio, 1.0 - ratio) if self.is_hdr else level

    def compress(self, level: Value) -> Value:
        return log2(maximum(level, 1e-4)) * _SLOPE if self.is_hdr else level

    def expand(self, compressed: Value, factor: Value | float = 1.0) -> Value:
        """Return the level of `compressed · factor`. Its limits are moved to 0..1, where a clamp is free."""
        if not self.is_hdr:
            return compressed * factor
        least, span = 1e-4, 3.0 - 1e-4
        share = clamp(fma(compressed, factor * (1 / span), -least / span), 0.0, 1.0)
        return exp2(fma(share, span / _SLOPE, least / _SLOPE))

    def present(self, color: Value) -> Value:
        """This frame's colour as the network and the filters see it: exposed, finite and compressed."""
        return self.compress(self.level(minimum(finite_or_zero(rgb(color) * self.exposure), 32752.0)))
