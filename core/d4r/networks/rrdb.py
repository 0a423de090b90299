"""ESRGAN's RRDBNet: dense blocks within residual blocks, and then doublings."""

import math
import re
from collections.abc import Mapping

from d4r.graph.ops import Floats
from d4r.model import Model
from d4r.networks.blocks import leaky, unshuffle_factor
from d4r.networks.layers import Layers, count, kernel_of

NAME = "RRDBNet"

_RESIDUAL_SHARE = 0.2
# The spellings of ESRGAN's two releases → BasicSR's.
_RESPELLINGS = [
    (r"^model\.0\.", "conv_first."),
    (r"^(?:model\.1\.sub|RRDB_trunk)\.(\d+)\.RDB(\d)\.(conv\d|conv1x1)\.(?:0\.)?", r"body.\1.rdb\2.\3."),
    (r"^(?:model\.1\.sub\.\d+|trunk_conv)\.", "conv_body."),
    (r"^upconv(\d)\.", r"conv_up\1."),
    (r"^HRconv\.", "conv_hr."),
]


def _respelt(weights: Mapping[str, Floats]) -> dict[str, Floats]:
    # The first release numbers the layers after the body by their places in one list.
    tail = sorted({int(found[1]) for name in weights if (found := re.match(r"model\.([2-9]|\d\d)\.", name))})
    names = [*(f"conv_up{number}" for number in range(1, len(tail) - 1)), "conv_hr", "conv_last"]
    rules = [
        *_RESPELLINGS,
        *((rf"^model\.{place}\.", f"{name}.") for place, name in zip(tail, names, strict=False)),
    ]
    respelt = {}
    for name, array in weights.items():
        for pattern, spelling in rules:
            name = re.sub(pattern, spelling, name)
        respelt[name] = array
    return respelt


def _dense_block(net: Layers, source: str, block: str) -> str:
    """ESRGAN+ has a short cut to the second layer's result, and from there to the fourth's."""
    gathered, short_cut = source, net.has(f"{block}.conv1x1.weight") and net.conv(source, f"{block}.conv1x1")
    for number in range(1, 5):
        grown = leaky(net, net.conv(gathered, f"{block}.conv{number}"))
        if short_cut and number % 2 == 0:
            grown = short_cut = net.apply("add", grown, short_cut)
        gathered = net.concat(gathered, grown)
    return _residual(net, source, net.conv(gathered, f"{block}.conv5"))


def _residual(net: Layers, source: str, change: str) -> str:
    return net.apply("add", net.apply("mul", change, constant=_RESIDUAL_SHARE), source)


def build(weights: Mapping[str, Floats]) -> Model | None:
    if not any(".rdb1.conv1." in name.lower() for name in weights):
        return None
    weights = _respelt(weights)
    if "conv_first.weight" not in weights:
        return None
    inputs, outputs = kernel_of(weights, "conv_first").shape[1], len(kernel_of(weights, "conv_last"))
    # Real-ESRGAN's ×2 and ×1 are the ×4 network after a pixel unshuffle.
    factor = unshuffle_factor(inputs, outputs)
    net = Layers(weights, inputs // factor**2)
    x = first = net.conv(net.unshuffle(net.input, factor) if factor > 1 else net.input, "conv_first")
    for block in range(count(weights, r"body\.\d+\.rdb1\.conv1\.weight")):
        inner = x
        for number in (1, 2, 3):
            inner = _dense_block(net, inner, f"body.{block}.rdb{number}")
        x = _residual(net, x, inner)
    x = net.apply("add", net.conv(x, "conv_body"), first)
    for number in range(1, count(weights, r"conv_up\d\.weight") + 1):
        layer = f"conv_up{number}"
        factor = math.isqrt(len(kernel_of(weights, layer)) // net.channels(x))
        x = leaky(
            net, net.shuffle(net.conv(x, layer), factor) if factor > 1 else net.conv(net.scale(x, 2), layer)
        )
    x = leaky(net, net.conv(x, "conv_hr"))
    return net.model(NAME, net.conv(x, "conv_last"))
