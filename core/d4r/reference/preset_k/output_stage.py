"""Preset K's output stage, which blends the present frame with the history."""

from collections.abc import Mapping

import numpy as np

from d4r.graph import FrameValues, KOutput
from d4r.graph.ops import Floats
from d4r.graph.preset_k import table_number
from d4r.reference.bands import Indices, assemble
from d4r.reference.preset_k.present import Present
from d4r.reference.preset_k.scene import SQUARE, Scene, single
from d4r.reference.rounding import Doubles, cut_f16, round_f16, stored
from d4r.reference.sampling import Texture, centres, channels_last

_HIGHLIGHT, _STRETCH = 0.99, 1000
"""Stored lumas are stretched above this, to keep the precision of highlights."""

h = round_f16


def _cubic(taps: list[Doubles], part: Doubles, sharpness: float) -> Doubles:
    """Interpolate linearly, and add so much of the rest of Catmull-Rom, which sees only 0..1."""
    before, after = -part * (1 - part) ** 2 / 2, -(part**2) * (1 - part) / 2
    own = 1 - 2.5 * part**2 + 1.5 * part**3
    other = 1 - before - own - after
    share = own / (own + other)
    rests = (before, own - share, other - 1 + share, after)
    detail = sum(rest * tap.clip(0, 1) for rest, tap in zip(rests, taps, strict=True))
    return np.asarray(share * taps[1] + (1 - share) * taps[2] + sharpness * detail)


def _old_lumas(scene: Scene, lumas: Texture, positions: Doubles, sharpness: float) -> Doubles:
    first = np.floor(2 * positions - 1)
    across, down = 2 * positions - 1 - first
    steps = range(-1, 4)
    taps = np.array([[lumas.texel(first[0] + x, first[1] + y)[0] for x in steps] for y in steps])
    taps = np.where(taps < _HIGHLIGHT, taps, _HIGHLIGHT + (taps - _HIGHLIGHT) / _STRETCH)
    results = []
    for a, b in SQUARE:
        rows = [_cubic(list(row[a : a + 4]), across, sharpness) for row in taps[b : b + 4]]
        middle = taps[b + 1 : b + 3, a + 1 : a + 3]
        luma = _cubic(rows, down, sharpness).clip(middle.min(axis=(0, 1)), middle.max(axis=(0, 1)))
        linear = scene.ratio * luma * scene.up(luma)
        results.append(linear * scene.down(linear))
    return np.array(results)


def _entries(luma: Doubles, values: Doubles, trust: Doubles, share: Doubles) -> Indices:
    height, width = luma.shape
    is_bright = (luma > 0.8).reshape(height // 2, 2, width // 2, 2).any(axis=(1, 3)).repeat(2, 0).repeat(2, 1)
    shapes = np.nan_to_num(np.rint(8 * h(values[:2] / h(1 + np.abs(values[:2]))))).clip(-8, 7) + 8
    flags = 4 * is_bright + 2 * ((trust < 0.25) & (share < 0.25)) + (share < 0.0200042724609375)
    return np.asarray(256 * flags + 16 * shapes[0] + shapes[1], np.intp)


def _blend(present: Present, share: Doubles, confidence: Doubles) -> Doubles:
    least = h(h(share - 0.040008544921875) * 1.0419921875)
    return present.add_product(confidence, h(share - least), least).clip(0, 1)


def _feature(values: Floats) -> Floats:
    means = values.reshape(*values.shape[:2], 4, 10)[..., 3:8].mean(axis=3, dtype=np.float64)
    return cut_f16(means / np.sqrt(1 + (means**2).sum(axis=2, keepdims=True)))


def _kept_colour(luma: Doubles, chroma: Doubles, share: Doubles) -> Doubles:
    """The chroma is limited so that no RGB value is negative."""
    (co, cg), luma = chroma, luma.clip(min=0)
    most = 1e-5 + np.maximum(-cg, cg + np.abs(co))
    return np.array(
        [luma, *chroma * np.where(most > luma, luma / most, 1), (share / (1 + share)).clip(0.02, 1)]
    )


def k_output(
    op: KOutput, images: Mapping[str, Floats], frame: FrameValues, exact: bool
) -> tuple[Floats, ...]:
    scene, history = Scene(op.hdr, images, frame), Texture(images["previous_history"])
    width, height = history.size
    by_sub_pixel = images["previous_lumas"].reshape(height, width, 2, 2).transpose(0, 2, 1, 3)
    lumas = Texture(by_sub_pixel.reshape(2 * height, 2 * width, 1))
    table = op.filters[table_number(frame.sizes) % len(op.tables)].astype(np.float64)
    by_quad = images["values"].reshape(*images["values"].shape[:2], 2, 2, 10)

    def band(rows: Indices) -> list[Floats]:
        x, y = np.meshgrid(np.arange(width), rows)
        values = np.moveaxis(by_quad[y // 4, x // 4, y // 2 % 2, x // 2 % 2], -1, 0).astype(np.float64)
        pixels = centres(np.arange(width), rows)
        earlier = single(pixels + scene.motion(pixels))
        is_usable = scene.is_usable(earlier)
        earlier = np.where(is_usable, earlier, 0)
        old, kept = _old_lumas(scene, lumas, earlier, frame.sharpness), history.linear(earlier)
        level = (values[9] / 2).clip(-3, 3)
        trust = (0.5 + 0.5 * level * (level**2 + 27) / (9 * level**2 + 27)).clip(0, 1)
        is_usable &= np.isfinite(old[0] * old[1] + old[2] * old[3] + kept[0] * kept[1] + trust * kept[2])
        old, old_colour = (np.where(is_usable, each, 0) for each in (old, kept[:3]))
        trust, weight = (np.where(is_usable, each, 1) for each in (trust, kept[3]))
        share = weight + trust * (1 - weight)

        present = Present(scene, frame, pixels - 0.5, exact)
        colour = present.bilinear()
        new, confidence = present.filtered(
            np.moveaxis(table[_entries(colour[0], values, trust, share)], -1, 0)
        )
        is_finite = np.isfinite(colour[0] * new.prod(axis=0))
        new, new_colour = (np.where(is_finite, each, 0) for each in (new, colour[:3]))

        luma = old + _blend(present, h(single(share)), confidence) * (new - old)
        colour_share = h(0.0999755859375 + h(0.89990234375 * h(single(share))))
        mean_confidence = h(h(h(confidence[0] + confidence[2]) + h(confidence[1] + confidence[3])) / 4)
        mixed = old_colour + _blend(present, colour_share, mean_confidence) * (new_colour - old_colour)
        mean = luma.mean(axis=0)
        chroma = mixed[1:] * mean / np.maximum(mixed[0], 1e-5)

        shown, co, cg = np.array([mean, *chroma]) * scene.up(mean) / scene.exposure
        output = np.array([shown + co - cg, shown + cg, shown - co - cg, colour[3]])
        stretched = np.where(luma < _HIGHLIGHT, luma, _HIGHLIGHT + _STRETCH * (luma - _HIGHLIGHT))
        return [
            cut_f16(channels_last(output)),
            cut_f16(channels_last(_kept_colour(mean, chroma, weight + trust**2 * (1 - weight)))),
            stored(channels_last(stretched), "f16"),
        ]

    output, *state = assemble(height, 8 * width, band)
    return output[: frame.sizes.output[1], : frame.sizes.output[0]], *state, _feature(images["values"])
