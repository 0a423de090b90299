"""ONNX's element-wise operations, reductions and normalisations."""

import math
from functools import reduce

import numpy as np

from d4r.errors import InputError
from d4r.formats.graphs.onnx.importer import NodeCall, converts
from d4r.formats.graphs.onnx.tensors import FLOATS
from d4r.formats.graphs.views import Array, Operand, View


def _number(value: float) -> Array:
    return np.array(value, np.float32)


@converts("Identity", "Dropout", "CastLike", "Cast")
def _identity(call: NodeCall) -> View:
    if call.op == "Dropout" and call.constant(2, None, False).any():
        raise InputError("it was exported for training; call eval() before exporting")
    is_whole = call.op == "CastLike" and getattr(call.inputs[1], "dtype", np.dtype(int)).kind in "iub"
    if is_whole or (call.op == "Cast" and call.attribute("to") not in FLOATS):
        raise InputError("d4r keeps a picture's values as floats; export it without this conversion")
    return call.view()


@converts(
    "Abs",
    "Cos",
    "Erf",
    "Exp",
    "Log",
    "Mish",
    "Reciprocal",
    "Relu",
    "Sigmoid",
    "Sin",
    "Softplus",
    "Sqrt",
    "Tanh",
)
def _function(call: NodeCall) -> View:
    return call.views.apply(call.op.lower(), call.view())


@converts("Add", "Sub", "Mul", "Div", "Pow", "PRelu")
def _binary(call: NodeCall) -> View:
    return call.views.combine(call.op.lower(), call.operand(0), call.operand(1))


@converts("Sum", "Mean", "Min", "Max")
def _variadic(call: NodeCall) -> View:
    function = call.op.lower() if call.op in ("Min", "Max") else "add"
    first, *others = sorted(
        map(call.operand, range(len(call.inputs))), key=lambda each: not isinstance(each, View)
    )
    assert isinstance(first, View)
    total = reduce(lambda total, other: call.views.combine(function, total, other), others, first)
    return call.views.combine("mul", total, _number(1 / len(call.inputs))) if call.op == "Mean" else total


@converts("Neg")
def _negative(call: NodeCall) -> View:
    return call.views.combine("mul", call.view(), _number(-1))


@converts("Gelu")
def _gelu(call: NodeCall) -> View:
    return call.views.apply("gelu_tanh" if call.attribute("approximate") == "tanh" else "gelu", call.view())


@converts("LeakyRelu", "Elu", "Selu", "Celu", "Softsign", "Swish", "HardSigmoid", "HardSwish", "Clip")
def _composed(call: NodeCall) -> View:
    net, x = call.net, call.view().tensor
    match call.op:
        case "LeakyRelu":
            y = net.apply("prelu", x, constant=call.attribute("alpha", 0.01))
        case "Elu":
            y = net.apply("elu", x, constant=call.attribute("alpha", 1.0))
        case "Selu":
            y = net.apply("elu", x, constant=call.attribute("alpha", 1.6732632))
            y = net.affine(y, call.attribute("gamma", 1.050701), 0)
        case "Celu":
            y = net.celu(x, call.attribute("alpha", 1.0))
        case "Softsign":
            y = net.apply("div", x, net.affine(net.apply("abs", x), 1, 1))
        case "Swish":
            alpha = call.attribute("alpha", 1.0)
            y = net.affine(net.apply("silu", net.affine(x, alpha, 0)), 1 / alpha, 0)
        case "HardSigmoid":
            y = net.hard_sigmoid(x, call.attribute("alpha", 0.2), call.attribute("beta", 0.5))
        case "HardSwish":
            y = net.apply("mul", x, net.hard_sigmoid(x, 1 / 6, 0.5))
        case _:
            y = net.clip(
                x, call.constant(1, "min", -math.inf).item(), call.constant(2, "max", math.inf).item()
            )
    return call.view()._replace(tensor=y)


@converts("Softmax")
def _softmax(call: NodeCall) -> View:
    view = call.view()
    if call.opset >= 13:
        return call.views.softmax(view, [call.attribute("axis", -1)])
    return call.views.softmax(view, range(view.axis(call.attribute("axis", 1)), view.rank))


@converts("ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin", "ReduceL1", "ReduceL2", "ReduceSumSquare")
def _reduce(call: NodeCall) -> View:
    views, view, kind = call.views, call.view(), call.op.removeprefix("Reduce").lower()
    axes = call.integers(1, "axes", []) or range(0 if call.attribute("noop_with_empty_axes") else view.rank)
    if kind in ("l1", "l2", "sumsquare"):
        view = views.apply("abs", view) if kind == "l1" else views.combine("mul", view, view)
    function = kind if kind in ("mean", "max", "min") else "sum"
    view = views.reduce(view, function, axes, keeps=bool(call.attribute("keepdims", 1)))
    return views.apply("sqrt", view) if kind == "l2" else view


@converts("GlobalAveragePool", "GlobalMaxPool")
def _global_pool(call: NodeCall) -> View:
    return call.views.reduce(call.view(), "max" if "Max" in call.op else "mean", range(2, call.view().rank))


def _scaled(call: NodeCall, view: View, factor: Operand, term: Operand | None) -> View:
    for function, operand, neutral in (("mul", factor, 1), ("add", term, 0)):
        if isinstance(operand, View) or (operand is not None and (operand != neutral).any()):
            view = call.views.combine(function, view, operand)
    return view


def _per_channel(call: NodeCall, values: Array) -> Array:
    return values.reshape(-1, *[1] * (call.view().rank - 2))


@converts("BatchNormalization")
def _batch_norm(call: NodeCall) -> View:
    if call.attribute("training_mode") or call.outputs > 1:
        raise InputError("it was exported for training; call eval() before exporting")
    scale, bias, mean, variance = (
        _per_channel(call, call.floats(place)).astype(np.float64) for place in range(1, 5)
    )
    factor = scale / np.sqrt(variance + call.attribute("epsilon", 1e-5))
    return _scaled(call, call.view(), factor, bias - mean * factor)


@converts("InstanceNormalization", "GroupNormalization")
def _group_norm(call: NodeCall) -> View:
    views, view, epsilon = call.views, call.view(), call.attribute("epsilon", 1e-5)
    shape = views.shape(view)
    if call.op == "GroupNormalization":
        grouped = views.reshape(view, [1, call.attribute("num_groups"), -1])
        view = views.reshape(views.normalise(grouped, epsilon, [2]), shape)
    else:
        view = views.normalise(view, epsilon, range(2, view.rank))
    # Opset 18 has one value for each group.
    scale, bias = (call.floats(place).repeat(shape[1] // call.floats(place).size) for place in (1, 2))
    return _scaled(call, view, _per_channel(call, scale), _per_channel(call, bias))


@converts("LayerNormalization", "RMSNormalization")
def _layer_norm(call: NodeCall) -> View:
    views, view, epsilon = call.views, call.view(), call.attribute("epsilon", 1e-5)
    axes = range(view.axis(call.attribute("axis", -1)), view.rank)
    if call.op == "LayerNormalization":
        view = views.normalise(view, epsilon, axes)
    else:
        square = views.combine(
            "add", views.reduce(views.combine("mul", view, view), "mean", axes), _number(epsilon)
        )
        view = views.combine("div", view, views.apply("sqrt", square))
    return _scaled(call, view, call.operand(1), call.operand(2) if call.has(2) else None)
