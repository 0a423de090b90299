"""ncnn's element-wise layers, reductions and normalisations."""

import math
from functools import reduce

import numpy as np

from d4r.errors import InputError
from d4r.formats.graphs.ncnn.call import UNSET, LayerCall, converts
from d4r.formats.graphs.views import Array, Operand, View

_FUNCTIONS = {"AbsVal": "abs", "Erf": "erf", "Mish": "mish", "Sigmoid": "sigmoid", "Softplus": "softplus"}
_FUNCTIONS |= {"Swish": "silu", "TanH": "tanh"}
_UNARY = {0: "abs", 5: "sqrt", 7: "exp", 8: "log", 9: "sin", 10: "cos", 15: "reciprocal", 16: "tanh"}
_BINARY = dict(enumerate(("add", "sub", "mul", "div", "max", "min", "pow", "sub", "div", "pow")))
_FIRST_REVERSED = 7


def fused_activation(call: LayerCall, x: str) -> str:
    """Add the activation that settings 9 and 10 put after a layer with weights."""
    net, kind, values = call.net, call.layer.whole(9), call.layer.numbers(10)
    match kind:
        case 0:
            return x
        case 1 | 4 | 5:
            return net.apply({1: "relu", 4: "sigmoid", 5: "mish"}[kind], x)
        case 2:
            return net.apply("prelu", x, constant=values[0])
        case 3:
            return net.clip(x, values[0], values[1])
        case 6:
            return net.apply("mul", x, net.hard_sigmoid(x, values[0], values[1]))
    raise InputError(f"d4r does not have its activation {kind}")


@converts(*_FUNCTIONS)
def _function(call: LayerCall) -> View:
    return call.views.apply(_FUNCTIONS[call.layer.kind], call.view())


@converts(
    "ReLU",
    "ELU",
    "SELU",
    "CELU",
    "GELU",
    "Clip",
    "HardSigmoid",
    "HardSwish",
    "Dropout",
    "Power",
    "Exp",
    "Log",
)
def _composed(call: LayerCall) -> View:
    net, x, real = call.net, call.view().tensor, call.layer.real
    logarithm = 1 if call.layer.kind not in ("Exp", "Log") or real(0, -1) == -1 else math.log(real(0))
    match call.layer.kind:
        case "ReLU":
            y = net.apply("prelu", x, constant=real(0)) if real(0) else net.apply("relu", x)
        case "ELU":
            y = net.apply("elu", x, constant=real(0, 0.1))
        case "SELU":
            y = net.affine(net.apply("elu", x, constant=real(0, 1.6732632)), real(1, 1.050701), 0)
        case "CELU":
            y = net.celu(x, real(0, 1))
        case "GELU":
            y = net.apply("gelu_tanh" if call.layer.whole(0) else "gelu", x)
        case "Clip":
            y = net.clip(x, real(0, -math.inf), real(1, math.inf))
        case "HardSigmoid":
            y = net.hard_sigmoid(x, real(0, 0.2), real(1, 0.5))
        case "HardSwish":
            y = net.apply("mul", x, net.hard_sigmoid(x, real(0, 0.2), real(1, 0.5)))
        case "Dropout":
            y = net.affine(x, real(0, 1), 0)
        case "Power":
            y = net.combine("pow", net.affine(x, real(1, 1), real(2)), real(0, 1))
        case "Exp":
            y = net.apply("exp", net.affine(x, real(1, 1) * logarithm, real(2) * logarithm))
        case _:
            y = net.affine(net.apply("log", net.affine(x, real(1, 1), real(2))), 1 / logarithm, 0)
    return call.view()._replace(tensor=y)


@converts("UnaryOp")
def _unary(call: LayerCall) -> View:
    views, view, kind = call.views, call.view(), call.layer.whole(0)
    match kind:
        case 1:
            return views.combine("mul", view, np.array([-1]))
        case 4:
            return views.combine("mul", view, view)
        case 6:
            return views.apply("reciprocal", views.apply("sqrt", view))
    if kind not in _UNARY:
        raise InputError(f"d4r does not have its operation {kind}")
    return views.apply(_UNARY[kind], view)


def _aligned(call: LayerCall, operand: Operand, other: Operand) -> Operand:
    """ncnn gives the lesser operand more axes at its end, except a vector that does not match the first."""
    own, its = (call.views.shape(each) if isinstance(each, View) else each.shape for each in (operand, other))
    more = len(its) - len(own)
    if more <= 0 or (len(own) == 1 and own[0] != its[0]):
        return operand
    if isinstance(operand, View):
        return operand._replace(dimensions=operand.dimensions + ((),) * more)
    return operand.reshape(own + (1,) * more)


