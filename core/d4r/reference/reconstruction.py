"""The reconstruction, which blends a frame with its history, and the downsample to the output's size."""

from itertools import product

import numpy as np

from d4r.graph import FrameValues, Reconstruct
from d4r.graph.ops import Floats
from d4r.graph.shapes import CODE_LIMITS, GRIDS
from d4r.reference import bands
from d4r.reference.light import Light
from d4r.reference.rounding import Doubles, round_f16, stored
from d4r.reference.sampling import Texture, centres, channels_last, inside, pair, rescale

_TAPS = {"M": (-1, 0, 1), "L": (-1, 0, 1, 2)}
_SMALLEST_TOTAL = 1e-30
_DOWNSAMPLE_WEIGHTS = np.array([0xA94B, 0x2D96, 0x38F6, 0x35F4, 0xA8E7], np.uint16).view(np.float16)
"""These serve even output coordinates. Odd ones take them in reverse."""


class _Stage:
    def __init__(self, op: Reconstruct, images: dict[str, Floats], frame: FrameValues) -> None:
        self._op, self._images, self._frame, self._light = op, images, frame, Light.of(images, frame)
        self.size = GRIDS["reconstruction"].size(frame.sizes)
        self._color = Texture(images["color"][..., :3])
        self._history = Texture(images["previous_history"])
        roles = ("motion",) if op.motion_at_output_size else ("near", "own", "far")
        self._motions = [Texture(images[role]) for role in roles]

    def band(self, y: bands.Indices) -> list[Floats]:
        light, (width, _) = self._light, self.size
        centre = centres(np.arange(width), y)
        place = rescale(centre, self.size, self._frame.sizes.input) + pair(self._frame.jitter)
        total, (compressed, mix, gates) = self._resample(place[0, 0], place[1, :, 0])
        current, old = light.expand(compressed), self._old_colour(centre, place, mix)
        trust = (self._op.gate_gain * total * gates[0]).clip(0, 1)
        blends = (old + (current - old) * (gate + trust * (1 - gate)) for gate in gates[1:])
        keep, show = (np.where(np.isfinite(blend.sum(axis=0)), blend, current) for blend in blends)
        whole = keep[:, : len(y) // 2 * 2, : width // 2 * 2]
        columns = whole[:, ::2] + whole[:, 1::2]
        mean = (columns[..., ::2] + columns[..., 1::2]) / 4
        return [
            stored(channels_last(light.compress(show) / light.stored_range), "unorm11"),
            stored(channels_last(light.compress(keep)), "f16"),
            stored(channels_last(light.compress(mean) / light.stored_range), "unorm10"),
        ]

    def _resample(self, x: Doubles, y: Doubles) -> tuple[Doubles, list[Doubles]]:
        """The taps' total weight, and their mean colour, mix and gates, at render positions x by y."""
        (width, height), taps = self._frame.sizes.input, _TAPS[self._op.preset]
        left = np.floor(x - 0.5).astype(np.intp)
        top = np.floor(y[::2] - 0.5).astype(np.intp).repeat(2)[: len(y)]  # An odd row has the taps above it.
        rows = np.arange(top[0] + taps[0], top[-1] + taps[-1] + 1).clip(0, height - 1)
        colour, *guides = (
            np.moveaxis(self._images[role][rows, :, :3], -1, 0).astype(np.float64)
            for role in ("color", "mix", "gates", "shape")
        )
        texels = np.concatenate([self._light.admit(colour), *guides])
        columns = {i: texels.take((left + i).clip(0, width - 1), axis=2) for i in taps}
        total, sums = np.zeros((len(y), len(x))), np.zeros((9, len(y), len(x)))
        for i, k in product(taps, taps):
            tap = columns[i].take(top - top[0] + k - taps[0], axis=1)
            dx, dy = left + i + 0.5 - x, (top + k + 0.5 - y)[:, None]
            weight = np.exp(tap[9] * (-0.5 * dx**2) + tap[10] * (-0.5 * dy**2) - tap[11] * (dx * dy))
            total += weight
            sums += weight * tap[:9]
        return total, np.split(sums / np.maximum(total, _SMALLEST_TOTAL), 3)

    def _candidates(self, centre: Doubles, place: Doubles) -> list[Doubles]:
        """Return the three motions, in the order of the mix's weights."""
        if self._op.motion_at_output_size:
            # Every third centre lies on a texel's edge, where the roundings of f32 decide.
            inverse, output = (
                each.astype(np.float32) for each in (1 / pair(self.size), pair(self._frame.sizes.output))
            )
            under = centre.astype(np.float32) * inverse * output
            return [self._motions[0].motion(under, self._frame, self.size)] * 3
        near, own, far = self._motions
        return [near.texel(*place), own.linear(place), far.texel(*place)]

    def _old_colour(self, centre: Doubles, place: Doubles, mix: Doubles) -> Doubles:
        """The history along the two likeliest motions, as exposed linear light."""
        light, colour = self._light, self._color.texel(*place)
        mixes_compressed = self._op.preset == "M"
        fallback = light.compress(light.previous_exposure * colour) if mixes_compressed else colour
        ranking = np.argsort(-mix, axis=0, kind="stable")[:2]
        claims = (1.1 * np.take_along_axis(mix, ranking, axis=0) - 0.05).clip(0, 1)
        shares = claims / np.maximum(claims.sum(axis=0), 1e-10)
        shares = np.where(shares[1] < 1 / 255, pair((1, 0)), shares)
        samples = [fallback, fallback]
        if not self._frame.reset:
            near, own, far = self._candidates(centre, place)
            for rank, choice in enumerate(ranking):
                before = centre + np.where(choice == 0, near, np.where(choice == 1, own, far))
                history = self._history.cubic(before)
                if not mixes_compressed:
                    history = light.expand(history) / light.previous_exposure
                samples[rank] = np.where(inside(before, self.size), history, fallback)
        mixed: Doubles = shares[0] * samples[0] + shares[1] * samples[1]
        return light.recall(mixed) if mixes_compressed else light.exposure * mixed


def reconstruct(op: Reconstruct, images: dict[str, Floats], frame: FrameValues) -> tuple[Floats, ...]:
    stage = _Stage(op, images, frame)
    width, height = stage.size
    return bands.assemble(height, 12 * width, stage.band)


def _middle_tap(positions: bands.Indices) -> bands.Indices:
    return (6 * positions + 3) // 4


def _filter(taps: list[Doubles], positions: bands.Indices) -> Doubles:
    """Filter five taps in f16 multiply-adds. The result stays in their range, so that edges do not ring."""
    total = np.zeros(1)
    for tap, even, odd in zip(taps, _DOWNSAMPLE_WEIGHTS, _DOWNSAMPLE_WEIGHTS[::-1], strict=True):
        total = round_f16(total + np.where(positions % 2, float(odd), float(even)) * tap)
    return np.asarray(total.clip(np.minimum.reduce(taps), np.maximum.reduce(taps)))


def downsample(images: dict[str, Floats], frame: FrameValues) -> Floats:
    light, packed, alpha = Light.of(images, frame), images["packed"], Texture(images["color"][..., 3:])
    (width, height), limits = frame.sizes.output, np.array(CODE_LIMITS["unorm11"]).reshape(3, 1, 1)
    x = np.arange(width)
    columns = [(_middle_tap(x) + tap).clip(0, packed.shape[1] - 1) for tap in range(-2, 3)]

    def band(y: bands.Indices) -> list[Floats]:
        middle = _middle_tap(y)
        rows = np.arange(middle[0] - 2, middle[-1] + 3).clip(0, len(packed) - 1)
        codes = np.rint(np.moveaxis(packed[rows], -1, 0) * limits)
        source = round_f16(codes * light.stored_range / limits)
        narrow = _filter([source.take(each, axis=2) for each in columns], x)
        colour = _filter([narrow.take(middle - middle[0] + tap, axis=1) for tap in range(5)], y[:, None])
        place = rescale(centres(x, y), frame.sizes.output, frame.sizes.input) + pair(frame.jitter)
        result = np.concatenate([light.expand(colour) / light.exposure, alpha.texel(*place)])
        return [stored(channels_last(result), "f16")]

    # Bands are tall, because each filters four rows more than its own.
    return bands.assemble(height, 3 * width, band)[0]
