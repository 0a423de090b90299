"""PLKSR and RealPLKSR: blocks in which a large kernel filters a part of the channels."""

import math
from collections.abc import Mapping

import numpy as np

from d4r.graph.ops import Floats
from d4r.model import Model
from d4r.networks.blocks import dysample
from d4r.networks.layers import Layers, kernel_of

NAME = "PLKSR"

_REAL_MIXER, _FIRST_MIXER = "channel_mixer", "channe_mixer"
_NORM_GROUPS = 4


def _large_kernel(net: Layers, x: str, layer: str) -> str:
    """The sparse forms are sums of smaller kernels, each more dilated than the last, or of oblong ones."""
    whole = (f"{layer}.{each}" for each in ("conv", "mn_conv", "nm_conv", "nn_conv"))
    branches = [(name, 1) for name in whole if net.has(f"{name}.weight")]
    branches += [(name, gap) for gap, name in enumerate(net.numbered(f"{layer}.convs"), 1)]
    width = len(net.weight(f"{branches[0][0] if branches else layer}.weight", 4))
    own = net.pick(x, range(width))
    total, *others = (net.conv(own, name, dilation=gap) for name, gap in branches)
    for each in others:
        total = net.apply("add", total, each)
    return net.concat(total, net.pick(x, range(width, net.channels(x)))) if width < net.channels(x) else total


def _block(net: Layers, source: str, block: str, mixer: str) -> str:
    x = net.layer_norm(source, f"{block}.layer_norm", 1e-6) if net.has(f"{block}.layer_norm.bias") else source
    x = net.apply("mish" if mixer == _REAL_MIXER else "gelu", net.conv(x, f"{block}.{mixer}.0"))
    x = _large_kernel(net, net.conv(x, f"{block}.{mixer}.2"), f"{block}.lk")
    if net.has(f"{block}.attn.f.0.weight"):
        x = net.apply("mul", x, net.apply("sigmoid", net.conv(x, f"{block}.attn.f.0")))
    x = net.conv(x, f"{block}.refine")
    if net.has(f"{block}.norm.weight"):
        x = net.normalise(x, 1e-5, "y", "x", groups=_NORM_GROUPS)
        x = net.affine(x, net.weight(f"{block}.norm.weight"), net.weight(f"{block}.norm.bias"))
    return net.apply("add", x, source)


def build(weights: Mapping[str, Floats]) -> Model | None:
    mixer = next(
        (each for each in (_REAL_MIXER, _FIRST_MIXER) if f"feats.1.{each}.0.weight" in weights), None
    )
    if not mixer:
        return None
    channels = kernel_of(weights, "feats.0").shape[1]
    net = Layers(weights, channels)
    first, *blocks, last = net.numbered("feats")
    x = net.conv(net.input, first)
    for block in blocks:
        x = _block(net, x, block, mixer)
    x = net.conv(x, last)
    scale = math.isqrt(net.channels(x) // channels)
    if net.has("to_img.init_pos"):
        x = net.apply("add", x, net.pick(net.input, np.arange(channels).repeat(scale**2).tolist()))
        x = dysample(net, x, "to_img", channels if scale % 2 else 4)
    else:
        x = net.apply("add", net.shuffle_to_picture(x), net.scale(net.input, scale))
    return net.model(f"Real{NAME}" if mixer == _REAL_MIXER else NAME, x)
