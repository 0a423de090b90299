"""Small graphs with seeded weights, whose values stay near the 0..1 scale that tolerances are set on."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from d4r.graph import Conv, Elementwise, Graph, GraphBuilder, PixelShuffle, Resize, Shape
from d4r.graph.ops import FUNCTION_ARITY, Floats, PictureOp
from d4r.model import Model
from d4r.reference import from_unit


class Sketch:
    """Builds a graph from short calls that each take and return a tensor's name."""

    def __init__(self, channels: int, seed: int = 0) -> None:
        self.random = np.random.default_rng(seed)
        self._builder = GraphBuilder(channels)
        self.input = self._builder.input
        self.shapes = {self.input: Shape(channels)}

    def add(self, op: PictureOp, *inputs: str) -> str:
        name = self._builder.add(op, *inputs)
        self.shapes[name] = op.infer(*(self.shapes[each] for each in inputs))
        return name

    def _uniform(self, limit: float, *shape: int) -> Floats:
        return self.random.uniform(-limit, limit, shape).astype(np.float32)

    def conv(self, source: str, channels: int, height: int = 3, width: int = 3, *, bias: bool = True) -> str:
        shape = (channels, self.shapes[source].channels, height, width)
        weight = self._uniform(1.5 / math.sqrt(math.prod(shape[1:])), *shape)
        return self.add(Conv(weight, self._uniform(0.3, channels) + 0.2 if bias else None), source)

    def apply(self, function: str, *inputs: str) -> str:
        """A missing last operand becomes a random constant."""
        needs_constant = len(inputs) < FUNCTION_ARITY[function]
        constant = self._uniform(1.0, self.shapes[inputs[0]].channels) if needs_constant else None
        return self.add(Elementwise(function, constant), *inputs)

    def shuffle(self, source: str, factor: int) -> str:
        return self.add(PixelShuffle(factor), source)

    def resize(self, source: str, factor: int, mode: str = "nearest") -> str:
        return self.add(Resize(factor, mode), source)

    def model(self) -> Model:
        return Model(name="sketch", architecture="test", graph=self._builder.build())


def picture(
    graph: Graph, width: int, height: int, dtype: DTypeLike = np.float32, seed: int = 0
) -> NDArray[Any]:
    return from_unit(
        np.random.default_rng(seed).random((height, width, graph.input_channels), np.float32), dtype
    )


def compact(channels: int = 3, features: int = 16, depth: int = 1, scale: int = 2) -> Model:
    net = Sketch(channels)
    x = net.input
    for _ in range(depth + 1):
        x = net.apply("prelu", net.conv(x, features))
    net.apply("add", net.shuffle(net.conv(x, channels * scale**2), scale), net.resize(net.input, scale))
    return net.model()


def between_convolutions(inputs: int, body: Callable[[Sketch, str], object]) -> Model:
    """`body` reads stored features and its result is stored too, as in the middle of a network."""
    net = Sketch(3)
    body(net, net.conv(net.input, inputs, 1, 1))
    net.conv(list(net.shapes)[-1], 3, 1, 1)
    return net.model()


def alone(channels: int, body: Callable[[Sketch, str], object]) -> Model:
    """`body` reads the input picture and writes the output picture."""
    net = Sketch(channels)
    body(net, net.input)
    return net.model()


def random_model(seed: int) -> Model:
    """Three to nine operations. Each takes the latest tensor, and some also an earlier one."""
    net = Sketch(seed % 4 + 1, seed)
    x = net.input

    def pick(*choices: Any) -> Any:
        return choices[net.random.integers(len(choices))]

    for _ in range(net.random.integers(3, 10)):
        shape = net.shapes[x]
        factor = pick(2, 3) if shape.scale < 3 else 1
        match pick("conv", "conv", "activate", "merge", "merge", "shuffle", "resize"):
            case "conv":
                x = net.conv(
                    x, pick(1, 3, 8, 12, 16, 20), pick(1, 3, 3, 5), pick(1, 3, 3), bias=pick(True, False)
                )
            case "activate":
                x = net.apply(pick(*FUNCTION_ARITY), x)
            case "merge":
                other = pick(*(name for name, each in net.shapes.items() if shape.scale % each.scale == 0))
                if net.shapes[other].channels != shape.channels:
                    other = net.conv(other, shape.channels, 1, 1)
                if net.shapes[other].scale != shape.scale:
                    other = net.resize(other, shape.scale // net.shapes[other].scale)
                x = net.apply(pick("add", "sub", "mul"), *pick((x, other), (other, x)))
            case "shuffle":
                x = net.conv(x, pick(1, 3, 5) * factor**2)
                x = net.shuffle(net.apply("prelu", x) if pick(True, False) else x, factor)
            case "resize":
                x = net.resize(x, factor, pick("nearest", "bicubic"))
    return net.model()
