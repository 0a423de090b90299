"""ncnn's convolutions, poolings, products and resizes."""

from dataclasses import replace
from typing import Any

import numpy as np

from d4r.errors import InputError
from d4r.formats.graphs.ncnn.activations import fused_activation
from d4r.formats.graphs.ncnn.call import LayerCall, converts
from d4r.formats.graphs.views import View
from d4r.graph import Conv, Pool

_SAME_UPPER, _SAME_LOWER = -233, -234


def _read_conv(call: LayerCall) -> Conv:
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
def _convolution(call: LayerCall) -> View:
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
def _deconvolution(call: LayerCall) -> View:
    op, right = _read_conv(call), call.layer.whole(18)
    if min(op.lead + op.trail) < 0 or (call.layer.whole(20) and not any(op.lead + op.trail)):
        raise InputError("it has a fixed output size, which d4r does not support")
    op = replace(op, padding=(*op.lead, op.trail[0] - call.layer.whole(19, right), op.trail[1] - right))
    return call.views.view(fused_activation(call, call.net.convolve_transposed(call.picture(), op)), "cyx")


@converts("InnerProduct")
def _inner_product(call: LayerCall) -> View:
    layer, view = call.layer, call.view()
    call.refuse(8, "int8 scales")
    weight = call.weights.tagged(layer.whole(2)).reshape(layer.whole(0), -1)
    bias = call.weights.plain(len(weight)) if layer.whole(1) else None
    if view.rank != 2 or call.views.shape(view)[1] != weight.shape[1]:
        view = call.views.reshape(view, [-1])
    view = call.views.dense(view, weight, bias)
    return view._replace(tensor=fused_activation(call, view.tensor))


@converts("Gemm")
def _gemm(call: LayerCall) -> View:
    layer = call.layer
    call.refuse(2, "a transposed input")
    call.refuse(4, "a constant input")
    call.refuse(14, "a transposed output")
    call.refuse(18, "int8 scales")
    if len(call.inputs) > 1 or layer.whole(10) not in (-1, 0, 4):
        raise InputError("d4r multiplies only a pixel's channels by one matrix")
    outputs, inputs = layer.whole(8), layer.whole(9)
    weight = call.weights.tagged(outputs * inputs)
    weight = weight.reshape(outputs, inputs) if layer.whole(3) else weight.reshape(inputs, outputs).T
    bias = np.zeros(outputs, np.float32)
    if layer.whole(6) and layer.whole(10) != -1:
        bias += call.weights.tagged(outputs if layer.whole(10) else 1) * layer.real(1, 1)
    view = call.views.dense(call.view(), weight * layer.real(0, 1), bias * layer.real(0, 1))
    return view._replace(
        dimensions=(view.dimensions[0], *([()] if layer.whole(11) else []), view.dimensions[-1])
    )


@converts("Pooling")
def _pooling(call: LayerCall) -> View:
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
def _interp(call: LayerCall) -> View:
    layer, net, view = call.layer, call.net, call.view()
    source = view.tensor if view.rank == 1 and not view.is_spatial(0) else call.picture()
    mode = {1: "nearest", 2: "bilinear", 3: "bicubic"}[layer.whole(0)]
    settings: dict[str, Any] = {"alignment": "starts", "rounding": "down"}
    if mode != "nearest":
        settings = {"alignment": "corners" if layer.whole(6) else "centres", "cubic": -0.75, "border": "edge"}
    if len(call.inputs) > 1 and 9 not in layer.texts:
        result = net.stretch(source, call.reference().grid, mode, **settings)
    elif 9 in layer.texts or (layer.whole(3) and layer.whole(4)):
        given = call.sizes(9) if 9 in layer.texts else lambda _: [layer.whole(4), layer.whole(3)]
        size = [
            call.sizing.resized(source, 0, lambda trial: given(trial)[1]),
            call.sizing.resized(source, 1, lambda trial: given(trial)[0]),
        ]
        result = net.stretch(source, size, mode, **settings)
    else:
        result = net.scale(source, (layer.real(1, 1), layer.real(2, 1)), mode, **settings)
    return call.views.view(result, "cyx")
