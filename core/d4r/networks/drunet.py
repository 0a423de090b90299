"""DRUNet, the denoiser of DPIR: a U-Net of residual blocks, which is told the noise's level."""

from collections.abc import Mapping

from d4r.graph import Pool
from d4r.graph.ops import Floats
from d4r.model import Model
from d4r.networks.blocks import cropped, padded, with_noise_level
from d4r.networks.layers import Layers, kernel_of

NAME = "DRUNet"

_LEVELS = (1, 2, 3)


def _blocks(net: Layers, x: str, names: list[str]) -> str:
    for block in names:
        x = net.apply("add", net.conv(net.apply("relu", net.conv(x, f"{block}.res.0")), f"{block}.res.2"), x)
    return x


def _down(net: Layers, x: str, level: str) -> str:
    *blocks, last = net.numbered(level) or [level]
    x = _blocks(net, x, blocks)
    if net.weight(f"{last}.weight", 4).shape[2] == 2:
        return net.conv(x, last, stride=2, padding=0)
    return net.conv(net.add(Pool("mean", (2, 2), stride=(2, 2), padding=(0,) * 4), x), last)


def _up(net: Layers, x: str, level: str) -> str:
    first, *blocks = net.numbered(level) or [level]
    if net.weight(f"{first}.weight", 4).shape[2] == 2:
        x = net.conv_transposed(x, first, stride=2)
    else:
        x = net.shuffle(net.conv(x, first), 2) if first.endswith(".0") else net.conv(net.scale(x, 2), first)
    return _blocks(net, x, blocks)


def build(weights: Mapping[str, Floats]) -> Model | None:
    if not {"m_head.weight", "m_down1.0.res.0.weight", "m_tail.weight"} <= weights.keys():
        return None
    inputs, outputs = kernel_of(weights, "m_head").shape[1], len(kernel_of(weights, "m_tail"))
    net = Layers(weights, inputs - (inputs > outputs))
    picture = padded(net, net.input, 2 ** len(_LEVELS))
    skips = [net.conv(with_noise_level(net, picture) if inputs > outputs else picture, "m_head")]
    for level in _LEVELS:
        skips.append(_down(net, skips[-1], f"m_down{level}"))
    x = _blocks(net, skips[-1], net.numbered("m_body") or ["m_body"])
    for level in reversed(_LEVELS):
        x = _up(net, net.apply("add", x, skips.pop()), f"m_up{level}")
    return net.model(NAME, cropped(net, net.conv(net.apply("add", x, skips.pop()), "m_tail")))
