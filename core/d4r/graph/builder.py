"""Builds a picture network from calls that each take and return a tensor's name.

What frameworks have as layers of their own, and the graph does not, is spelt out here, once for all formats.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from d4r.errors import InputError
from d4r.graph.attention import LayerNorm
from d4r.graph.axes import Length
from d4r.graph.fitting import fitted
from d4r.graph.geometry import Canvas, PixelShuffle, PixelUnshuffle, Resize
from d4r.graph.graph import MAX_NODES, Graph, Node, infer
from d4r.graph.ops import (
    MAX_CHANNELS,
    MAX_CONCATENATED,
    MAX_SCALE,
    Channels,
    Concat,
    Elementwise,
    Floats,
    Input,
    Op,
    Reduce,
)
from d4r.graph.shapes import Shape
from d4r.graph.windows import MAX_PADDING, Conv

_MAX_WEIGHTS = 1 << 26
"""This limits a layer whose weights are made here, and so are not bounded by a file's length."""


def spread(name: str, given: ArrayLike, count: int) -> NDArray[Any]:
    """Repeat one number, or a y and an x, up to so many."""
    with suppress(ValueError):
        numbers = np.atleast_1d(given)
        if numbers.dtype.kind in "iuf" and numbers.ndim == 1 and len(numbers) in (1, 2, count):
            return np.resize(numbers, count)
    many = "one number, or two for y and x" + ", or four for top, left, bottom and right" * (count == 4)
    raise InputError(f"a {name} must be {many}, not {given!r:.40}")


