"""ONNX's convolutions, poolings, products, resizes and sampling."""

from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from d4r.errors import InputError
from d4r.formats.graphs.onnx.importer import NodeCall, converts
from d4r.formats.graphs.views import View
from d4r.formats.onnx_names import ALIGNMENTS, BORDERS, MODES, ROUNDINGS
from d4r.graph import Conv, Length, Pool, Warp
from d4r.graph.windows import Window

AnyWindow = TypeVar("AnyWindow", bound=Window)

_MODES = {name: own for own, name in MODES.items()}
_BORDERS = {name: own for own, name in BORDERS.items()}
_ALIGNMENTS = {name: own for own, name in ALIGNMENTS.items()} | {"pytorch_half_pixel": "centres"}
_ROUNDINGS = {name: own for own, name in ROUNDINGS.items()}


def _placed(call: NodeCall, op: AnyWindow) -> AnyWindow:
    """Give a window the node's strides, dilations and explicit padding."""
    if len(op.taps) != 2:
        raise InputError("d4r has only windows of two dimensions")
    stride, dilation = (tuple(call.attribute(name, (1, 1))) for name in ("strides", "dilations"))
    padding = (0,) * 4 if call.attribute("auto_pad") == "VALID" else tuple(call.attribute("pads", (0,) * 4))
    return replace(op, stride=stride, dilation=dilation, padding=padding)


def _padded(call: NodeCall, op: AnyWindow) -> AnyWindow:
    op, way = _placed(call, op), call.attribute("auto_pad", "")
    if way.startswith("SAME"):
        return replace(
            op, padding=call.sizing.same_padding(call.picture(), op.spans, op.stride, way == "SAME_LOWER")
        )
    return op


def _with_weights(call: NodeCall) -> Conv:
    return Conv(call.floats(1), call.floats(2) if call.has(2) else None, call.attribute("group", 1))


@converts("Conv")
def _conv(call: NodeCall) -> View:
    op = _with_weights(call)
    if op.weight.ndim == 3:
        return _across_channels(call, op)
    return call.views.view(call.net.convolve(call.picture(), _padded(call, op)), "1cyx")


def _across_channels(call: NodeCall, op: Conv) -> View:
    """The one-dimensional filter that efficient channel attention runs along the channels."""
    count, taps = call.view().channels.size, op.weight.size
    is_plain = all(call.attribute(name, [1]) == [1] for name in ("strides", "dilations"))
    if (
        op.weight.shape[:2] != (1, 1)
        or not is_plain
        or call.attribute("pads", [0, 0]) != [(taps - 1) / 2] * 2
    ):
        raise InputError("d4r has only windows of two dimensions")
    tap = np.arange(count) - np.arange(count)[:, None] + taps // 2
    matrix = np.where((tap >= 0) & (tap < taps), op.weight.ravel()[tap.clip(0, taps - 1)], np.float32(0))
    return call.views.dense(call.view(), matrix, None if op.bias is None else op.bias.repeat(count))


