"""ONNX's operations that reshape, join, cut and pad."""

import math
from collections.abc import Callable

import numpy as np

from d4r.errors import InputError
from d4r.formats.graphs.infer_lengths import Trial
from d4r.formats.graphs.onnx.importer import NodeCall, converts
from d4r.formats.graphs.views import View, counted
from d4r.graph import Canvas, Length
from d4r.graph.ops import MAX_CHANNELS


@converts("Transpose")
def _transpose(call: NodeCall) -> View:
    return call.views.transpose(call.view(), call.attribute("perm", range(call.view().rank)[::-1]))


@converts("Reshape")
def _reshape(call: NodeCall) -> View:
    views, view, given = call.views, call.view(), call.sized(1)

    def sizes(trial: Trial) -> list[int]:
        return [size or views.shape(view, trial)[axis] for axis, size in enumerate(given(trial).tolist())]

    return views.reshape_for_all(view, sizes)


@converts("Flatten")
def _flatten(call: NodeCall) -> View:
    return call.views.reshape(
        call.view(), [math.prod(call.views.shape(call.view())[: call.attribute("axis", 1)]), -1]
    )


@converts("Squeeze")
def _squeeze(call: NodeCall) -> View:
    view = call.view()
    return view.without(
        call.integers(1, "axes", []) or [at for at, each in enumerate(view.dimensions) if not each]
    )


@converts("Unsqueeze")
def _unsqueeze(call: NodeCall) -> View:
    return call.view().with_new(call.integers(1, "axes"))


@converts("DepthToSpace", "SpaceToDepth")
def _shuffle(call: NodeCall) -> View:
    move = call.net.shuffle if call.op == "DepthToSpace" else call.net.unshuffle
    tensor = move(call.picture(), call.attribute("blocksize"), channels_first=call.attribute("mode") == "CRD")
    return call.views.view(tensor, "1cyx")


@converts("Concat")
def _concat(call: NodeCall) -> View:
    parts = [call.operand(place) for place in range(len(call.inputs)) if call.has(place)]
    return call.views.concat(parts, call.attribute("axis"))


@converts("Split")
def _split(call: NodeCall) -> list[View]:
    view = call.view()
    axis = view.axis(call.attribute("axis", 0))
    if view.is_spatial(axis):
        raise InputError("d4r splits only channels")
    count = view.channels.shape[axis]
    ends = np.cumsum(call.integers(1, "split", [math.ceil(count / call.outputs)] * call.outputs)).tolist()
    return [
        call.views.take(view, axis, range(count)[start:end])
        for start, end in zip([0, *ends], ends, strict=False)
    ]


@converts("Gather")
def _gather(call: NodeCall) -> View:
    view, indices = call.view(), call.constant(1)
    axis = view.axis(call.attribute("axis", 0))
    if view.is_spatial(axis):
        raise InputError("d4r gathers only channels")
    result = call.views.take(view, axis, indices.ravel().tolist())
    return result._replace(
        dimensions=(*result.dimensions[:axis], *map(counted, indices.shape), *result.dimensions[axis + 1 :])
    )


@converts("ScatterND")
def _scatter(call: NodeCall) -> View:
    """Assign to some channels. The indices may list every pixel, so a small picture is tried."""
    view, trial = call.view(), call.sizing.declared or (4 * call.net.multiple, 6 * call.net.multiple)
    places = tuple(np.moveaxis(call.sized(1)(trial), -1, 0))
    shape = call.views.shape(view, trial)
    for axis in filter(view.is_spatial, range(len(places))):
        in_order = np.arange(shape[axis]).reshape(-1, *[1] * (places[0].ndim - 1 - axis))
        is_whole = places[0].ndim == len(places) and places[0].shape[axis] == shape[axis]
        if (
            not is_whole
            or (places[axis] != in_order).any()
            or any(np.diff(each, axis=axis).any() for at, each in enumerate(places) if at != axis)
        ):
            raise InputError("d4r replaces only whole channels")
        places = tuple(each.take([0], axis) for each in places)
    if call.attribute("reduction", "none") != "none":
        raise InputError("d4r replaces channels, but does not add to them")
    return call.views.replaced(view, places, call.view(2))


