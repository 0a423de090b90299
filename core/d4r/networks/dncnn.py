"""DnCNN: convolutions with ReLU that predict a picture's noise. FDnCNN is told the noise's level."""

import re
from collections.abc import Mapping

from d4r.graph.ops import Floats
from d4r.model import Model
from d4r.networks.blocks import with_noise_level
from d4r.networks.layers import Layers

NAME = "DnCNN"

_EPSILON = 1e-4
_TENSOR = re.compile(r"model\.(\d{1,6})\.(weight|bias|running_mean|running_var|num_batches_tracked)")


def build(weights: Mapping[str, Floats]) -> Model | None:
    if "model.2.weight" not in weights or not all(map(_TENSOR.fullmatch, weights)):
        return None
    places = sorted({int(name.split(".")[1]) for name in weights})
    norms = {at for at in places if f"model.{at}.running_mean" in weights}
    layers = [at for at in places if at not in norms]
    first, last = (weights.get(f"model.{at}.weight") for at in (0, layers[-1] if layers else 0))
    if (
        first is None
        or last is None
        or (first.ndim, last.ndim) != (4, 4)
        or first.shape[1] - len(last) not in (0, 1)
    ):
        return None
    # The list has one place with no weights after each layer, for its ReLU.
    if layers[1:] != [at + 2 + (at + 1 in norms) for at in layers[:-1]]:
        return None
    net, is_told = Layers(weights, len(last)), first.shape[1] > len(last)
    x = with_noise_level(net, net.input) if is_told else net.input
    for at in layers[:-1]:
        x = net.conv(x, f"model.{at}")
        x = net.apply("relu", net.batch_norm(x, f"model.{at + 1}", _EPSILON) if at + 1 in norms else x)
    x = net.conv(x, f"model.{layers[-1]}")
    return net.model(NAME, x if is_told else net.apply("sub", net.input, x))
