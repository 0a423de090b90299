"""The operations that need only their inputs, on [y][x][channel] arrays of f32."""

import math
from collections.abc import Callable
from functools import singledispatch

import numpy as np

from d4r.graph import Channels, Concat, Elementwise, Op, PixelShuffle, PixelUnshuffle, Reduce
from d4r.graph.ops import Floats

_ERF_PLACES = np.linspace(-4, 4, 16385)
_ERF_VALUES = np.array([math.erf(place) for place in _ERF_PLACES.tolist()])


@singledispatch
def apply(op: Op, *inputs: Floats) -> Floats:
    raise NotImplementedError(f"{op.kind} has no reference")


def _logistic(x: Floats) -> Floats:
    return np.asarray((np.tanh(x / 2) + 1) / 2, np.float32)


def _erf(x: Floats) -> Floats:
    """NumPy has no erf. Between these values of Python's, a straight line is within 3e-8."""
    return np.asarray(np.interp(x, _ERF_PLACES, _ERF_VALUES), np.float32)


_FUNCTIONS: dict[str, Callable[..., Floats]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "min": np.minimum,
    "max": np.maximum,
    "pow": np.power,
    "prelu": lambda x, slope: np.maximum(x, 0) + slope * np.minimum(x, 0),
    "elu": lambda x, depth: np.maximum(x, 0) + depth * np.expm1(np.minimum(x, 0)),
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": _logistic,
    "silu": lambda x: x * _logistic(x),
    "tanh": np.tanh,
    "gelu": lambda x: x * (1 + _erf(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))) / 2,
    "softplus": lambda x: np.logaddexp(x, 0),
    "mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
    "abs": np.abs,
    "reciprocal": np.reciprocal,
    "sqrt": np.sqrt,
    "exp": np.exp,
    "log": np.log,
    "erf": _erf,
    "sin": np.sin,
    "cos": np.cos,
}


@apply.register
def _elementwise(op: Elementwise, *inputs: Floats) -> Floats:
    return _FUNCTIONS[op.function](*inputs, *op.arrays.values())


@apply.register
def _concat(op: Concat, *inputs: Floats) -> Floats:
    return np.concatenate(inputs, axis=2)


@apply.register
def _channels(op: Channels, source: Floats) -> Floats:
    return source.take(op.indices, axis=2)


@apply.register
def _reduce(op: Reduce, source: Floats) -> Floats:
    precision = {"dtype": np.float64} if op.function in ("mean", "sum") else {}
    axis = ("y", "x", "channels").index(op.over)
    return np.asarray(getattr(source, op.function)(axis=axis, keepdims=True, **precision), np.float32)


@apply.register
def _pixel_shuffle(op: PixelShuffle, source: Floats) -> Floats:
    height, width, _ = source.shape
    blocks = source.reshape(height, width, -1, op.factor, op.factor)
    return blocks.transpose(0, 3, 1, 4, 2).reshape(height * op.factor, width * op.factor, -1)


@apply.register
def _pixel_unshuffle(op: PixelUnshuffle, source: Floats) -> Floats:
    height, width = (length // op.factor for length in source.shape[:2])
    blocks = source.reshape(height, op.factor, width, op.factor, -1)
    return blocks.transpose(0, 2, 4, 1, 3).reshape(height, width, -1)