@converts("Slice")
def _slice(call: NodeCall) -> View:
    view, starts, ends = call.view(), call.sized(1, "starts"), call.sized(2, "ends")
    count = len(starts(call.sizing.typical))
    for place, (axis, step) in enumerate(
        zip(call.integers(3, "axes", range(count)), call.integers(4, None, [1] * count), strict=True)
    ):

        def part(trial: Trial, place: int = place, step: int = step) -> slice:
            return slice(int(starts(trial)[place]), int(ends(trial)[place]), step)

        view = call.views.cut(view, axis, part)
    return view


@converts("Pad")
def _pad(call: NodeCall) -> View:
    view, pads, sizing = call.view(), call.sized(1, "pads"), call.sizing
    axes = [view.axis(axis) for axis in call.integers(3, None, range(view.rank))]
    size, origin = list(call.net.shapes[view.tensor].grid), [0, 0]
    kept, mode = list(size), call.attribute("mode", "constant")
    for place, axis in enumerate(axes):
        own = view.picture_axis(axis)
        lead = sizing.constant("padding at the top or left", call.element(1, place, "pads"))

        def added(trial: Trial, place: int = place) -> int:
            return int(pads(trial)[place] + pads(trial)[place + len(axes)])

        if own is None:
            if lead or added(sizing.typical):
                raise InputError("d4r pads only rows and columns")
            continue
        origin[own] = -lead
        trail = added(sizing.typical) - lead if sizing.is_constant(added) else 0
        kept[own] += min(lead, 0) + min(trail, 0)
        size[own] = _padded(call, size[own], own, added, lead)
    if not any(origin) and tuple(size) == call.net.shapes[view.tensor].grid:
        return view
    tensor = view.tensor
    if mode in ("wrap", "reflect") and tuple(kept) != call.net.shapes[tensor].grid:
        # What is cut off must not come back as padding.
        tensor = call.net.add(Canvas(tuple(kept), tuple(max(each, 0) for each in origin)), tensor)
        origin = [min(each, 0) for each in origin]
    op = Canvas(tuple(size), tuple(origin), mode, float(call.constant(2, "value", 0).item()))
    return view._replace(tensor=call.net.add(op, tensor))


def _padded(call: NodeCall, length: Length, axis: int, added: Callable[[Trial], int], lead: int) -> Length:
    sizing = call.sizing
    if not sizing.is_constant(added):
        return sizing.fit(axis, lambda trial: length.at(trial[axis]) + added(trial))
    pixels = added(sizing.typical)
    if sizing.declared and length == Length() and lead == 0 < pixels:
        # With a fixed size, an exporter leaves only this much of padding to a multiple.
        for multiple in (4, 8, 16, 32, 64):
            if -sizing.declared[axis] % multiple == pixels:
                return Length(multiple=multiple)
    return length + pixels


@converts("Tile", "Expand")
def _repeat(call: NodeCall) -> View:
    views, view, given = call.views, call.view(), call.sized(1)
    counts = given(call.sizing.typical).tolist()
    view = view._replace(dimensions=((),) * (len(counts) - view.rank) + view.dimensions)
    counts = [1] * (view.rank - len(counts)) + counts
    if call.op == "Expand":
        counts = [1 if view.dimensions[axis] else count for axis, count in enumerate(counts)]
    is_point = all(axis.is_point for axis in call.net.shapes[view.tensor].axes)
    if is_point and view.rank == 4 and not any(view.dimensions[2:]) and min(counts[2:]) > 1:
        # A pooled value is spread over the picture again.
        size = [call.sizing.resized(view.tensor, own, call.element(1, own - 2)) for own in (0, 1)]
        view = views.view(call.net.stretch(views.tensor(view, "1cyx"), size, "nearest"), "1cyx")
        counts[2:] = [1, 1]
    if min(counts) < 1 or math.prod(counts) > MAX_CHANNELS:
        raise InputError("d4r repeats only channels, and pooled values")
    return views.rearranged(view, lambda channels: np.tile(channels, counts))
