"""From the network's values for a pixel to what steers the reconstruction."""

import numpy as np

from d4r.graph import FrameValues, Heads
from d4r.graph.ops import Floats
from d4r.graph.shapes import GRIDS
from d4r.graph.temporal import IMAGES
from d4r.reference import bands
from d4r.reference.primitives import blend_gate, sigmoid
from d4r.reference.rounding import Doubles, round_f16, stored
from d4r.reference.sampling import Texture, centres, channels_last, inside, pair, rescale


def _softmax(values: Doubles) -> Doubles:
    powers = np.exp(values - values.max(axis=0))
    return np.asarray(powers / powers.sum(axis=0))


def _shape(op: Heads, values: Doubles) -> Doubles:
    across, down = op.sharpness_limit * sigmoid(values[:2])
    return np.stack([across**2, down**2, across * down * np.tanh(op.correlation_gain * values[2])])


def _old_feature(previous: Texture, near: Texture, centre: Doubles, frame: FrameValues) -> Doubles:
    if frame.reset:
        return np.zeros(1)
    render, large = frame.sizes.input, GRIDS["reconstruction"].size(frame.sizes)
    place = rescale(centre - pair(frame.jitter), render, large) + near.texel(*centre)
    old = previous.linear(rescale(place, large, render) + pair(frame.previous_jitter))
    return np.where(inside(place, large), round_f16(old), 0)


def heads(op: Heads, images: dict[str, Floats], frame: FrameValues) -> tuple[Floats, ...]:
    (width, height), channels = frame.sizes.input, op.channels
    textures = {role: Texture(image) for role, image in images.items() if role != "values"}

    def band(y: bands.Indices) -> list[Floats]:
        values = np.moveaxis(images["values"][y, :width], -1, 0)
        gates, feature, blend, mix, shape = (values[list(each)].astype(np.float64) for each in channels)
        feature = np.tanh(feature)
        if channels.blend:
            centre, share = centres(np.arange(width), y), blend_gate(blend)
            old = _old_feature(textures["previous_feature"], textures["near"], centre, frame)
            feature = round_f16(round_f16(round_f16(1 - share) * old) + round_f16(share * round_f16(feature)))
        results = {
            "feature": feature,
            "gates": sigmoid(gates),
            "mix": _softmax(mix),
            "shape": _shape(op, shape),
        }
        return [stored(channels_last(result), IMAGES[role].storage) for role, result in results.items()]

    return bands.assemble(height, 12 * width, band)
