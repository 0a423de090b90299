"""The input stage: what the network is told about each pixel."""

import numpy as np
from numpy.typing import NDArray

from d4r.graph import FrameValues, InputFeatures
from d4r.graph.ops import Floats
from d4r.graph.shapes import GRIDS
from d4r.reference import bands
from d4r.reference.light import Light
from d4r.reference.rounding import Doubles, Reals, round_f16, round_fp8, stored
from d4r.reference.sampling import Texture, centres, channels_last, inside, pair, rescale

_WIDTH = 32
_COLOUR_SLOTS = [0, 1, 4]
_FEATURE_SLOTS = [2, 3, 6, 7]
_HISTORY_SLOTS = [[5, 8, 9], [12, 13, 16], [17, 20, 21], [24, 25, 28]]
_CHANGE_SLOT = 29


def dithered_fp8(values: Reals, noise: NDArray[np.uint16]) -> Doubles:
    """Add 7 bits of noise below an FP8 value's last place, and truncate. What is not finite gives 0."""
    half = np.where(np.isfinite(values), values, 0).clip(-1024, 1024).astype(np.float16)
    power = half.view(np.uint16) & 0xFC00
    noisy = round_f16(half.astype(np.float64) + (power | noise).view(np.float16)) - power.view(np.float16)
    return round_fp8((noisy.astype(np.float16).view(np.uint16) & 0xFF80).view(np.float16))


class _Stage:
    def __init__(self, op: InputFeatures, images: dict[str, Floats], frame: FrameValues) -> None:
        self._op, self._frame, self._light = op, frame, Light.of(images, frame)
        self._render, self._large = frame.sizes.input, GRIDS["reconstruction"].size(frame.sizes)
        self._color = Texture(images["color"][..., :3])
        self._motion = Texture(images["motion"])
        self._depth = None if op.motion_at_output_size else Texture(images["depth"])
        self._near, self._half, self._feature = (
            Texture(images[f"previous_{role}"]) for role in ("near", "half", "feature")
        )

    def band(self, x: bands.Indices, y: bands.Indices) -> list[Floats]:
        """Compute features and motion candidates at these columns and rows of the padded grid."""
        centre = centres(*map(bands.reflect, (x, y), self._render))
        near, far, own = (
            self._motion.motion(at, self._frame, self._large) for at in self._candidates(centre)
        )
        page = self._op.dither[self._frame.number % 8].astype(np.uint16)
        noise = page[np.abs(y)[:, None] % 16, np.abs(x) % 16] >> 9
        features = np.zeros((len(y), len(x), _WIDTH), np.float32)
        for slots, values in self._quantities(centre, near, far, own):
            features[..., slots] = channels_last(dithered_fp8(values, noise))
        return [features, *(stored(channels_last(motion), "f16") for motion in (near, far, own))]

    def _candidates(self, centre: Doubles) -> tuple[Reals, ...]:
        """Find the nearest and the farthest of 3×3 pixels, and the pixel itself, in the motion's image.

        Among equal depths the first visited stays.
        """
        if self._depth is None:  # Positions often lie on a texel's edge, so the roundings of f32 matter.
            ratio = pair(self._motion.size) / pair(self._render)
            return ((centre - pair(self._frame.jitter)).astype(np.float32) * ratio.astype(np.float32),) * 3
        lowest = highest = self._depth.texel(*centre)
        lowest_at = highest_at = centre
        for row, column in np.ndindex(3, 3):
            place = centre + pair((column - 1, row - 1))
            depth = self._depth.texel(*place)
            lower, higher = depth < lowest, depth > highest
            lowest, lowest_at = np.where(lower, depth, lowest), np.where(lower, place, lowest_at)
            highest, highest_at = np.where(higher, depth, highest), np.where(higher, place, highest_at)
        is_inverted = self._frame.depth_inverted != self._op.swaps_near_and_far
        extremes = (highest_at, lowest_at) if is_inverted else (lowest_at, highest_at)
        return *extremes, centre

    def _quantities(
        self, centre: Doubles, near: Doubles, far: Doubles, own: Doubles
    ) -> list[tuple[list[int], Doubles]]:
        """List values, and the slots that they go to. Other slots hold 0."""
        frame, light, colour = self._frame, self._light, self._color.texel(*centre)
        quantities = [(_COLOUR_SLOTS, light.admit(colour))]
        fallback = light.compress(light.exposure * colour)
        if frame.reset:
            return quantities + [(slots, fallback) for slots in _HISTORY_SLOTS]

        scene, unjittered = (
            rescale(each, self._render, self._large) for each in (centre - pair(frame.jitter), centre)
        )
        places = (scene + near, scene + own, scene + far, unjittered + own)
        for slots, place in zip(_HISTORY_SLOTS, places, strict=True):
            half = self._half.linear(rescale(place, self._large, self._half.size))
            history = light.compress(light.recall(light.stored_range * half))
            quantities.append((slots, np.where(inside(place, self._large), history, fallback)))

        before = rescale(places[0], self._large, self._render) + pair(frame.previous_jitter)
        feature = np.where(inside(places[0], self._large), self._feature.linear(before), 0)
        difference = np.hypot(*rescale(near - self._near.linear(before), self._large, self._render))
        change = self._op.change_gain * np.log1p(self._op.change_scale * 540 / self._render[1] * difference)
        return [*quantities, (_FEATURE_SLOTS, feature), ([_CHANGE_SLOT], change[None])]


def input_features(op: InputFeatures, images: dict[str, Floats], frame: FrameValues) -> tuple[Floats, ...]:
    stage, border = _Stage(op, images, frame), op.border
    padded_width, padded_height = GRIDS["padded"].size(frame.sizes)
    x = np.arange(-border, padded_width + border)
    features, *motions = bands.assemble(
        padded_height + 2 * border, 12 * len(x), lambda y: stage.band(x, y - border)
    )
    width, height = frame.sizes.input
    return features, *(np.ascontiguousarray(each[border:, border:][:height, :width]) for each in motions)
