"""The blocks that SwinIR and its descendants share."""

import math
from collections.abc import Callable

import numpy as np

from d4r.errors import InputError
from d4r.graph import WindowAttention
from d4r.graph.ops import Floats
from d4r.model import Model
from d4r.networks.blocks import MEAN_COLOUR, cropped, leaky, padded, shuffles
from d4r.networks.layers import Layers
from d4r.networks.transformer import from_heads, into_heads, looked_up, offset_places, table_window

_SMALLEST = 16


def window_of(net: Layers, attention: str) -> int:
    return table_window(net.weight(f"{attention}.relative_position_bias_table", 2))


def position_bias(net: Layers, attention: str, index: str) -> Floats:
    """Some files leave out the index, if it is the usual one."""
    places = net.weight(index, 2) if net.has(index) else offset_places([window_of(net, attention)] * 2)
    return looked_up(net.weight(f"{attention}.relative_position_bias_table", 2), places)


def attend(net: Layers, source: str, layer: str, bias: Floats, *, is_shifted: bool = False) -> str:
    """Attend within square windows, whose size and whose keys' reach follow from the bias."""
    heads, (side, reach) = len(bias), map(math.isqrt, bias.shape[1:])
    inputs = net.split(into_heads(net, source, f"{layer}.qkv", heads, parts=3, is_scaled=True), 3)
    shift = (side // 2 * is_shifted,) * 2
    op = WindowAttention(window=(side, side), bias=bias, shift=shift, margin=(reach - side) // 2)
    return from_heads(net, net.add(op, *inputs), f"{layer}.proj", heads)


def mlp(net: Layers, x: str, block: str) -> str:
    hidden = net.apply("gelu", net.linear(net.layer_norm(x, f"{block}.norm2"), f"{block}.mlp.fc1"))
    return net.apply("add", net.linear(hidden, f"{block}.mlp.fc2"), x)


def swin_block(net: Layers, x: str, block: str, *, is_shifted: bool) -> str:
    bias = position_bias(net, f"{block}.attn", f"{block}.attn.relative_position_index")
    net.ignore(f"{block}.attn_mask")
    attended = attend(net, net.layer_norm(x, f"{block}.norm1"), f"{block}.attn", bias, is_shifted=is_shifted)
    return mlp(net, net.apply("add", attended, x), block)


def with_skip(net: Layers, x: str, layer: str, skip: str) -> str:
    """End a group with one convolution, a bottleneck of three, or none, and add what it began with."""
    if net.has(f"{layer}.0.weight"):
        x = net.conv(leaky(net, net.conv(leaky(net, net.conv(x, f"{layer}.0")), f"{layer}.2")), f"{layer}.4")
    elif net.has(f"{layer}.weight"):
        x = net.conv(x, layer)
    return net.apply("add", x, skip)


def groups_of(
    net: Layers,
    x: str,
    block: Callable[[str, str, int], str],
    end: Callable[[str, str], str] = lambda x, _: x,
) -> str:
    """Run each residual group. `block` gets its input, its name and its number, and `end` follows them."""
    for group in net.numbered("layers"):
        inner, blocks = x, net.numbered(f"{group}.residual_group.blocks") or net.numbered(f"{group}.blocks")
        for number, name in enumerate(blocks):
            inner = block(inner, name, number)
        x = with_skip(net, end(inner, f"{group}.residual_group"), f"{group}.conv", x)
    return x


def _reconstruct(net: Layers, x: str, picture: str) -> str:
    if net.has("conv_before_upsample.0.weight"):
        x = shuffles(net, leaky(net, net.conv(x, "conv_before_upsample.0"), 0.01), "upsample")
        for layer in filter(lambda name: net.has(f"{name}.weight"), ("conv_up1", "conv_up2", "conv_up3")):
            x = leaky(net, net.conv(net.scale(x, 2), layer))
        return net.conv(leaky(net, net.conv(x, "conv_hr")) if net.has("conv_hr.weight") else x, "conv_last")
    if net.has("upsample.0.weight"):
        return net.shuffle_to_picture(net.conv(x, "upsample.0"))
    return net.apply("add", net.conv(x, "conv_last"), picture)


def restorer(
    net: Layers,
    name: str,
    body: Callable[[str], str],
    multiple: int = 1,
    *,
    value_range: int = 1,
    unshuffles: int = 1,
) -> Model:
    """Put a body between SwinIR's ends, which mirror the picture to a `multiple` and crop the result."""
    if net.has("absolute_pos_embed"):
        raise InputError(
            f"this {name} has learnt a value for each place, so it suits only one size of picture"
        )
    mean = MEAN_COLOUR if net.channels(net.input) == 3 else np.zeros(1, np.float32)
    picture = padded(net, padded(net, net.input, unshuffles**2, _SMALLEST), multiple * unshuffles)
    picture = net.affine(picture, value_range, -mean * value_range)
    x = first = net.conv(net.unshuffle(picture, unshuffles) if unshuffles > 1 else picture, "conv_first")
    for norm in filter(lambda layer: net.has(f"{layer}.weight"), ("patch_embed.norm", "before_RG.1")):
        x = net.layer_norm(x, norm)
    x = with_skip(net, net.layer_norm(body(x), "norm"), "conv_after_body", first)
    return net.model(name, cropped(net, net.affine(_reconstruct(net, x, picture), 1 / value_range, mean)))
