"""Preset K's input stage, which gives four features for each quad of 2×2 output pixels."""

from collections.abc import Mapping
from itertools import product

import numpy as np

from d4r.graph import FrameValues, KInput
from d4r.graph.ops import Floats
from d4r.reference.bands import Indices, assemble
from d4r.reference.preset_k.scene import SQUARE, Scene, single
from d4r.reference.rounding import Doubles, stored
from d4r.reference.sampling import Texture, centres, channels_last, pair


def _contrasted(scene: Scene, colour: Doubles) -> Doubles:
    luma = colour[0].clip(min=0)
    return np.asarray(colour * (np.log1p(12 * luma) / (luma + 1e-6) if scene.hdr else 1 + 3 * colour[0]))


def _tone(scene: Scene, luma: Doubles) -> Doubles:
    level = scene.gain * luma if scene.hdr else luma / np.maximum(1 - luma, 0.2)
    x = (level * np.maximum(1 / (1 + level), 1e-4)).clip(0, 1)
    return np.asarray(np.where(x <= 0.0031308, 12.92 * x, 1.055 * x ** (1 / 2.4) - 0.055))


def _mismatch(scene: Scene, middle: Doubles, olds: list[Doubles]) -> Doubles:
    """Say how far a quad's history lies outside the colours round its middle."""
    texel = scene.texel_at(middle)
    colours = [scene.present(texel + pair(step))[:3] for step in product((-1, 0, 1), (-1, 0, 1))]
    if scene.hdr:
        mean = np.mean([each * np.maximum(1 / (1 + each[0]), 1e-4) for each in colours], axis=0)
        centre = mean / np.maximum(1 - mean[0], 1e-4)
    else:
        centre = np.mean(colours, axis=0)
    span = np.ptp([_contrasted(scene, each) for each in colours], axis=0)
    gaps = np.abs(np.array([_contrasted(scene, old) for old in olds]) - _contrasted(scene, centre))
    y, co, cg = np.moveaxis((gaps - span / 2).clip(min=0) / (1 + 8 * span), 1, 0)
    return np.asarray(np.minimum(2 * y + co / 2 + cg / 2, 1).mean(axis=0))


def k_input(op: KInput, images: Mapping[str, Floats], frame: FrameValues) -> Floats:
    scene = Scene(op.hdr, images, frame)
    history, feature = Texture(images["previous_history"]), Texture(images["previous_feature"])

    def old_colour(positions: Doubles) -> Doubles:
        colour = history.linear(positions)[:3]
        return colour * scene.up(colour[0]) * scene.ratio

    def quad(tokens: Doubles, a: int, b: int) -> tuple[Doubles, Doubles, Doubles, Doubles]:
        corner = 4 * tokens + pair((2 * a - 2, 2 * b - 2))
        pixels = [corner + pair(step) + 0.5 for step in SQUARE]
        motions = [scene.motion(each) for each in pixels]
        earlier = [single(pixel + motion) for pixel, motion in zip(pixels, motions, strict=True)]
        is_valid = np.all([scene.is_usable(each) for each in earlier], axis=0)
        olds = [old_colour(np.where(is_valid, each, 0)) for each in earlier]
        chosen = SQUARE.index((1 - b, a))
        now = scene.present(scene.texel_at(pixels[chosen]))[0]
        recurrent = feature.linear(np.where(is_valid, tokens + motions[chosen] / 4, 0))
        return (
            _tone(scene, now),
            _tone(scene, np.where(is_valid, olds[chosen][0], now)),
            np.where(is_valid, recurrent, 0),
            np.where(is_valid, _mismatch(scene, corner + 1, olds), 0),
        )

    def band(rows: Indices) -> list[Floats]:
        tokens = centres(np.arange(feature.size[0]), rows)
        now, before, recurrent, mismatch = zip(*(quad(tokens, *each) for each in SQUARE), strict=True)
        values = np.stack([now, before, np.mean(recurrent, axis=0), mismatch], axis=1)
        values = np.where(np.isfinite(values), values, 0).reshape(16, len(rows), -1)
        return [stored(channels_last(values), "f16")]

    return assemble(feature.size[1], 8 * feature.size[0], band)[0]
