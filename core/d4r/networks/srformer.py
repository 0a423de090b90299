"""SRFormer: large windows, in which each 2×2 pixels give one key, and an MLP with a depthwise filter."""

import math
from collections.abc import Mapping

import numpy as np

from d4r.graph import Canvas, Conv, WindowAttention
from d4r.graph.ops import Floats
from d4r.model import Model
from d4r.networks import swin
from d4r.networks.heads import by_head
from d4r.networks.layers import Layers, kernel_of
from d4r.networks.transformer import from_heads

NAME = "SRFormer"

_FIRST = "layers.0.residual_group.blocks.0.attn"


def _rolled(net: Layers, x: str) -> str:
    """Move the picture a pixel down and right, round its edges. One axis at a time can be tiled."""
    for origin in ((-1, 0), (0, -1)):
        x = net.add(Canvas(net.shapes[x].grid, origin, "wrap"), x)
    return x


def _attend(net: Layers, x: str, layer: str, *, is_shifted: bool) -> str:
    bias = swin.position_bias(net, layer, f"{layer}.aligned_relative_position_index")
    heads, side = len(bias), math.isqrt(bias.shape[1])
    shift, (own, pairs) = (
        side // 2 * is_shifted,
        (net.linear_weights(f"{layer}.{each}") for each in ("q", "kv")),
    )
    scale = np.float32((len(own[0]) / heads) ** -0.5)
    weight, term = (
        np.concatenate([by_head(each * scale, heads), its]) for each, its in zip(own, pairs, strict=True)
    )
    both, count = net.dense(x, weight, term), len(pairs[0])
    queries, quarters = (
        net.pick(both, range(len(weight))[each]) for each in (slice(-count), slice(-count, None))
    )
    # Each pixel of a 2×2 block gives a quarter of a key's channels, and of a value's.
    order = np.eye(4 * count, dtype=np.float32).reshape(4, 2, -1, 2, 2, count).transpose(1, 0, 2, 5, 3, 4)
    gathering = Conv(by_head(order.reshape(-1, count, 2, 2), 2 * heads), stride=(2, 2), padding=(0,) * 4)
    blocks = net.add(gathering, _rolled(net, quarters) if shift % 2 else quarters)
    op = WindowAttention(window=(side, side), bias=bias, shift=(shift, shift), key_step=2)
    return from_heads(net, net.add(op, queries, *net.split(blocks, 2)), f"{layer}.proj", heads)


def _mlp(net: Layers, x: str, layer: str) -> str:
    hidden = net.apply("gelu", net.linear(x, f"{layer}.fc1"))
    filtered = net.apply("gelu", net.conv(hidden, f"{layer}.dwconv.depthwise_conv.0"))
    return net.linear(net.apply("add", filtered, hidden), f"{layer}.fc2")


def build(weights: Mapping[str, Floats]) -> Model | None:
    if not {f"{_FIRST}.aligned_relative_position_index", f"{_FIRST}.kv.weight"} <= weights.keys():
        return None
    net = Layers(weights, kernel_of(weights, "conv_first").shape[1])

    def block(x: str, name: str, number: int) -> str:
        # A network that was trained on a single window has no shifts, and so no masks.
        is_shifted = net.has(f"{name}.attn_mask")
        net.ignore(f"{name}.attn_mask")
        x = net.apply(
            "add", _attend(net, net.layer_norm(x, f"{name}.norm1"), f"{name}.attn", is_shifted=is_shifted), x
        )
        return net.apply("add", _mlp(net, net.layer_norm(x, f"{name}.norm2"), f"{name}.mlp"), x)

    return swin.restorer(net, NAME, lambda x: swin.groups_of(net, x, block), 2 * swin.window_of(net, _FIRST))
