"""The operations that need only their inputs, on [y][x][channel] arrays of f32."""

import math
from collections.abc import Callable
from functools import singledispatch

import numpy as np

from d4r.graph import Channels, Concat, Elementwise, Interleave, Op, PixelShuffle, PixelUnshuffle, Reduce
from d4r.graph.ops import Floats

_ERF_END, _ERF_STEPS = 4, 2048
_ERF_VALUES = np.array([math.erf(step / _ERF_STEPS) for step in range(_ERF_END * _ERF_STEPS + 2)])
_ERF_STARTS, _ERF_RISES = _ERF_VALUES.astype(np.float32), np.diff(_ERF_VALUES).astype(np.float32)


@singledispatch
def apply(op: Op, *inputs: Floats) -> Floats:
    raise NotImplementedError(f"{op.kind} has no reference")


def _logistic(x: Floats) -> Floats:
    return np.asarray((np.tanh(x / 2) + 1) / 2, np.float32)


def _erf(x: Floats) -> Floats:
    """NumPy has no erf. Between these values of Python's, a straight line is within 3e-8."""
    places = np.minimum(np.abs(x), _ERF_END) * _ERF_STEPS
    steps = np.floor(places)
    below = steps.astype(np.intp)
    size = _ERF_STARTS.take(below, mode="clip") + _ERF_RISES.take(below, mode="clip") * (places - steps)
    return np.asarray(np.copysign(size, x), np.float32)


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
    if op.every:
        sums = [source[first :: op.every].sum(0, np.float64) for first in range(op.every)]
        return np.array(sums, np.float32)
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


@apply.register
def _interleave(op: Interleave, source: Floats) -> Floats:
    axis = "yx".index(op.over)
    order = np.arange(source.shape[axis]).reshape((-1, op.parts) if op.undoes else (op.parts, -1))
    return source.take(order.T.ravel(), axis)
