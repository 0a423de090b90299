"""RLFN: residual blocks, each ending in attention that is worked out on a much smaller grid."""

from collections.abc import Mapping

from d4r.graph.ops import Floats
from d4r.model import Model
from d4r.networks.blocks import spatial_gate
from d4r.networks.layers import Layers, count, kernel_of

NAME = "RLFN"

_RANGE, _SLOPE = 255, 0.05


def build(weights: Mapping[str, Floats]) -> Model | None:
    if not {"block_1.c3_r.weight", "block_1.c5.weight", "block_1.esa.conv_f.weight"} <= weights.keys():
        return None
    net = Layers(weights, kernel_of(weights, "conv_1").shape[1])
    x = first = net.conv(net.apply("mul", net.input, constant=_RANGE), "conv_1")
    for block in (f"block_{number + 1}" for number in range(count(weights, r"block_\d+\.c5\.weight"))):
        inner = x
        for layer in ("c1_r", "c2_r", "c3_r"):
            inner = net.apply("prelu", net.conv(inner, f"{block}.{layer}"), constant=_SLOPE)
        x = spatial_gate(net, net.conv(net.apply("add", inner, x), f"{block}.c5"), f"{block}.esa")
    x = net.conv(net.apply("add", net.conv(x, "conv_2"), first), "upsampler.0")
    return net.model(NAME, net.shuffle_to_picture(net.apply("mul", x, constant=1 / _RANGE)))
