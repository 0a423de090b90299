"""ncnn's convolutions, poolings, products and resizes."""

from dataclasses import replace
from typing import Any

from d4r.errors import InputError
from d4r.formats.graphs.ncnn.activations import fused_activation
from d4r.formats.graphs.ncnn.call import Call, converts
from d4r.formats.graphs.views import View
from d4r.graph import Conv, Pool

_SAME_UPPER, _SAME_LOWER = -233, -234


def _read_conv(call: Call) -> Conv:
    layer = call.layer
    call.refuse(8, "int8 scales")
    call.refuse(28 if layer.kind.startswith("De") else 19, "weights that are computed")
    outputs, taps = layer.whole(0), layer.pair(1, 0)
    weight = call.weights.tagged(layer.whole(6)).reshape(outputs, -1, *taps)
    bias = call.weights.plain(outputs) if layer.whole(5) else None
    top, left = layer.pair(4, 0)
    padding = (top, left, layer.whole(16, top), layer.whole(15, left))
    groups = layer.whole(7, 1) if layer.kind.endswith("DepthWise") else 1
    return Conv(weight, bias, groups, stride=layer.pair(3, 1), dilation=layer.pair(2, 1), padding=padding)


@converts("Convolution", "ConvolutionDepthWise")
def _convolution(call: Call) -> View:
    op, view = _read_conv(call), call.view()
    if view.rank == 1 and op.taps == (1, 1) and op.groups == 1:
        view = call.views.dense(view, op.weight[:, :, 0, 0], op.bias)
        return view._replace(tensor=fused_activation(call, view.tensor))
    source = call.picture()
    if (way := op.lead[1]) in (_SAME_UPPER, _SAME_LOWER):
        op = replace(op, padding=call.sizing.same_padding(source, op.spans, op.stride, way == _SAME_LOWER))
    if value := call.layer.real(18):
        source, op = call.net.pad(source, op.lead + op.trail, value=value), replace(op, padding=(0,) * 4)
    return call.views.view(fused_activation(call, call.net.convolve(source, op)), "cyx")


@converts("Deconvolution", "DeconvolutionDepthWise")
def _deconvolution(call: Call) -> View:
    op, right = _read_conv(call), call.layer.whole(18)
    if min(op.lead + op.trail) < 0 or (call.layer.whole(20) and not any(op.lead + op.trail)):
        raise InputError("it has a fixed output size, which d4r does not support")
    op = replace(op, padding=(*op.lead, op.trail[0] - call.layer.whole(19, right), op.trail[1] - right))
    return call.views.view(fused_activation(call, call.net.convolve_transposed(call.picture(), op)), "cyx")


@converts("InnerProduct")
def _inner_product(call: Call) -> View:
    layer, view = call.layer, call.view()
    call.refuse(8, "int8 scales")
    weight = call.weights.tagged(layer.whole(2)).reshape(layer.whole(0), -1)
    bias = call.weights.plain(len(weight)) if layer.whole(1) else None
    if view.rank != 2 or call.views.shape(view)[1] != weight.shape[1]:
        view = call.views.reshape(view, [-1])
    view = call.views.dense(view, weight, bias)
    return view._replace(tensor=fused_activation(call, view.tensor))


@converts("Pooling")
def _pooling(call: Call) -> View:
    layer, source = call.layer, call.picture()
    function, way = {0: "max", 1: "mean"}[layer.whole(0)], layer.whole(5)
    if layer.whole(4) or (layer.whole(7) and layer.pair(8, 0) == (1, 1)):
        return call.views.reduce(call.view(), function, [1, 2], keeps=not layer.whole(4))
    call.refuse(7, "adaptive windows")
    top, left = layer.pair(3, 0)
    padding = (top, left, layer.whole(15, top), layer.whole(14, left))
    op = Pool(
        function, layer.pair(1, 0), bool(layer.whole(6)), way == 0, stride=layer.pair(2, 1), padding=padding
    )
    if way >= 2:
        # ncnn's mean counts this kind of padding, whatever it is told.
        op = replace(
            op, counts_padding=True, padding=call.sizing.same_padding(source, op.spans, op.stride, way == 3)
        )
    elif op.counts_padding:
        op = replace(op, rounds_up=False, padding=(*op.lead, *map(int.__add__, op.trail, op.overhang)))
    return call.views.view(call.net.add(op, source), "cyx")


@converts("Interp")
def _interp(call: Call) -> View:
    layer, net, view = call.layer, call.net, call.view()
    source = view.tensor if view.rank == 1 and not view.is_spatial(0) else call.picture()
    mode = {1: "nearest", 2: "bilinear", 3: "bicubic"}[layer.whole(0)]
    settings: dict[str, Any] = {"alignment": "starts", "rounding": "down"}
    if mode != "nearest":
        settings = {"alignment": "corners" if layer.whole(6) else "centres", "cubic": -0.75, "border": "edge"}
    if layer.settings.get(9) != "1w,1h":
        call.refuse(9, "an expression for its size")
    if len(call.inputs) > 1:
        result = net.stretch(source, net.shapes[call.picture(1)].lengths, mode, **settings)
    elif layer.whole(3) and layer.whole(4):
        size = [call.sizing.resized(source, axis, layer.whole(3 + axis)) for axis in (0, 1)]
        result = net.stretch(source, size, mode, **settings)
    else:
        # ncnn takes the step from the two sizes, and not from the factor, but for the nearest pixel.
        result = net.scale(source, (layer.real(1, 1), layer.real(2, 1)), mode, **settings)
        if mode != "nearest":
            result = net.stretch(source, net.shapes[result].lengths, mode, **settings)
    return call.views.view(result, "cyx")
