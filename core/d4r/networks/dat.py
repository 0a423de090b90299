"""DAT: attention in windows and across channels by turns, each crossed with a convolutional branch."""

from collections.abc import Mapping

from d4r.graph.ops import Floats
from d4r.model import Model
from d4r.networks import oblong, swin
from d4r.networks.heads import attend_across
from d4r.networks.layers import Layers, kernel_of
from d4r.networks.transformer import filter_heads, from_heads, into_heads

NAME = "DAT"


def _spatial_gate(net: Layers, x: str, layer: str, heads: int) -> str:
    narrow = net.apply("gelu", net.batch_norm(from_heads(net, x, f"{layer}.0", heads), f"{layer}.1"))
    return net.apply("sigmoid", net.linear(narrow, f"{layer}.3"))


def _channel_gate(net: Layers, x: str, layer: str, heads: int) -> str:
    narrow = net.batch_norm(
        from_heads(net, net.reduce(x, "mean", "y", "x"), f"{layer}.1", heads), f"{layer}.2"
    )
    return net.apply("sigmoid", into_heads(net, net.apply("gelu", narrow), f"{layer}.4", heads))


def _attend(net: Layers, x: str, layer: str) -> str:
    is_spatial = not net.has(f"{layer}.temperature")
    heads = oblong.heads_of(net, layer) if is_spatial else len(net.weight(f"{layer}.temperature", 3))
    inputs = net.split(into_heads(net, x, f"{layer}.qkv", heads, parts=3, is_scaled=is_spatial), 3)
    local = net.apply("gelu", filter_heads(net, inputs[2], f"{layer}.dwconv.0", heads, f"{layer}.dwconv.1"))
    # The branch that knows of places gates the other by pixel, and is gated by channel in return.
    if is_spatial:
        by_place, by_channel = oblong.attend(net, inputs, layer), local
    else:
        across = attend_across(net, inputs, net.weight(f"{layer}.temperature"), net.channels(x) // heads)
        by_place, by_channel = local, across
    gated = (
        net.apply("mul", by_place, _channel_gate(net, by_channel, f"{layer}.channel_interaction", heads)),
        net.apply("mul", by_channel, _spatial_gate(net, by_place, f"{layer}.spatial_interaction", heads)),
    )
    return from_heads(net, net.apply("add", *gated), f"{layer}.proj", heads)


def build(weights: Mapping[str, Floats]) -> Model | None:
    if not {"before_RG.1.weight", "layers.0.blocks.0.attn.spatial_interaction.0.weight"} <= weights.keys():
        return None
    net = Layers(weights, kernel_of(weights, "conv_first").shape[1])

    def block(x: str, name: str, number: int) -> str:
        x = net.apply("add", _attend(net, net.layer_norm(x, f"{name}.norm1"), f"{name}.attn"), x)
        return net.apply("add", oblong.gated_mlp(net, net.layer_norm(x, f"{name}.norm2"), f"{name}.ffn"), x)

    return swin.restorer(net, NAME, lambda x: swin.groups_of(net, x, block))
