"""SAFMN: each quarter of the channels is filtered at a scale of its own, and together they gate the rest."""

from collections.abc import Mapping

from d4r.graph import Pool
from d4r.graph.ops import Floats
from d4r.model import Model
from d4r.networks.blocks import cropped, padded
from d4r.networks.layers import Layers, kernel_of

NAME = "SAFMN"

_LEVELS, _EPSILON = 4, 1e-6


def _modulate(net: Layers, x: str, layer: str) -> str:
    levels = []
    for level, own in enumerate(net.split(x, _LEVELS)):
        step = (2**level,) * 2
        small = net.add(Pool("max", step, stride=step, padding=(0,) * 4), own) if level else own
        filtered = net.conv(small, f"{layer}.mfr.{level}")
        levels.append(net.scale(filtered, step) if level else filtered)
    return net.apply("mul", net.apply("gelu", net.conv(net.concat(*levels), f"{layer}.aggr")), x)


def build(weights: Mapping[str, Floats]) -> Model | None:
    if not {"to_feat.weight", "feats.0.safm.mfr.3.weight", "feats.0.ccm.ccm.2.weight"} <= weights.keys():
        return None
    net = Layers(weights, kernel_of(weights, "to_feat").shape[1])
    x = first = net.conv(padded(net, net.input, 2 ** (_LEVELS - 1)), "to_feat")
    for block in net.numbered("feats"):
        x = net.apply(
            "add", _modulate(net, net.layer_norm(x, f"{block}.norm1", _EPSILON), f"{block}.safm"), x
        )
        hidden = net.conv(net.layer_norm(x, f"{block}.norm2", _EPSILON), f"{block}.ccm.ccm.0")
        x = net.apply("add", net.conv(net.apply("gelu", hidden), f"{block}.ccm.ccm.2"), x)
    result = net.shuffle_to_picture(net.conv(net.apply("add", x, first), "to_img.0"))
    return net.model(NAME, cropped(net, result))
