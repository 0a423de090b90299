"""Blocks that several architectures share."""

import math

import numpy as np

from d4r.errors import InputError
from d4r.graph import Canvas, GraphBuilder, Length, Pool, Setting
from d4r.networks.layers import Layers

MEAN_COLOUR = np.array([0.4488, 0.4371, 0.4040], np.float32)
"""This is the mean of DIV2K, the set that most upscalers were first trained on."""
NOISE, USUAL_NOISE = "noise", 15
"""Denoisers that are told their noise take its standard deviation by this name, in levels of 255."""


def leaky(net: Layers, x: str, slope: float = 0.2) -> str:
    return net.apply("prelu", x, constant=slope)


def padded(net: Layers, picture: str, multiple: int = 1, minimum: int = 1, border: str = "reflect") -> str:
    """Grow the picture at the right and the bottom. It may have been grown before."""
    old = net.shapes[picture].grid[0]
    length = Length(multiple=math.lcm(multiple, old.multiple), minimum=max(minimum, old.minimum))
    return picture if length == old else net.add(Canvas((length, length), border=border), picture)


def cropped(net: Layers, result: str) -> str:
    """Take off what grew out of the padding."""
    size = (Length() * net.shapes[result].scale,) * 2
    return result if net.shapes[result].grid == size else net.add(Canvas(size), result)


def unshuffle_factor(inputs: int, outputs: int) -> int:
    """A first layer that takes 4 or 16 times the picture's channels follows a pixel unshuffle."""
    return {4 * outputs: 2, 16 * outputs: 4}.get(inputs, 1)


def with_noise_level(net: GraphBuilder, picture: str) -> str:
    level = net.add(Setting(NOISE, USUAL_NOISE), picture)
    return net.concat(picture, net.affine(level, 1 / 255, 0))


def channel_gate(net: Layers, x: str, squeeze: str, excite: str, function: str = "relu") -> str:
    """Squeeze and excitation: a factor for each channel, from the means of the whole picture."""
    narrow = net.apply(function, net.linear(net.reduce(x, "mean", "y", "x"), squeeze))
    return net.apply("sigmoid", net.linear(narrow, excite))


def spatial_gate(net: Layers, source: str, esa: str) -> str:
    """Enhanced spatial attention, which is worked out on a much smaller grid."""
    narrow = net.conv(source, f"{esa}.conv1")
    small = net.conv(narrow, f"{esa}.conv2", stride=2, padding=0)
    small = net.conv(net.add(Pool("max", (7, 7), stride=(3, 3), padding=(0,) * 4), small), f"{esa}.conv3")
    wide = net.stretch(small, net.shapes[source].grid, "bilinear")
    gate = net.conv(net.apply("add", wide, net.conv(narrow, f"{esa}.conv_f")), f"{esa}.conv4")
    return net.apply("mul", source, net.apply("sigmoid", gate))


def shuffles(net: Layers, x: str, upsampler: str) -> str:
    """Enlarge in steps, each a convolution and a pixel shuffle that leave as many channels."""
    for layer in net.numbered(upsampler):
        wider = net.conv(x, layer)
        x = net.shuffle(wider, math.isqrt(net.channels(wider) // net.channels(x)))
    return x


def dysample(net: Layers, x: str, layer: str, groups: int) -> str:
    """DySample: each group of channels is enlarged by sampling at offsets of its own.

    The last 1×1 convolution comes first here, which is the same and leaves far fewer channels to sample.
    """
    scope = net.apply("sigmoid", net.linear(x, f"{layer}.scope"))
    learnt = net.affine(net.apply("mul", net.linear(x, f"{layer}.offset"), scope), 0.5, 0)
    starts = net.weight(f"{layer}.init_pos").ravel()
    scale = math.isqrt(len(starts) // (2 * groups))
    if not 0 < len(starts) == 2 * groups * scale**2 == net.channels(learnt) or net.channels(x) % groups:
        raise InputError(f"its DySample does not have {groups} groups; this variant is not supported")
    centres = (np.indices((scale, scale))[::-1, None] + 0.5) / scale - 0.5
    offsets = net.shuffle(
        net.affine(learnt, 1, (starts.reshape(2, groups, scale, scale) - centres).ravel()), scale
    )
    end, channels = f"{layer}.end_conv", net.channels(x)
    weight, bias = (
        net.linear_weights(end) if net.has(f"{end}.weight") else (np.eye(channels, dtype=np.float32), 0)
    )
    first, *others = (
        net.sample(
            net.dense(own, weight[:, group * channels // groups :][:, : channels // groups]),
            net.pick(offsets, [group, groups + group]),
        )
        for group, own in enumerate(net.split(x, groups))
    )
    for each in others:
        first = net.apply("add", first, each)
    return net.affine(first, 1, bias)
