"""DnCNN: convolutions with ReLU that predict a picture's noise. Its batch norms must be folded already."""

from collections.abc import Mapping

from d4r.graph.ops import Floats
from d4r.model import Model
from d4r.networks.layers import Layers

NAME = "DnCNN"


def build(weights: Mapping[str, Floats]) -> Model | None:
    layers = [f"model.{2 * place}" for place in range(len(weights) // 2)]
    if len(layers) < 2 or weights.keys() != {
        f"{layer}.{part}" for layer in layers for part in ("weight", "bias")
    }:
        return None
    first, last = (weights[f"{layer}.weight"] for layer in (layers[0], layers[-1]))
    if first.ndim != 4 or last.ndim != 4 or first.shape[1] != len(last):
        return None
    net = Layers(weights, len(last))
    x = net.input
    for layer in layers[:-1]:
        x = net.apply("relu", net.conv(x, layer))
    return net.model(NAME, net.apply("sub", net.input, net.conv(x, layers[-1])))
