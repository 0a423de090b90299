"""SPAN: blocks whose result gates itself, and a pixel shuffle."""

from collections.abc import Mapping

import numpy as np

from d4r.errors import InputError
from d4r.graph.ops import Floats
from d4r.model import Model
from d4r.networks.blocks import MEAN_COLOUR
from d4r.networks.layers import Layers, count, kernel_of

NAME = "SPAN"

_RANGE = 255
_UNSHIFTED = "no_norm"
"""A marker that trainers leave where the input goes in as it is."""
_BRANCHES = ("conv.0", "conv.1", "conv.2", "sk")


def build(weights: Mapping[str, Floats]) -> Model | None:
    if not {"conv_cat.weight", "upsampler.0.weight"} <= weights.keys():
        return None
    folded = _folded(weights)
    blocks = count(folded, r"block_\d+\.c1_r\.weight")
    if not blocks:
        return None
    is_shifted = folded.pop(_UNSHIFTED, None) is None
    channels = kernel_of(folded, "conv_1").shape[1]
    net = Layers(folded, channels)
    x = net.input
    if is_shifted:
        if channels != len(MEAN_COLOUR):
            raise InputError(f"it looks like {NAME}, whose mean is for RGB, but takes {channels} channels")
        # The zero padding comes after this, so it cannot be folded into a bias.
        x = net.apply("mul", net.apply("sub", x, constant=MEAN_COLOUR), constant=_RANGE)
    features = [net.conv(x, "conv_1")]
    for block in (f"block_{number}" for number in range(1, blocks + 1)):
        inner = net.apply("silu", net.conv(features[-1], f"{block}.c1_r"))
        result = net.conv(net.apply("silu", net.conv(inner, f"{block}.c2_r")), f"{block}.c3_r")
        gate = net.apply("sub", net.apply("sigmoid", result), constant=0.5)
        features.append(net.apply("mul", net.apply("add", result, features[-1]), gate))
    joined = net.concat(features[0], net.conv(features[-1], "conv_2"), features[1], inner)
    return net.model(NAME, net.shuffle_to_picture(net.conv(net.conv(joined, "conv_cat"), "upsampler.0")))


def _folded(weights: Mapping[str, Floats]) -> dict[str, Floats]:
    """Fold each layer into one convolution. Beside training branches, a stored `eval_conv` may be stale."""
    folded = {name.replace(".eval_conv.", "."): array for name, array in weights.items()}
    for layer in (name.removesuffix(".sk.weight") for name in weights if name.endswith(".sk.weight")):
        widen, middle, narrow, skip = (
            kernel_of(weights, f"{layer}.{each}").astype(np.float64) for each in _BRANCHES
        )
        try:
            biases = [folded.pop(f"{layer}.{each}.bias").astype(np.float64) for each in _BRANCHES]
            widen, narrow, skip = (each.squeeze((2, 3)) for each in (widen, narrow, skip))
            weight = np.einsum("ob,bayx,ai->oiyx", narrow, middle, widen, optimize=True)
            weight[:, :, weight.shape[2] // 2, weight.shape[3] // 2] += skip
            bias = narrow @ (middle.sum(axis=(2, 3)) @ biases[0] + biases[1]) + biases[2] + biases[3]
        except (KeyError, ValueError):
            raise InputError(f"the training branches of {layer!r:.80} do not fit together") from None
        for each in _BRANCHES:
            del folded[f"{layer}.{each}.weight"]
        with np.errstate(over="ignore"):
            folded |= {f"{layer}.weight": weight.astype(np.float32), f"{layer}.bias": bias.astype(np.float32)}
    return folded
