"""The network's input: motion candidates, the history seen through each, and dithered rounding to FP8."""

import math
from dataclasses import dataclass
from itertools import product

from d4r_kernels.fields import CONSTANTS
from d4r_kernels.frame import FRAME
from d4r_kernels.index import Index
from d4r_kernels.rounding import finite_or_zero, nearest_f16, to_fp8
from d4r_kernels.temporal.stage import (
    THREADS,
    Light,
    PixelStage,
    is_within,
    motion_under,
    rgb,
    scaled_motion,
)
from d4r_kernels.tensors import Features
from d4r_kernels.texels import Texels
from d4r_shaders import (
    Kernel,
    Value,
    clamp,
    f32,
    i32,
    kernel,
    log2,
    maximum,
    minimum,
    narrow_pair,
    pack_exact,
    pack_half,
    select,
    sqrt,
    typed,
    u32,
    vector,
    when,
)

# The slots of the colour, the recurrent feature, the four histories and the motion's change. Others are 0.
_SLOTS = (0, 1, 4, 2, 3, 6, 7, 5, 8, 9, 12, 13, 16, 17, 20, 21, 24, 25, 28, 29)


def _limited(values: Value) -> Value:
    return clamp(finite_or_zero(values), -1024.0, 1024.0)


def _dithered(pair: Value, noise: Value) -> Value:
    """Round two `_limited` values to FP8: add seven bits of noise below its last place, then cut them off."""
    halves = pack_half(*pair)
    powers = halves & 0xFC00FC00
    raised = nearest_f16(narrow_pair(halves) + narrow_pair(powers | noise * 0x10001))
    cut = pack_exact(*(raised - narrow_pair(powers))) & 0xFF80FF80
    return pack_exact(*to_fp8(narrow_pair(cut)))


@dataclass(frozen=True, kw_only=True)
class GatherFeatures(PixelStage):
    """The constants are the dither numbers, [page][y][x]."""

    features: Features
    near: Texels
    far: Texels
    own: Texels
    color: Texels
    motion: Texels
    depth: Texels | None = None
    """Without it, the motion has the output's size."""
    previous_near: Texels
    previous_half: Texels
    previous_feature: Texels
    exposure: Texels | None = None
    previous_exposure: Texels | None = None
    change_scale: float
    change_gain: float
    border: int
    swaps_near_and_far: bool

    def trace(self) -> Kernel:
        @kernel(self.target, workgroup_size=THREADS)
        def gather_features() -> None:
            corner = self.corner_from_below(self.features.extent()[1])
            place = (corner + self.thread()).to(i32) - self.border
            distance = maximum(place, 0 - place)
            pixel = self.color.inside(minimum(distance, 2 * FRAME.render.to(i32) - 2 - distance))
            near, far, own = self._candidates(pixel)
            slots = dict(zip(_SLOTS, self._values(pixel, near, far, own), strict=True))

            x, y = distance.to(u32) % 16
            number = (FRAME.number * 16 + y) * 16 + x
            noise = CONSTANTS[number // 4][number % 4].to(u32) >> 9
            words = [
                _dithered(vector(slots[slot], slots[slot + 1]), noise) if slot in slots else 0
                for slot in range(0, self.features.channels, 2)
            ]
            with when(is_within(place.to(u32), FRAME.render)):
                for image, motion in ((self.near, near), (self.far, far), (self.own, own)):
                    image.store(pixel[0], pixel[1], motion)
            x, y = token = corner + self.thread()
            with when(is_within(token, vector(*self.features.extent()[:2]))):
                at = self.features.pixel(Index(x), Index(y))
                for first in range(0, len(words), 4):
                    address = self.features.address(at, Index.of(2 * first))
                    self.features.buffer(writable=True)[address.value] = vector(*words[first : first + 4])

        return gather_features

    def _candidates(self, pixel: Value) -> list[Value]:
        """The motion of the nearest and the farthest of 3×3 pixels, and the pixel's own."""
        if self.depth is None:
            return [motion_under(self.motion, (pixel.to(f32) + 0.5 - FRAME.jitter) * FRAME.output_ratio)] * 3
        sign = select(FRAME.depth_inverted, *((-1.0, 1.0) if self.swaps_near_and_far else (1.0, -1.0)))
        farthest = nearest = pixel
        least = most = self.depth.load(*pixel) * sign
        for dy, dx in product((-1, 0, 1), repeat=2):
            if dx or dy:
                other = self.depth.inside(pixel.to(i32) + vector(typed(dx, i32), dy))
                nearness = self.depth.load(*other) * sign
                farthest, least = (
                    select(nearness < least, *each) for each in ((other, farthest), (nearness, least))
                )
                nearest, most = (
                    select(nearness > most, *each) for each in ((other, nearest), (nearness, most))
                )
        return [scaled_motion(self.motion.load(*at), FRAME.motion_scale) for at in (nearest, farthest, pixel)]

    def _values(self, pixel: Value, near: Value, far: Value, own: Value) -> list[Value]:
        light, color = Light(self.exposure, self.previous_exposure), self.color.load(*pixel)
        centre = pixel.to(f32) + 0.5
        scene = centre - FRAME.jitter
        start = scene * FRAME.ratio

        # Each image is read whether or not it is usable, so that no load waits for the one before.
        earlier = scene + FRAME.previous_jitter + near * FRAME.inverse_ratio
        recurrent = select(FRAME.is_usable(start + near), self.previous_feature.bilinear(earlier), 0.0)
        values = [*_limited(light.present(color)), *recurrent]

        to_half_size = self.previous_half.size() / FRAME.reconstruction.to(f32)
        unseen = _limited(light.compress(light.level(finite_or_zero(rgb(color) * light.exposure))))
        for position in (start + near, start + own, start + far, centre * FRAME.ratio + own):
            stored = self.previous_half.bilinear(position * to_half_size)
            history = light.compress(light.brightened(light.expand(stored, light.range)))
            values.extend(select(FRAME.is_usable(position), history, unseen))

        scale = FRAME.inverse_ratio * (self.change_scale * 540 / FRAME.render[1].to(f32))
        dx, dy = (near - self.previous_near.bilinear(earlier)) * scale
        change = log2(1.0 + sqrt(dx * dx + dy * dy)) * (self.change_gain * math.log(2))
        return [*values, select(FRAME.has_history, _limited(change), 0.0)]
