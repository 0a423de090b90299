"""Builds a graph from a checkpoint's named weights, in the calls that papers' code is written in."""

import math
import re
from collections.abc import Mapping
from typing import Any

from d4r.errors import InputError
from d4r.graph import Conv, GraphBuilder
from d4r.graph.ops import Floats
from d4r.model import Model


def count(weights: Mapping[str, Floats], pattern: str) -> int:
    """Count the names that match a regular expression."""
    return sum(re.fullmatch(pattern, name) is not None for name in weights)


def kernel_of(weights: Mapping[str, Floats], layer: str) -> Floats:
    weight = weights.get(f"{layer}.weight")
    if weight is None or weight.ndim != 4 or not weight.size:
        raise InputError(f"it lacks the convolution {layer!r:.80}; the file is incomplete, or of a variant")
    return weight


class Layers(GraphBuilder):
    """Each call takes and returns a tensor's name. The picture, which has so many channels, is `input`."""

    def __init__(self, weights: Mapping[str, Floats], channels: int) -> None:
        super().__init__(channels)
        self._weights, self._unused = weights, set(weights)

    def weight(self, name: str) -> Floats:
        if name not in self._weights:
            raise InputError(f"it lacks the tensor {name!r:.80}; the file is incomplete, or of a variant")
        self._unused.discard(name)
        return self._weights[name]

    def conv(self, source: str, layer: str, **settings: Any) -> str:
        """Add a convolution with the weights LAYER.weight and, if there is one, LAYER.bias."""
        op = Conv(kernel_of(self._weights, layer), self._weights.get(f"{layer}.bias"), **settings)
        self._unused -= {f"{layer}.weight", f"{layer}.bias"}
        return self.add(op, source, name=None if layer in self.nodes else layer)

    def shuffle_to_picture(self, source: str) -> str:
        """Add a pixel shuffle by the factor that leaves as many channels as the input has."""
        outputs, channels = self.channels(source), self.channels(self.input)
        factor = math.isqrt(outputs // channels)
        if outputs != channels * factor**2:
            raise InputError(f"{outputs} outputs are no enlargement of {channels} channels")
        return self.shuffle(source, factor)

    def model(self, architecture: str, output: str) -> Model:
        """Weights left over would mean a variant, and a wrong picture, so they are refused."""
        if self._unused:
            raise InputError(
                f"it looks like {architecture}, but that has no {min(self._unused)!r:.80}; "
                "this variant is not supported, but its ONNX export may be"
            )
        return Model(name=architecture, architecture=architecture, graph=self.build(output))
