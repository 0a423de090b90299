"""RCAN: groups of residual blocks, each of which weighs its channels by their means."""

import math
from collections.abc import Mapping

from d4r.graph.ops import Floats
from d4r.model import Model
from d4r.networks.blocks import channel_gate, cropped, padded, shuffles
from d4r.networks.layers import Layers, kernel_of

NAME = "RCAN"


def _group(net: Layers, source: str, group: str) -> str:
    *blocks, last = net.numbered(f"{group}.body") or [group]
    x = source
    for block in blocks:
        inner = net.conv(net.apply("relu", net.conv(x, f"{block}.body.0")), f"{block}.body.2")
        gate = channel_gate(net, inner, f"{block}.body.3.conv_du.0", f"{block}.body.3.conv_du.2")
        x = net.apply("add", net.apply("mul", inner, gate), x)
    return net.apply("add", net.conv(x, last), source)


def build(weights: Mapping[str, Floats]) -> Model | None:
    if not {"body.0.body.0.body.3.conv_du.0.weight", "tail.1.weight"} <= weights.keys():
        return None
    head, channels = "head.1" if "head.1.weight" in weights else "head.0", len(kernel_of(weights, "tail.1"))
    net, unshuffles = Layers(weights, channels), math.isqrt(kernel_of(weights, head).shape[1] // channels)
    # The first release works on values up to 255, less their mean.
    is_shifted, x = net.has("sub_mean.weight"), padded(net, net.input, max(unshuffles, 1))
    x = net.conv(net.affine(x, 255, 0), "sub_mean") if is_shifted else x
    x = first = net.conv(net.unshuffle(x, unshuffles) if unshuffles > 1 else x, head)
    *groups, last = net.numbered("body")
    for group in groups:
        x = _group(net, x, group)
    x = net.conv(shuffles(net, net.apply("add", net.conv(x, last), first), "tail.0"), "tail.1")
    return net.model(NAME, cropped(net, net.affine(net.conv(x, "add_mean"), 1 / 255, 0) if is_shifted else x))
