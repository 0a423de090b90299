"""OmniSR: attention between pixels and across channels, first within windows and then over a grid."""

from collections.abc import Mapping

import numpy as np

from d4r.graph import Conv, Interleave, WindowAttention
from d4r.graph.ops import Floats
from d4r.model import Model
from d4r.networks.blocks import channel_gate, cropped, padded, spatial_gate
from d4r.networks.heads import attend_across
from d4r.networks.layers import Layers, kernel_of
from d4r.networks.transformer import (
    filter_heads,
    from_heads,
    into_heads,
    looked_up,
    offset_places,
    table_window,
)

NAME = "OmniSR"

_HEADS, _USUAL_WINDOW, _SMALLEST, _EPSILON = 4, 8, 16, 1e-6
_TABLE = "fn.rel_pos_bias.weight"


def _inverted_bottleneck(net: Layers, x: str, layer: str) -> str:
    x = net.apply("gelu", net.conv(net.apply("gelu", net.conv(x, f"{layer}.0")), f"{layer}.2"))
    gate = channel_gate(net, x, f"{layer}.4.gate.1", f"{layer}.4.gate.3", "silu")
    return net.conv(net.apply("mul", x, gate), f"{layer}.5")


def _between_pixels(net: Layers, x: str, layer: str, side: int, *, on_grid: bool) -> str:
    """A grid's pixels are dealt into windows, and back again."""
    if net.has(f"{layer}.{_TABLE}"):
        bias = looked_up(net.weight(f"{layer}.{_TABLE}", 2), offset_places((side, side)))
    else:
        bias = np.zeros((_HEADS, side**2, side**2), np.float32)
    for axis in "yx" * on_grid:
        x = net.add(Interleave(axis, side), x)
    x = into_heads(
        net, net.layer_norm(x, f"{layer}.norm"), f"{layer}.fn.to_qkv", len(bias), parts=3, is_scaled=True
    )
    x = net.add(WindowAttention(window=(side, side), bias=bias), *net.split(x, 3))
    x = net.add(Interleave("x", side, undoes=True), x) if on_grid else x
    x = from_heads(net, x, f"{layer}.fn.to_out.0", len(bias))
    return net.add(Interleave("y", side, undoes=True), x) if on_grid else x


def _across_channels(net: Layers, source: str, layer: str, **regions: int) -> str:
    temperatures = net.weight(f"{layer}.fn.temperature", 3)
    heads, x = len(temperatures), net.layer_norm(source, f"{layer}.norm", _EPSILON)
    x = filter_heads(
        net, into_heads(net, x, f"{layer}.fn.qkv", heads, parts=3), f"{layer}.fn.qkv_dwconv", 3 * heads
    )
    x = attend_across(net, net.split(x, 3), temperatures, net.channels(source) // heads, **regions)
    return from_heads(net, x, f"{layer}.fn.project_out", heads)


def _gated_mlp(net: Layers, x: str, layer: str) -> str:
    halves = net.split(net.conv(net.layer_norm(x, f"{layer}.norm", _EPSILON), f"{layer}.fn.project_in"), 2)
    kernels = np.array_split(net.weight(f"{layer}.fn.dwconv.weight", 4), 2)
    gate, kept = (
        net.add(Conv(each, groups=len(each)), half) for half, each in zip(halves, kernels, strict=True)
    )
    return net.conv(net.apply("mul", net.apply("gelu", gate), kept), f"{layer}.fn.project_out")


def _block(net: Layers, x: str, block: str, side: int) -> str:
    x = net.apply("add", _inverted_bottleneck(net, x, f"{block}.0.fn"), x)
    for first, regions in ((2, {"window": side}), (8, {"period": side})):
        x = net.apply(
            "add", _between_pixels(net, x, f"{block}.{first}", side, on_grid="period" in regions), x
        )
        x = net.apply("add", _gated_mlp(net, x, f"{block}.{first + 2}"), x)
        x = net.apply("add", _across_channels(net, x, f"{block}.{first + 3}", **regions), x)
        x = net.apply("add", _gated_mlp(net, x, f"{block}.{first + 4}"), x)
    return x


def build(weights: Mapping[str, Floats]) -> Model | None:
    start = "residual_layer.0.residual_layer.0.layer"
    if not {f"{start}.0.fn.0.weight", "input.weight", "up.0.weight"} <= weights.keys():
        return None
    # A profiler left its counts in some files.
    weights = {
        name: each for name, each in weights.items() if not name.endswith(("total_ops", "total_params"))
    }
    net = Layers(weights, kernel_of(weights, "input").shape[1])
    table = f"{start}.2.{_TABLE}"
    side = table_window(net.weight(table, 2)) if net.has(table) else _USUAL_WINDOW
    x = first = net.conv(padded(net, padded(net, net.input, 1, _SMALLEST), side, border="constant"), "input")
    for group in net.numbered("residual_layer"):
        *blocks, last = net.numbered(f"{group}.residual_layer") or [group]
        inner = x
        for block in blocks:
            inner = _block(net, inner, f"{block}.layer", side)
        x = spatial_gate(net, net.apply("add", net.conv(inner, last), x), f"{group}.esa")
    x = net.conv(net.apply("add", net.conv(x, "output"), first), "up.0")
    return net.model(NAME, cropped(net, net.shuffle_to_picture(x)))
