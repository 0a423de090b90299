"""RGT: attention in windows, and by turns attention of each pixel to a much reduced whole picture."""

from collections.abc import Mapping

import numpy as np

from d4r.graph import Canvas, Condense, GlobalAttention, Length
from d4r.graph.attention import CONDENSED_SIDE, CONDENSING_STEP
from d4r.graph.ops import Floats
from d4r.model import Model
from d4r.networks import oblong, swin
from d4r.networks.layers import Layers, kernel_of
from d4r.networks.transformer import filter_heads, from_heads, into_heads

NAME = "RGT"

_LEAST_ROUNDS = 2


def _local(net: Layers, x: str, layer: str, heads: int) -> str:
    inputs = net.split(into_heads(net, x, f"{layer}.qkv", heads, parts=3, is_scaled=True), 3)
    both = net.apply(
        "add", oblong.attend(net, inputs, layer), filter_heads(net, inputs[2], f"{layer}.get_v", heads)
    )
    return from_heads(net, both, f"{layer}.proj", heads)


def _global(net: Layers, x: str, layer: str, heads: int) -> str:
    small = x
    for _ in range(_LEAST_ROUNDS):
        small = net.conv(small, f"{layer}.reduction1", stride=CONDENSING_STEP, padding=0)
    # A large picture is reduced further. Ones that go through the same show how much of it is left.
    ones = net.affine(net.pick(small, [0]), 0, 1)
    blind = np.zeros((1, CONDENSING_STEP, CONDENSING_STEP), np.float32)
    is_left = net.add(Condense(blind, np.ones(1, np.float32)), ones)
    kernel, bias = net.weight(f"{layer}.reduction1.weight")[:, 0], net.weight(f"{layer}.reduction1.bias")
    small = net.conv(net.conv(net.add(Condense(kernel, bias), small), f"{layer}.dwconv"), f"{layer}.conv")
    small = net.apply("gelu", net.layer_norm(small, f"{layer}.norm_act.0"))
    keys, values = (into_heads(net, small, f"{layer}.{each}", heads) for each in "kv")
    values = net.apply("mul", values, is_left)
    values = net.apply("add", filter_heads(net, values, f"{layer}.cpe", heads), values)
    fixed = (net.add(Canvas((Length.fixed(CONDENSED_SIDE),) * 2), each) for each in (keys, values))
    queries = into_heads(net, x, f"{layer}.q", heads, is_scaled=True)
    attended = net.add(GlobalAttention(heads, CONDENSING_STEP**_LEAST_ROUNDS), queries, *fixed)
    return from_heads(net, attended, f"{layer}.proj", heads)


def build(weights: Mapping[str, Floats]) -> Model | None:
    if not {"layers.0.blocks.0.gamma", "layers.0.blocks.0.attn.get_v.weight"} <= weights.keys():
        return None
    net = Layers(weights, kernel_of(weights, "conv_first").shape[1])

    def block(source: str, name: str, number: int) -> str:
        heads = oblong.heads_of(net, f"{name.rpartition('.')[0]}.0.attn")
        attend = _global if number % 2 else _local
        x = net.apply(
            "add", attend(net, net.layer_norm(source, f"{name}.norm1"), f"{name}.attn", heads), source
        )
        x = net.apply("add", oblong.gated_mlp(net, net.layer_norm(x, f"{name}.norm2"), f"{name}.mlp"), x)
        return net.apply("add", x, net.affine(source, net.weight(f"{name}.gamma"), 0))

    return swin.restorer(net, NAME, lambda x: swin.groups_of(net, x, block))
