"""Convolution and pooling."""

from d4r.formats.onnx_export.converting import Call, convert
from d4r.formats.onnx_export.padding import framed, padded
from d4r.formats.onnx_export.values import END, Value
from d4r.graph import Conv, Pool
from d4r.graph.effects import LARGEST_NUMBER


@convert.register
def _convolve(op: Conv, call: Call) -> Value:
    source, pads = call.inputs[0], op.lead + op.trail
    if op.border != "constant" or min(pads) < 0:
        source, pads = framed(source, call.size(), op.lead, op.trail, op.border), (0,) * 4
    weights = op.arrays.values()
    return source.apply(
        "Conv",
        *weights,
        kernel_shape=op.taps,
        strides=op.stride,
        dilations=op.dilation,
        pads=pads,
        group=op.groups,
    )


@convert.register
def _pool(op: Pool, call: Call) -> Value:
    """A window that hangs over the end gets more padding, since runtimes differ over `ceil_mode`."""
    (source,), trail = call.inputs, tuple(map(int.__add__, op.trail, op.overhang))
    if op.dilation != (1, 1):
        if op.function == "max":
            return _tap_by_tap(op, "Max", padded(source, op.lead, trail, value=-LARGEST_NUMBER))
        ones = call.net.value(1.0).apply("Expand", [1, 1, *call.size()])
        counted = padded(padded(ones, op.lead, op.trail, value=op.counts_padding), (0, 0), op.overhang)
        return _tap_by_tap(op, "Sum", padded(source, op.lead, trail)) / _tap_by_tap(op, "Sum", counted)
    pads = op.lead + trail
    if op.function == "max":
        return source.apply("MaxPool", kernel_shape=op.size, strides=op.stride, pads=pads)
    counts = op.counts_padding and not any(op.overhang)
    if op.counts_padding and not counts:
        source, pads = padded(source, op.lead, op.trail), (0, 0, *op.overhang)
    return source.apply(
        "AveragePool", kernel_shape=op.size, strides=op.stride, pads=pads, count_include_pad=counts
    )


def _tap_by_tap(op: Pool, operator: str, source: Value) -> Value:
    """TensorRT's pooling has no dilation."""
    for axis, span, gap, stride in zip((2, 3), op.spans, op.dilation, op.stride, strict=True):
        first, *others = (source.cut(axis, at, at + 1 - span or END, stride) for at in range(0, span, gap))
        source = first.apply(operator, *others)
    return source
