"""What DAT and RGT share: attention in oblong windows, lying and standing, and a gated MLP."""

import numpy as np

from d4r.errors import InputError
from d4r.graph import WindowAttention
from d4r.graph.ops import Floats
from d4r.networks.layers import Layers
from d4r.networks.transformer import looked_up


def heads_of(net: Layers, attention: str) -> int:
    return 2 * len(net.weight(f"{attention}.attns.0.pos.pos3.2.weight", 2))


def _table(net: Layers, offsets: Floats, layer: str) -> Floats:
    """A small MLP gives each offset's biases."""
    x = offsets
    for name in ("pos_proj", "pos1.2", "pos2.2", "pos3.2"):
        if name != "pos_proj":
            gain, term = (net.weight(f"{layer}.{name[:-1]}0.{each}", 1) for each in ("weight", "bias"))
            x = np.maximum(
                (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5) * gain + term, 0
            )
        weight, bias = net.linear_weights(f"{layer}.{name}")
        x = x @ weight.T + bias
    return x.astype(np.float32)


def attend(net: Layers, inputs: list[str], layer: str) -> str:
    """Half of the heads have each shape of window. Which blocks are shifted follows from their numbers."""
    group, block = (int(layer.split(".")[at]) for at in (1, 3))
    is_shifted, halves = block % 4 == (0 if group % 2 else 2), []
    for half in (0, 1):
        net.ignore(f"{layer}.attn_mask_{half}")
        offsets = net.weight(f"{layer}.attns.{half}.rpe_biases", 2)
        try:
            window = tuple(int(each) + 1 for each in offsets[-1])
            table = _table(net, offsets, f"{layer}.attns.{half}.pos")
        except (ValueError, OverflowError):
            raise InputError(f"the position biases of {layer!r:.80} do not fit together") from None
        bias = looked_up(table, net.weight(f"{layer}.attns.{half}.relative_position_index", 2))
        shift = tuple(each // 2 * is_shifted for each in window)
        op = WindowAttention(window=window, bias=bias, shift=shift, multiple=max(window))
        halves.append(net.add(op, *(net.split(each, 2)[half] for each in inputs)))
    return net.concat(*halves)


def gated_mlp(net: Layers, x: str, layer: str) -> str:
    kept, gate = net.split(net.apply("gelu", net.linear(x, f"{layer}.fc1")), 2)
    gate = net.conv(net.layer_norm(gate, f"{layer}.sg.norm"), f"{layer}.sg.conv")
    return net.linear(net.apply("mul", kept, gate), f"{layer}.fc2")
