"""HAT: Swin blocks with a convolutional branch, and after each group attention with overlapping keys."""

from collections.abc import Mapping

from d4r.graph.ops import Floats
from d4r.model import Model
from d4r.networks import swin
from d4r.networks.blocks import channel_gate
from d4r.networks.layers import Layers, kernel_of

NAME = "HAT"

_FIRST = "layers.0.residual_group.blocks.0"
_BRANCH_SHARE = 0.01


def _branch(net: Layers, x: str, name: str) -> str:
    x = net.conv(net.apply("gelu", net.conv(x, f"{name}.0")), f"{name}.2")
    gate = channel_gate(net, x, f"{name}.3.attention.1", f"{name}.3.attention.3")
    return net.apply("mul", x, net.affine(gate, _BRANCH_SHARE, 0))


def build(weights: Mapping[str, Floats]) -> Model | None:
    if not {f"{_FIRST}.conv_block.cab.0.weight", "relative_position_index_OCA"} <= weights.keys():
        return None
    net = Layers(weights, kernel_of(weights, "conv_first").shape[1])

    def hybrid(x: str, block: str, number: int) -> str:
        # Each reader gets a norm of its own, since attention's is never stored.
        branch = _branch(net, net.layer_norm(x, f"{block}.norm1"), f"{block}.conv_block.cab")
        normal = net.layer_norm(x, f"{block}.norm1")
        bias = swin.position_bias(net, f"{block}.attn", "relative_position_index_SA")
        attended = swin.attend(net, normal, f"{block}.attn", bias, is_shifted=number % 2 == 1)
        return swin.mlp(net, net.apply("add", net.apply("add", attended, x), branch), block)

    def overlapping(x: str, group: str) -> str:
        block = f"{group}.overlap_attn"
        bias = swin.position_bias(net, block, "relative_position_index_OCA")
        attended = swin.attend(net, net.layer_norm(x, f"{block}.norm1"), block, bias)
        return swin.mlp(net, net.apply("add", attended, x), block)

    window = swin.window_of(net, f"{_FIRST}.attn")
    return swin.restorer(net, NAME, lambda x: swin.groups_of(net, x, hybrid, overlapping), window)