@converts("ConvTranspose")
def _conv_transpose(call: NodeCall) -> View:
    op, source, way = _placed(call, _with_weights(call)), call.picture(), call.attribute("auto_pad", "")
    weight = op.weight.reshape(op.groups, -1, *op.weight.shape[1:]).swapaxes(1, 2)
    extra = np.array(call.attribute("output_padding", (0, 0)))
    lead, trail = np.array(op.lead), np.array(op.trail)
    lengths = np.array([call.sizing.length(source, axis) for axis in (0, 1)])
    wanted = call.attribute("output_shape", lengths * op.stride if way.startswith("SAME") else None)
    if call.attribute("output_shape") and not call.sizing.declared:
        raise InputError("it has a fixed output size, though the input's is free")
    if wanted is not None:
        total = (lengths - 1) * op.stride + op.spans + extra - wanted[-2:]
        lead = np.maximum(total // 2 if way == "SAME_UPPER" else total - total // 2, 0)
        trail = total - lead
    op = replace(
        op, weight=weight.reshape(-1, *weight.shape[2:]), padding=(*lead.tolist(), *(trail - extra).tolist())
    )
    return call.views.view(call.net.convolve_transposed(source, op), "1cyx")


@converts("MaxPool", "AveragePool")
def _pool(call: NodeCall) -> View:
    function, size = "max" if call.op == "MaxPool" else "mean", tuple(call.attribute("kernel_shape"))
    counts, rounds_up = (bool(call.attribute(name)) for name in ("count_include_pad", "ceil_mode"))
    source, op = call.picture(), _padded(call, Pool(function, size, counts, rounds_up))
    # With a fixed size, exporters write global pooling as one window over everything.
    if call.sizing.declared and not any(op.lead + op.trail) and size == call.views.shape(call.view())[2:]:
        return call.views.reduce(call.view(), function, [2, 3])
    return call.views.view(call.net.add(op, source), "1cyx")


@converts("MatMul", "Gemm")
def _product(call: NodeCall) -> View:
    if isinstance(call.inputs[1], View):
        raise InputError("d4r multiplies a pixel's channels by a matrix, and not a matrix by them")
    weight = call.floats(1) * np.float32(call.attribute("alpha", 1))
    if weight.ndim != 2 or call.attribute("transA"):
        raise InputError("d4r multiplies only a pixel's channels by one matrix")
    result = call.views.dense(call.view(), weight if call.attribute("transB") else weight.T)
    if not call.has(2):
        return result
    return call.views.combine("add", result, call.floats(2) * np.float32(call.attribute("beta", 1)))


def _setting(call: NodeCall, name: str, default: str, known: dict[str, str]) -> str:
    if (value := call.attribute(name, default)) not in known:
        raise InputError(f"its {name} is {value!r:.40}; d4r has {', '.join(known)}")
    return known[value]


@converts("Resize", "Upsample")
def _resize(call: NodeCall) -> View:
    view, is_old = call.view(), call.op == "Upsample" or call.opset < 11
    layout = "1yxc" if view.rank == 4 and view.picture_axis(1) == 0 else "1cyx"
    source, mode = call.views.tensor(view, layout), _setting(call, "mode", "nearest", _MODES)
    if call.attribute("antialias") or call.attribute("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise InputError("d4r has no resize that filters as it reduces, or that keeps the aspect ratio")
    settings: dict[str, Any] = {
        "alignment": _setting(
            call, "coordinate_transformation_mode", "asymmetric" if is_old else "half_pixel", _ALIGNMENTS
        ),
        "rounding": _setting(call, "nearest_mode", "floor" if is_old else "round_prefer_floor", _ROUNDINGS),
        "cubic": call.attribute("cubic_coeff_a", -0.75),
        "border": "skip" if call.attribute("exclude_outside") else "edge",
    }
    axes = [view.axis(axis) for axis in call.attribute("axes", range(4))]
    spatial = [layout.index(letter) for letter in "yx"]
    has_sizes = not is_old and call.has(3)
    given = call.sized(3) if has_sizes else lambda _: call.constant(1 if is_old else 2, "scales")
    unchanged = call.views.shape(view) if has_sizes else (1,) * 4
    wanted = dict(zip(axes, given(call.sizing.typical).tolist(), strict=True))
    if any(value != unchanged[axis] for axis, value in wanted.items() if axis == layout.index("c")):
        raise InputError("d4r resizes only rows and columns")
    if not has_sizes:
        factors = [wanted.get(axis, 1) for axis in spatial]
        if is_old and mode == "nearest" and min(factors) < 1:
            # Before opset 11, an axis that shrinks is rounded up, and one that grows is rounded down.
            smaller = [min(each, 1) for each in factors]
            source = call.net.scale(source, smaller, mode, **settings | {"rounding": "up"})
            factors = [max(each, 1) for each in factors]
            if max(factors) == 1:
                return call.views.view(source, layout)
        return call.views.view(call.net.scale(source, factors, mode, **settings), layout)
    size = list(call.net.shapes[source].grid)
    for own, axis in enumerate(spatial):
        if axis in axes:
            size[own] = call.sizing.resized(source, own, call.element(3, axes.index(axis)))
    is_pytorchs = call.attribute("coordinate_transformation_mode") == "pytorch_half_pixel"
    if is_pytorchs and Length.fixed(1) in size:
        raise InputError("ONNX and PyTorch disagree on its resize to a single pixel")
    return call.views.view(call.net.stretch(source, size, mode, **settings), layout)


@converts("GridSample")
def _grid_sample(call: NodeCall) -> View:
    """The batch's axis may hold groups of channels, each with a grid of its own."""
    views, net, source = call.views, call.net, call.view()
    if source.rank != 4 or [source.picture_axis(axis) for axis in (2, 3)] != [0, 1]:
        raise InputError("d4r samples only pictures, laid out as channels, rows and columns")
    grid = call.inputs[1]
    if not isinstance(grid, View):
        grid = None if grid is None else call.ramp(grid, views.view(source.tensor, "1yxc"))
    if not grid or grid.rank != 4 or [grid.picture_axis(axis) for axis in (1, 2)] != [0, 1]:
        raise InputError("its grid is neither computed from the picture nor a plain ramp")
    mode = _setting(call, "mode", "linear", _MODES | {"bilinear": "bilinear", "bicubic": "bicubic"})
    border = _setting(call, "padding_mode", "zeros", _BORDERS)
    is_aligned = bool(call.attribute("align_corners"))
    op, factor, term = (
        Warp("centres" if is_aligned else "edges", mode=mode, border=border),
        np.ones(2),
        np.zeros(2),
    )
    if call.sizing.declared and border == "mirror":
        raise InputError("it mirrors the picture at a fixed size; export it with a free width and height")
    if call.sizing.declared:
        # The file's numbers are for its one size. In pixels they hold for any.
        lengths = np.array(views.shape(source)[:1:-1])
        op, factor, term = replace(op, places="pixels"), (lengths - is_aligned) / 2, (lengths - 1) / 2
    groups = zip(source.channels[:, :, 0, 0].tolist(), grid.channels[:, 0, 0].tolist(), strict=True)
    sampled = [
        net.add(op, net.pick(source.tensor, own), net.affine(net.pick(grid.tensor, places), factor, term))
        for own, places in groups
    ]
    return source._replace(tensor=net.concat(*sampled))
