"""SwinIR: groups of Swin blocks, in which every other one has its windows shifted."""

from collections.abc import Mapping

from d4r.graph.ops import Floats
from d4r.model import Model
from d4r.networks import swin
from d4r.networks.blocks import unshuffle_factor
from d4r.networks.layers import Layers, kernel_of

NAME = "SwinIR"

_FIRST = "layers.0.residual_group.blocks.0.attn"
_JPEG_WINDOW = 7
"""The networks against JPEG's blocks have this window, and were trained on values up to 255."""


def build(weights: Mapping[str, Floats]) -> Model | None:
    weights = {name.replace("conv_first.1.", "conv_first."): each for name, each in weights.items()}
    own = {f"{_FIRST}.relative_position_bias_table", f"{_FIRST}.qkv.weight", "conv_first.weight"}
    if not own <= weights.keys() or any(".conv_block." in name for name in weights):
        return None
    inputs = kernel_of(weights, "conv_first").shape[1]
    outputs = len(kernel_of(weights, "conv_last")) if "conv_last.weight" in weights else inputs
    unshuffles = unshuffle_factor(inputs, outputs)
    net = Layers(weights, inputs // unshuffles**2)
    window = swin.window_of(net, _FIRST)

    def body(x: str) -> str:
        return swin.groups_of(
            net, x, lambda x, name, at: swin.swin_block(net, x, name, is_shifted=at % 2 == 1)
        )

    value_range = 255 if window == _JPEG_WINDOW else 1
    return swin.restorer(net, NAME, body, window, value_range=value_range, unshuffles=unshuffles)