def _combine(call: LayerCall, function: str, first: Operand, second: Operand) -> View:
    if not (isinstance(first, View) or isinstance(second, View)):
        raise InputError("both of its operands are constants; run the model through ncnnoptimize")
    return call.views.combine(function, _aligned(call, first, second), _aligned(call, second, first))


@converts("BinaryOp")
def _binary(call: LayerCall) -> View:
    kind = call.layer.whole(0)
    if kind not in _BINARY:
        raise InputError(f"d4r does not have its operation {kind}")
    operands = [call.inputs[0], np.array([call.layer.real(2)]) if call.layer.whole(1) else call.inputs[1]]
    return _combine(call, _BINARY[kind], *operands[:: -1 if kind >= _FIRST_REVERSED else 1])


@converts("Eltwise")
def _eltwise(call: LayerCall) -> View:
    function = {0: "mul", 1: "add", 2: "max"}[call.layer.whole(0)]
    terms = list(map(call.view, range(len(call.inputs))))
    if function == "add" and (shares := call.layer.numbers(1)):
        terms = [
            each._replace(tensor=call.net.affine(each.tensor, share, 0))
            for each, share in zip(terms, shares, strict=True)
        ]
    return reduce(lambda total, term: call.views.combine(function, total, term), terms)


@converts("PReLU", "Bias")
def _per_channel(call: LayerCall) -> View:
    function = "prelu" if call.layer.kind == "PReLU" else "add"
    return _combine(call, function, call.view(), call.weights.plain(call.layer.whole(0)))


def _affine(call: LayerCall, view: View, factor: Operand, term: Array | None) -> View:
    view = _combine(call, "mul", view, factor)
    return view if term is None else _combine(call, "add", view, term)


@converts("Scale")
def _scale(call: LayerCall) -> View:
    if (count := call.layer.whole(0)) == UNSET:
        return _affine(call, call.view(), call.inputs[1], None)
    factor = call.weights.plain(count)
    return _affine(call, call.view(), factor, call.weights.plain(count) if call.layer.whole(1) else None)


@converts("BatchNorm")
def _batch_norm(call: LayerCall) -> View:
    slope, mean, variance, bias = call.weights.plain(4, call.layer.whole(0)).astype(np.float64)
    factor = slope / np.sqrt(variance + call.layer.real(1))
    return _affine(call, call.view(), factor, bias - mean * factor)


@converts("InstanceNorm", "GroupNorm")
def _group_norm(call: LayerCall) -> View:
    layer, first = call.layer, int(call.layer.kind == "GroupNorm")
    groups = layer.whole(0, 1) if first else None
    tensor = call.net.normalise(call.picture(), layer.real(first + 1, 0.001), "y", "x", groups=groups)
    if layer.whole(first + 2, 1):
        tensor = call.net.affine(tensor, *call.weights.plain(2, layer.whole(first)))
    return call.views.view(tensor, "cyx")


@converts("LayerNorm")
def _layer_norm(call: LayerCall) -> View:
    views, view, count = call.views, call.view(), call.layer.whole(0)
    if count != views.shape(view)[-1]:
        raise InputError("d4r normalises only along its last axis")
    view = views.normalise(view, call.layer.real(1, 0.001), [-1])
    if call.layer.whole(2, 1):
        factor, term = call.weights.plain(2, count)
        view = views.combine("add", views.combine("mul", view, factor), term)
    return view


def _axes_are_current(call: LayerCall, key: int) -> None:
    if not call.layer.whole(key):
        raise InputError("it is from a converter that ncnn itself no longer reads; convert the model again")


@converts("Softmax")
def _softmax(call: LayerCall) -> View:
    if axis := call.layer.whole(0):
        _axes_are_current(call, 1)
    return call.views.softmax(call.view(), [axis])


@converts("Reduction")
def _reduction(call: LayerCall) -> View:
    views, view, layer, kind = call.views, call.view(), call.layer, call.layer.whole(0)
    if kind not in (0, 1, 2, 3, 4, 5, 7, 8):
        raise InputError(f"d4r does not have its operation {kind}")
    if layer.wholes(3):
        _axes_are_current(call, 5)
    if kind in (1, 2, 7, 8):
        view = views.apply("abs", view) if kind in (1, 7) else views.combine("mul", view, view)
    axes = range(view.rank) if layer.whole(1, 1) else layer.wholes(3)
    view = views.reduce(
        view, {3: "mean", 4: "max", 5: "min"}.get(kind, "sum"), axes, keeps=bool(layer.whole(4))
    )
    view = views.apply("sqrt", view) if kind == 8 else view
    return View(call.net.affine(view.tensor, layer.real(2, 1), 0), view.dimensions or ((),))
