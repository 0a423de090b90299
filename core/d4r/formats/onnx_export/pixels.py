"""Operations on each pixel alone, and reductions."""

from collections.abc import Callable

import numpy as np

from d4r.formats.onnx_export.blocked import in_blocks
from d4r.formats.onnx_export.converting import Call, convert
from d4r.formats.onnx_export.padding import padded
from d4r.formats.onnx_export.values import Operand, Value
from d4r.graph import Channels, Concat, Coordinates, Elementwise, LayerNorm, Reduce, Setting

_AXES = {"channels": 1, "y": 2, "x": 3}


def _prelu(x: Value, slope: Operand) -> Value:
    if isinstance(slope, float):
        return x.apply("LeakyRelu", alpha=slope)
    if isinstance(slope, Value):  # PRelu's slope may not be the larger of the two.
        return x.apply("Relu") + slope * x.at_most(0)
    return x.apply("PRelu", slope)


def _elu(x: Value, depth: Operand) -> Value:
    if isinstance(depth, float):
        return x.apply("Elu", alpha=depth)
    return x.apply("Relu") + x.at_most(0).apply("Elu") * depth


_COMPOSED: dict[str, Callable[..., Value]] = {
    "prelu": _prelu,
    "elu": _elu,
    "silu": lambda x: x * x.apply("Sigmoid"),
    "gelu_tanh": lambda x: x.apply("Gelu", approximate="tanh"),
    "mish": lambda x: x * x.apply("Softplus").apply("Tanh"),
}
"""ONNX has the other functions under their own names."""


@convert.register
def _elementwise(op: Elementwise, call: Call) -> Value:
    first = call.inputs[0]
    if call.around.is_tile and (faster := in_blocks(op, first)):
        return faster
    others: list[Operand] = [*call.inputs[1:]]
    if (constant := op.constant) is not None:
        others.append(constant[:, None, None] if len(set(constant)) > 1 else float(constant[0]))
    if op.function in _COMPOSED:
        return _COMPOSED[op.function](first, *others)
    return first.apply(op.function.title(), *others)


@convert.register
def _concat(op: Concat, call: Call) -> Value:
    return call.inputs[0].join(*call.inputs[1:])


@convert.register
def _channels(op: Channels, call: Call) -> Value:
    first, stop = op.indices[0], op.indices[0] + len(op.indices)
    if op.indices == tuple(range(first, stop)):
        return call.inputs[0].cut(1, first, stop)
    return call.inputs[0].take(1, op.indices)


@convert.register
def _reduce(op: Reduce, call: Call) -> Value:
    if not op.every:
        return call.inputs[0].apply(f"Reduce{op.function.title()}", [_AXES[op.over]])
    height, width = call.size()
    periods = padded(call.inputs[0], (0, 0), (-height % op.every, 0))
    return periods.reshape(1, call.result.channels, -1, op.every, width).apply("ReduceSum", [2], keepdims=0)


@convert.register
def _layer_norm(op: LayerNorm, call: Call) -> Value:
    gains, pixels = np.ones(call.result.channels), call.inputs[0].transpose(0, 2, 3, 1)
    return pixels.apply("LayerNormalization", gains, epsilon=float(op.epsilon)).transpose(0, 3, 1, 2)


@convert.register
def _coordinates(op: Coordinates, call: Call) -> Value:
    x, *others = map(call.spread, (*call.places()[::-1], *call.whole_size()[::-1]))
    return x.join(*others)


@convert.register
def _setting(op: Setting, call: Call) -> Value:
    point = call.around.named(op.name).reshape(1, 1, 1, 1)
    return call.spread(point) if op.is_plane else point
