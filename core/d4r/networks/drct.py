"""DRCT: ESRGAN's dense blocks, with a Swin block in place of each convolution."""

import math
from collections.abc import Mapping

from d4r.graph.ops import Floats
from d4r.model import Model
from d4r.networks import swin
from d4r.networks.blocks import leaky
from d4r.networks.layers import Layers, kernel_of

NAME = "DRCT"

_RESIDUAL_SHARE = 0.2
_MULTIPLE = 16


def _dense_group(net: Layers, source: str, group: str) -> str:
    def step(x: str, number: int) -> str:
        # A network that was trained on a single window has no shifts, and so no masks.
        is_shifted = number % 2 == 0 and net.has(f"{group}.swin{number}.attn_mask")
        attended = swin.swin_block(net, x, f"{group}.swin{number}", is_shifted=is_shifted)
        return net.conv(attended, f"{group}.adjust{number}")

    gathered = source
    for number in range(1, 5):
        gathered = net.concat(gathered, leaky(net, step(gathered, number)))
    return net.apply("add", net.affine(step(gathered, 5), _RESIDUAL_SHARE, 0), source)


def build(weights: Mapping[str, Floats]) -> Model | None:
    if not {"layers.0.swin1.attn.qkv.weight", "layers.0.adjust5.weight"} <= weights.keys():
        return None
    net = Layers(weights, kernel_of(weights, "conv_first").shape[1])

    def body(x: str) -> str:
        for group in net.numbered("layers"):
            x = _dense_group(net, x, group)
        return x

    return swin.restorer(net, NAME, body, math.lcm(_MULTIPLE, swin.window_of(net, "layers.0.swin1.attn")))
