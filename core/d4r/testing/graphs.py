"""Small graphs with seeded weights, whose values stay near the 0..1 scale that tolerances are set on."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from d4r.graph import Conv, Graph, GraphBuilder, Pool, Resize
from d4r.graph.ops import FUNCTION_ARITY, Floats
from d4r.model import Model
from d4r.reference import from_unit

TAME_FUNCTIONS = (
    "add",
    "sub",
    "mul",
    "min",
    "max",
    "prelu",
    "elu",
    "relu",
    "sigmoid",
    "silu",
    "tanh",
    "gelu",
)
"""These functions keep any values near the 0..1 scale."""


class Sketch(GraphBuilder):
    """A builder that makes up its own weights."""

    def __init__(self, channels: int, seed: int = 0) -> None:
        super().__init__(channels)
        self.random = np.random.default_rng(seed)

    def _uniform(self, limit: float, *shape: int) -> Floats:
        return self.random.uniform(-limit, limit, shape).astype(np.float32)

    def layer(
        self,
        source: str,
        channels: int,
        height: int = 3,
        width: int = 3,
        *,
        bias: bool = True,
        **settings: Any,
    ) -> Conv:
        shape = (channels, self.channels(source) // settings.get("groups", 1), height, width)
        weight = self._uniform(1.5 / math.sqrt(math.prod(shape[1:])), *shape)
        return Conv(weight, self._uniform(0.3, channels) + 0.2 if bias else None, **settings)

    def conv(self, source: str, *sizes: int, **settings: Any) -> str:
        return self.add(self.layer(source, *sizes, **settings), source)

    def apply(self, function: str, *inputs: str, constant: ArrayLike | None = None) -> str:
        """A missing last operand becomes a random constant."""
        if constant is None and len(inputs) < FUNCTION_ARITY[function]:
            constant = self._uniform(1.0, self.channels(inputs[0]))
        return super().apply(function, *inputs, constant=constant)

    def resize(self, source: str, factor: int, mode: str = "nearest") -> str:
        return self.add(Resize(factor, mode), source)

    def like(self, source: str, other: str, mode: str = "bilinear", **settings: Any) -> str:
        return self.stretch(source, self.shapes[other].grid, mode, **settings)

    def model(self) -> Model:
        return Model(name="sketch", architecture="test", graph=self.build())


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


def pooling() -> Model:
    """Return a network that weighs a few channels by their means over the picture, between wide layers."""
    net = Sketch(3)
    skip = net.conv(net.input, 8)
    x = net.conv(net.conv(skip, 64, 1, 1), 8, 1, 1)
    x = net.apply("mul", x, net.apply("sigmoid", net.reduce(x, "mean", "y", "x")))
    net.conv(net.apply("add", x, skip), 3)
    return net.model()


def stretching() -> Model:
    """Return a network that resizes by a step that follows the picture's size, as RLFN's attention does."""
    net = Sketch(3)
    x = net.conv(net.input, 16)
    small = net.add(Pool("max", (5, 5), stride=(3, 3), padding=(0, 0, 0, 0)), x)
    net.conv(net.apply("mul", x, net.like(small, x)), 3)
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
        match pick("conv", "conv", "activate", "merge", "merge", "shuffle", "resize", "hourglass", "route"):
            case "conv":
                way = pick({}, {}, {"dilation": (2, 1)}, {"border": "reflect"}, {"padding": (0, 0, 0, 0)})
                sizes = (pick(1, 3, 8, 12, 16, 20), pick(1, 3, 3, 5), pick(1, 3, 3))
                x = net.conv(x, *sizes, bias=pick(True, False), **way)
            case "activate":
                x = net.apply(pick(*TAME_FUNCTIONS), x)
            case "merge":
                other = pick(*net.shapes)
                if net.channels(other) not in (1, shape.channels):
                    other = net.conv(other, shape.channels, 1, 1)
                if net.shapes[other].grid != shape.grid:
                    other = net.like(other, x, "nearest")
                x = net.apply(pick("add", "sub", "mul"), *pick((x, other), (other, x)))
            case "shuffle":
                x = net.conv(x, pick(1, 3, 5) * factor**2)
                x = net.shuffle(net.apply("prelu", x) if pick(True, False) else x, factor)
            case "resize":
                x = net.resize(x, factor, pick("nearest", "bilinear", "bicubic"))
            case "hourglass":
                step = pick(2, 3)
                down = pick(
                    net.layer(x, 6, stride=(step, step)),
                    Pool(pick("max", "mean"), (3, 2), stride=(step, step)),
                )
                x = net.add(down, x)
                up = net.layer(x, 5, pick(3, 4), 4, stride=(step, step), padding=(1, 1, 1, 0))
                x = net.convolve_transposed(x, up) if pick(True, False) else net.resize(x, step)
            case "route":
                x = net.concat(x, net.conv(x, shape.channels, groups=shape.channels))
                x = net.pick(x, pick(range(1, net.channels(x)), net.random.permutation(net.channels(x))[:5]))
    return net.model()