class GraphBuilder:
    def __init__(self, channels: int) -> None:
        self.nodes: dict[str, Node] = {}
        self.shapes: dict[str, Shape] = {}
        self.label: str | None = None
        """The name for the next nodes, which is numbered if there are several."""
        self.multiple = 1
        """The network is right only for inputs whose width and height are multiples of this."""
        self.input = self.add(Input(channels), name="input")

    def add(self, op: Op, *inputs: str, name: str | None = None) -> str:
        if len(self.nodes) >= MAX_NODES:
            raise InputError(f"it has more than {MAX_NODES} nodes")
        if name is None:
            name = self.label or f"{op.kind}{len(self.nodes)}"
            while name in self.nodes:
                name = f"{name}:{len(self.nodes)}"
        node = Node(name, op, inputs)
        self.shapes |= infer(node, self.shapes)
        self.nodes[name] = node
        self.multiple = math.lcm(self.multiple, *(axis.assumes for axis in self.shapes[name].axes))
        return name

    def channels(self, tensor: str) -> int:
        return self.shapes[tensor].channels

    def graph(self, output: str | None = None) -> Graph:
        """The graph as it stands, which may suit only some sizes. The last node is the output by default."""
        if output == self.input or len(self.nodes) == 1:
            output = self.add(Resize(1), self.input)
        nodes = list(self.nodes.values())
        return Graph(nodes[: list(self.nodes).index(output) + 1] if output else nodes)

    def build(self, output: str | None = None) -> Graph:
        """The graph for pictures of any size."""
        return fitted(self.graph(output), self.multiple)

    # Values

    def apply(self, function: str, *inputs: str, constant: ArrayLike | None = None) -> str:
        """`constant` is one number, or one for each channel."""
        if constant is None:
            return self.add(Elementwise(function), *inputs)
        with np.errstate(over="ignore"):
            values = np.asarray(constant, np.float32).reshape(-1)
        source, channels = inputs[0], self.channels(inputs[0])
        if channels == 1 < len(values) <= MAX_CHANNELS:
            source = self.pick(source, [0] * len(values))
        return self.add(
            Elementwise(function, values.repeat(channels) if len(values) == 1 else values), source
        )

    def combine(self, function: str, first: "str | ArrayLike", second: "str | ArrayLike") -> str:
        """A function of two operands, either of which may be a constant."""
        if isinstance(first, str):
            if isinstance(second, str):
                return self.apply(function, first, second)
            if (
                function == "pow"
                and np.size(second) == 1
                and (power := np.asarray(second).item()) in (0.5, 2, 3)
            ):
                lower = self.apply("sqrt", first) if power == 0.5 else self.apply("mul", first, first)
                return self.apply("mul", lower, first) if power == 3 else lower
            return self.apply(function, first, constant=second)
        assert isinstance(second, str)
        if function == "sub":
            return self.affine(second, -1, first)
        if function == "div":
            return self.apply("mul", self.apply("reciprocal", second), constant=first)
        if function == "pow":
            with np.errstate(all="ignore"):
                return self.apply("exp", self.apply("mul", second, constant=np.log(first)))
        return self.apply(function, second, constant=first)

    def affine(self, source: str, factor: ArrayLike, term: ArrayLike) -> str:
        for function, constant, neutral in (("mul", factor, 1), ("add", term, 0)):
            if np.any(np.asarray(constant) != neutral):
                source = self.apply(function, source, constant=constant)
        return source

    def clip(self, source: str, low: float | None, high: float | None) -> str:
        """A bound that is None, or as large as a float can be, is none."""
        for function, bound in (("max", low), ("min", high)):
            if bound is not None and not abs(bound) >= 3e38:
                source = self.apply(function, source, constant=bound)
        return source

    def hard_sigmoid(self, source: str, slope: float, middle: float) -> str:
        return self.clip(self.affine(source, slope, middle), 0, 1)

    def celu(self, source: str, depth: float) -> str:
        if depth < 0:  # Dividing by it would swap the two halves.
            bent = self.apply("exp", self.affine(self.clip(source, None, 0), 1 / depth, 0))
            return self.apply("add", self.apply("relu", source), self.affine(bent, depth, -depth))
        return self.affine(self.apply("elu", self.affine(source, 1 / depth, 0), constant=1), depth, 0)

    def concat(self, *inputs: str) -> str:
        result, *rest = inputs
        for at in range(0, len(rest), MAX_CONCATENATED - 1):
            more = rest[at : at + MAX_CONCATENATED - 1]
            result = self.add(Concat(1 + len(more)), result, *more)
        return result

    def pick(self, source: str, channels: Sequence[int]) -> str:
        indices, node = tuple(map(int, channels)), self.nodes[source]
        if indices == tuple(range(self.channels(source))):
            return source
        if isinstance(node.op, Channels) and all(0 <= at < len(node.op.indices) for at in indices):
            return self.pick(node.inputs[0], [node.op.indices[at] for at in indices])
        return self.add(Channels(indices), source)

    def split(self, source: str, parts: int) -> list[str]:
        """Cut the channels into equal parts."""
        each, rest = divmod(self.channels(source), parts)
        if rest:
            raise InputError(f"{self.channels(source)} channels do not make {parts} equal parts")
        return [self.pick(source, range(at * each, (at + 1) * each)) for at in range(parts)]

    def reduce(self, source: str, function: str, *axes: str) -> str:
        # Rows lie together in memory, so they are the quickest to go first.
        for axis in sorted(set(axes), key=("x", "y", "channels").index):
            source = self.add(Reduce(function, axis), source)
        return source

    def normalise(self, source: str, epsilon: float, *axes: str, groups: int | None = None) -> str:
        """Normalise to mean 0 and variance 1 over some axes, and within `groups` groups of channels."""
        channels = self.channels(source)
        if set(axes) == {"channels"} and groups is None:
            return self.add(LayerNorm(float(epsilon)), source)
        if groups is not None and (groups < 1 or channels % groups):
            raise InputError(f"{channels} channels do not make {groups} equal groups")

        def mean(values: str) -> str:
            values = self.reduce(values, "mean", *axes)
            if groups in (None, channels):
                return values
            assert groups
            shares = np.full((channels, channels // groups, 1, 1), groups / channels, np.float32)
            return self.add(Conv(shares, groups=groups), values)

        # Centring twice is quicker than storing the centred picture.
        middle = mean(source)
        centred, again = (self.apply("sub", source, middle) for _ in range(2))
        variance = mean(self.apply("mul", centred, centred))
        return self.apply("div", again, self.apply("sqrt", self.apply("add", variance, constant=epsilon)))

    # Sizes

    def pad(
        self, source: str, padding: int | Sequence[int], border: str = "constant", value: float = 0.0
    ) -> str:
        """Pad the top, left, bottom and right. A negative amount crops."""
        top, left, bottom, right = map(int, spread("padding", padding, 4))
        if not (top or left or bottom or right):
            return source
        height, width = self.shapes[source].grid
        size = (height + (top + bottom), width + (left + right))
        return self.add(Canvas(size, (-top, -left), border, value), source)

    def shuffle(self, source: str, factor: int, *, channels_first: bool = True) -> str:
        """PyTorch has a block's channels first. TensorFlow has its pixels first."""
        if not channels_first and factor > 0 and self.channels(source) % factor**2 == 0:
            source = self.pick(
                source, np.arange(self.channels(source)).reshape(factor**2, -1).T.ravel().tolist()
            )
        return self.add(PixelShuffle(factor), source)

    def unshuffle(self, source: str, factor: int, *, channels_first: bool = True) -> str:
        result = self.add(PixelUnshuffle(factor), source)
        if channels_first:
            return result
        return self.pick(result, np.arange(self.channels(result)).reshape(-1, factor**2).T.ravel().tolist())

    def scale(
        self, source: str, factors: float | Sequence[float], mode: str = "nearest", **settings: Any
    ) -> str:
        """Resize by a factor, or by y and x factors, with the size rounded down."""
        factors = [each.item() for each in spread("factor", factors, 2)]
        if not all(1 / 64 <= factor <= MAX_SCALE for factor in factors):
            raise InputError(
                f"it resizes by {factors[0]:g} and {factors[1]:g}; factors go from 1/64 to {MAX_SCALE}"
            )
        ratios = [Fraction(float(factor)).limit_denominator(256) for factor in factors]
        if ratios[0] == ratios[1] and ratios[0].denominator == 1:
            return self.add(Resize(int(ratios[0]), mode, **settings), source)
        size = tuple(
            length * ratio.numerator // ratio.denominator
            for length, ratio in zip(self.shapes[source].grid, ratios, strict=True)
        )
        step = tuple(term for ratio in ratios for term in (ratio.denominator, ratio.numerator))
        return self.add(Resize(None, mode, size, step, **settings), source)

    def stretch(self, source: str, size: Sequence[Length], mode: str, **settings: Any) -> str:
        """Resize to a height and width."""
        lengths = self.shapes[source].grid
        factor = int(size[0].ratio / lengths[0].ratio) if lengths[0].ratio else 0
        if 1 <= factor <= MAX_SCALE and all(
            old.even_at == 1 and old * factor == new for old, new in zip(lengths, size, strict=True)
        ):
            return self.add(Resize(factor, mode, **settings), source)
        return self.add(Resize(None, mode, tuple(size), **settings), source)

    # Convolutions

    def convolve(self, source: str, op: Conv) -> str:
        """Padding that comes just before a convolution with none of its own becomes the convolution's.

        So do the factors and terms between a layer norm and a 1×1 convolution.
        """
        before = self.nodes[source]
        if found := self._norm_before(source):
            op.infer(self.shapes[source])
            if (op.taps, op.groups, any(op.lead + op.trail)) == ((1, 1), 1, False):
                norm, factor, term = found
                bias = op.weight[:, :, 0, 0] @ term + (0 if op.bias is None else op.bias)
                return self.add(replace(op, weight=op.weight * factor[:, None, None], bias=bias), norm)
        if isinstance(pad := before.op, Canvas) and op.padding == (0, 0, 0, 0) and pad.value == 0:
            inner = self.shapes[before.inputs[0]].grid
            margins = [int(new.offset - old.offset) for old, new in zip(inner, pad.size, strict=True)]
            padding = (*(-start for start in pad.origin), *map(int.__add__, margins, pad.origin))
            is_plain = tuple(map(Length.__add__, inner, margins)) == pad.size
            if is_plain and all(0 <= each <= MAX_PADDING for each in padding):
                return self.add(replace(op, padding=padding, border=pad.border), *before.inputs)
        return self.add(op, source)

    def _norm_before(self, tensor: str) -> tuple[str, Floats, Floats] | None:
        """Return the layer norm that a tensor is a scaled and shifted copy of, with the factors and terms."""
        factor, term = (np.full(self.channels(tensor), each, np.float32) for each in (1, 0))
        for function in ("add", "mul"):
            op = self.nodes[tensor].op
            if isinstance(op, Elementwise) and op.function == function and op.constant is not None:
                (term if function == "add" else factor)[:] = op.constant
                tensor = self.nodes[tensor].inputs[0]
        return (tensor, factor, term) if isinstance(self.nodes[tensor].op, LayerNorm) else None

    def dense(self, source: str, weight: Floats, bias: Floats | None = None) -> str:
        """Multiply each pixel's channels by an [output][input] matrix."""
        return self.convolve(source, Conv(np.ascontiguousarray(weight[:, :, None, None]), bias))

    def convolve_transposed(self, source: str, op: Conv) -> str:
        """The transpose of `op`, except that its weight is [output][input] and its padding is cut off.

        It becomes a convolution that gives a whole block of the result at once, and a pixel shuffle.
        """
        op.infer(self.shapes[source])
        outputs, inputs = op.weight.shape[:2]
        block = math.lcm(*op.stride)
        if block > MAX_SCALE or outputs * block**2 > MAX_CHANNELS:
            raise InputError(f"a stride of {block} is too large for a transposed convolution of this width")
        taps, padding, size = [], [], []
        for axis, length in enumerate(self.shapes[source].grid):
            stride, lead = op.stride[axis], op.lead[axis]
            # Tap t of source pixel j lands on j · stride + t · dilation − lead.
            phase, tap = np.ogrid[:block, : op.taps[axis]]
            step, rest = np.divmod(phase + lead - tap * op.dilation[axis], stride)
            first, last = int(step[rest == 0].min()), int(step[rest == 0].max())
            taps.append((rest == 0)[..., None] & (step[..., None] == np.arange(first, last + 1)))
            growth = op.spans[axis] - stride - lead - op.trail[axis]
            padding.append((-first, last + (growth - 1) // stride + 1))
            size.append(length * stride + growth)
        if outputs * inputs * block**2 * taps[0].shape[2] * taps[1].shape[2] > _MAX_WEIGHTS:
            raise InputError("this transposed convolution is too large")
        weight = np.einsum("oist,psy,qtx->opqiyx", op.weight, *taps, optimize=True, dtype=np.float32)
        blocks = Conv(
            np.ascontiguousarray(weight.reshape(-1, *weight.shape[3:])),
            None if op.bias is None else op.bias.repeat(block**2),
            op.groups,
            stride=tuple(block // stride for stride in op.stride),
            padding=(padding[0][0], padding[1][0], padding[0][1], padding[1][1]),
        )
        result = self.add(blocks, source)
        result = self.shuffle(result, block) if block > 1 else result
        return result if self.shapes[result].grid == tuple(size) else self.add(Canvas(tuple(size)), result)
