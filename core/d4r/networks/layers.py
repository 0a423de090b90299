"""Builds a graph from a checkpoint's named weights, in the calls that papers' code is written in."""

import math
import re
from bisect import bisect_left
from collections.abc import Mapping
from typing import Any

import numpy as np

from d4r.errors import InputError
from d4r.graph import Conv, GraphBuilder, Setting, Warp, WindowAttention
from d4r.graph.builder import spread
from d4r.graph.checks import check_array
from d4r.graph.ops import Floats, check_per_channel
from d4r.model import Model
from d4r.networks.heads import attend_across, by_head


def count(weights: Mapping[str, Floats], pattern: str) -> int:
    """Count the names that match a regular expression."""
    return sum(re.fullmatch(pattern, name) is not None for name in weights)


def kernel_of(weights: Mapping[str, Floats], layer: str) -> Floats:
    weight = weights.get(f"{layer}.weight")
    if weight is None or weight.ndim != 4 or not weight.size:
        raise InputError(f"it lacks the convolution {layer!r:.80}; the file is incomplete, or of a variant")
    return weight


def _settings(given: Mapping[str, Any]) -> dict[str, Any]:
    """One number may stand for a pair, or for all four sides."""
    counts = {"stride": 2, "dilation": 2, "padding": 4, "window": 2, "shift": 2}
    return {
        name: tuple(spread(name, value, counts[name]).tolist())
        if name in counts and value is not None
        else value
        for name, value in given.items()
    }


