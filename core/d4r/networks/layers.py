"""Builds a graph from a checkpoint's named weights, in the calls that papers' code is written in."""

import math
import re
from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from d4r.errors import InputError
from d4r.graph import Concat, Conv, Elementwise, GraphBuilder, PixelShuffle, Resize
from d4r.graph.ops import Floats


def count(weights: Mapping[str, Floats], pattern: str) -> int:
    """How many of the names match a regular expression."""
    return sum(re.fullmatch(pattern, name) is not None for name in weights)


def kernel_of(weights: Mapping[str, Floats], layer: str) -> Floats:
    weight = weights.get(f"{layer}.weight")
    if weight is None or weight.ndim != 4 or not weight.size:
        raise InputError(f"it lacks the convolution {layer!r:.80}; the file is incomplete, or of a variant")
    return weight


class Layers(GraphBuilder):
    """Each call takes and returns a tensor's name."""

    def __init__(self, weights: Mapping[str, Floats], first_layer: str) -> None:
        self._weights, self._unused = weights, set(weights)
        self.input_channels = kernel_of(weights, first_layer).shape[1]
        super().__init__(self.input_channels)
        self._channels = {self.input: self.input_channels}

    def conv(self, source: str, layer: str) -> str:
        weight = kernel_of(self._weights, layer)
        self._unused -= {f"{layer}.weight", f"{layer}.bias"}
        self._channels[layer] = len(weight)
        return self.add(Conv(weight, self._weights.get(f"{layer}.bias")), source, name=layer)

    def apply(self, function: str, *inputs: str, constant: ArrayLike | None = None) -> str:
        """`constant` is one number, or one for each channel."""
        channels = self._channels[inputs[0]]
        values = None if constant is None else np.full(channels, constant, np.float32)
        return self._sized(self.add(Elementwise(function, values), *inputs), channels)

    def concat(self, *inputs: str) -> str:
        return self._sized(
            self.add(Concat(len(inputs)), *inputs), sum(map(self._channels.__getitem__, inputs))
        )

    def repeat_pixels(self, source: str, factor: int) -> str:
        return self._sized(self.add(Resize(factor, "nearest"), source), self._channels[source])

    def shuffle_to_picture(self, source: str) -> str:
        """With the factor that leaves as many channels as the input has."""
        factor = math.isqrt(self._channels[source] // self.input_channels)
        if self._channels[source] != self.input_channels * factor**2:
            raise InputError(
                f"{self._channels[source]} outputs are no enlargement of {self.input_channels} channels"
            )
        return self.add(PixelShuffle(factor), source)

    def check_all_used(self, architecture: str) -> None:
        """Weights left over would mean a variant, and a wrong picture."""
        if self._unused:
            raise InputError(
                f"it looks like {architecture}, but that has no {min(self._unused)!r:.80}; "
                "this variant is not supported"
            )

    def _sized(self, name: str, channels: int) -> str:
        self._channels[name] = channels
        return name