class Layers(GraphBuilder):
    """Each call takes and returns a tensor's name. The picture, which has so many channels, is `input`."""

    def __init__(self, weights: Mapping[str, Floats], channels: int) -> None:
        super().__init__(channels)
        self._weights, self._unused = weights, set(weights)
        self._names = sorted(weights)

    def has(self, name: str) -> bool:
        return name in self._weights

    def numbered(self, layer: str) -> list[str]:
        """Return the names LAYER.0, LAYER.1 and so on that have any weights."""
        start = bisect_left(self._names, f"{layer}.")
        own = self._names[start : bisect_left(self._names, f"{layer}/")]
        found = (re.match(r"\d{1,6}(?=\.)", name[len(layer) + 1 :]) for name in own)
        return [f"{layer}.{number}" for number in sorted({int(each[0]) for each in found if each})]

    def weight(self, name: str, axes: int | None = None) -> Floats:
        if name not in self._weights:
            raise InputError(f"it lacks the tensor {name!r:.80}; the file is incomplete, or of a variant")
        weight = self._weights[name]
        if axes is not None and (weight.ndim != axes or not weight.size):
            raise InputError(f"its tensor {name!r:.80} has the shape {weight.shape}, and needs {axes} axes")
        self._unused.discard(name)
        return weight

    def ignore(self, name: str) -> None:
        """Let a tensor go unused, such as a mask that was stored for one size of picture."""
        self._unused.discard(name)

    def linear_weights(self, layer: str) -> tuple[Floats, Floats]:
        """Return LAYER.weight as [output][input], and LAYER.bias or else zeros. It may be a 1×1 kernel."""
        is_kernel = np.shape(self._weights.get(f"{layer}.weight", 0))[2:] == (1, 1)
        weight, bias = self.weight(f"{layer}.weight", 4 if is_kernel else 2), f"{layer}.bias"
        term = self.weight(bias, 1) if self.has(bias) else np.zeros(len(weight), np.float32)
        check_per_channel(repr(bias), term, len(weight))
        return weight.reshape(weight.shape[:2]), term

    def linear(self, source: str, layer: str) -> str:
        outer, self.label = self.label, layer
        result, self.label = self.dense(source, *self.linear_weights(layer)), outer
        return result

    def layer_norm(self, source: str, layer: str, epsilon: float = 1e-5) -> str:
        """Normalise each pixel's channels, and apply LAYER.weight and LAYER.bias."""
        normal = self.normalise(source, epsilon, "channels")
        return self.affine(normal, self.weight(f"{layer}.weight"), self.weight(f"{layer}.bias"))

    def conv(self, source: str, layer: str, **settings: Any) -> str:
        """Add a convolution with LAYER.weight and any LAYER.bias. A depthwise one is told by its shape."""
        weight = kernel_of(self._weights, layer)
        groups: dict[str, Any] = {"groups": self.channels(source) if weight.shape[1] == 1 else 1}
        op = Conv(weight, self._bias(layer), **groups | _settings(settings))
        self._unused.discard(f"{layer}.weight")
        outer, self.label = self.label, layer
        result, self.label = self.convolve(source, op), outer
        return result

    def conv_transposed(self, source: str, layer: str, **settings: Any) -> str:
        """LAYER.weight is [input][output], as PyTorch has it. The padding is cut off the result."""
        weight = np.ascontiguousarray(self.weight(f"{layer}.weight", 4).swapaxes(0, 1))
        op = Conv(weight, self._bias(layer), **_settings({"padding": 0} | settings))
        return self.convolve_transposed(source, op)

    def _bias(self, layer: str) -> Floats | None:
        return self.weight(f"{layer}.bias") if self.has(f"{layer}.bias") else None

    def batch_norm_weights(self, layer: str, epsilon: float = 1e-5) -> tuple[Floats, Floats]:
        """Return the factor and the term that a trained batch norm comes to."""
        gain, bias, mean, variance = (
            self.weight(f"{layer}.{each}", 1) for each in ("weight", "bias", "running_mean", "running_var")
        )
        for name, each in (("bias", bias), ("running_mean", mean), ("running_var", variance)):
            check_per_channel(repr(f"{layer}.{name}"), each, len(gain))
        self.ignore(f"{layer}.num_batches_tracked")
        with np.errstate(all="ignore"):
            factor = gain / np.sqrt(variance + np.float32(epsilon))
            return factor, bias - mean * factor

    def batch_norm(self, source: str, layer: str, epsilon: float = 1e-5) -> str:
        return self.affine(source, *self.batch_norm_weights(layer, epsilon))

    def setting(self, name: str, default: float | None = None) -> str:
        """Return a channel of the picture's size, filled with a number that the user sets."""
        return self.add(Setting(name, default), self.input)

    def attention(self, queries: str, keys: str, values: str, **settings: Any) -> str:
        """Attend within windows. Heads may have any width, and the queries are scaled here."""
        op = WindowAttention(**_settings(settings))
        check_array("bias", op.bias, 3)
        width = self.channels(queries) // op.heads
        scaled = self.affine(queries, max(width, 1) ** -0.5, 0)
        inputs = (self._by_head(each, op.heads) for each in (scaled, keys, values))
        return self._from_heads(self.add(op, *inputs), op.heads, self.channels(values))

    def channel_attention(
        self, queries: str, keys: str, values: str, temperatures: Floats, **regions: int
    ) -> str:
        """Attend across channels, with a temperature for each head. `regions` is a `window` or a `period`."""
        heads, channels = np.size(temperatures), self.channels(values)
        inputs = [self._by_head(each, heads) for each in (queries, keys, values)]
        mixed = attend_across(
            self, inputs, np.asarray(temperatures, np.float32), channels // heads, **regions
        )
        return self._from_heads(mixed, heads, channels)

    def _by_head(self, source: str, heads: int) -> str:
        padded = by_head(np.eye(self.channels(source), dtype=np.float32), heads)
        return source if len(padded) == self.channels(source) else self.dense(source, padded)

    def _from_heads(self, source: str, heads: int, channels: int) -> str:
        return self.pick(
            source,
            np.arange(self.channels(source)).reshape(heads, -1)[:, : channels // heads].ravel().tolist(),
        )

    def sample(self, source: str, offsets: str, **settings: Any) -> str:
        """Sample at offsets, x and then y, that count the source's pixels."""
        return self.add(Warp(**settings), source, offsets)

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
            attends = any(isinstance(node.op, WindowAttention) for node in self.nodes.values())
            raise InputError(
                f"it looks like {architecture}, but that has no {min(self._unused)!r:.80}; "
                f"this variant is not supported{'' if attends else ', but its ONNX export may be'}"
            )
        return Model(name=architecture, architecture=architecture, graph=self.build(output))
