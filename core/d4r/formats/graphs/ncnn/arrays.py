"""ncnn's layers that hold constants, or reshape, join, cut and pad."""

import math
from itertools import pairwise

import numpy as np

from d4r.errors import InputError
from d4r.formats.graphs.infer_lengths import Trial
from d4r.formats.graphs.ncnn.call import UNSET, LayerCall, converts
from d4r.formats.graphs.ncnn.expressions import measures
from d4r.formats.graphs.views import Operand, View
from d4r.graph import Canvas

_THREE_AXES = [(0, 1, 2), (0, 2, 1), (1, 0, 2), (1, 2, 0), (2, 0, 1), (2, 1, 0)]


@converts("Split", "Noop")
def _split(call: LayerCall) -> list[Operand]:
    return list(call.inputs) * (len(call.layer.outputs) // len(call.inputs))


@converts("MemoryData")
def _constant(call: LayerCall) -> Operand:
    shape = [size for key in (2, 11, 1, 0) if (size := call.layer.whole(key))]
    if call.layer.whole(21, 1):
        return call.weights.plain(*shape)
    return call.weights.tagged(math.prod(shape)).reshape(shape)


@converts("PixelShuffle", "Reorg")
def _shuffle(call: LayerCall) -> View:
    move = call.net.shuffle if call.layer.kind == "PixelShuffle" else call.net.unshuffle
    return call.views.view(
        move(call.picture(), call.layer.whole(0, 1), channels_first=not call.layer.whole(1)), "cyx"
    )


@converts("ShuffleChannel")
def _shuffle_channels(call: LayerCall) -> View:
    source, groups = call.picture(), call.layer.whole(0, 1)
    channels = np.arange(call.net.channels(source)).reshape(
        (-1, groups) if call.layer.whole(1) else (groups, -1)
    )
    return call.views.view(call.net.pick(source, channels.T.ravel().tolist()), "cyx")


@converts("Concat")
def _concat(call: LayerCall) -> View:
    call.view()
    return call.views.concat(call.inputs, call.layer.whole(0))


@converts("Slice")
def _slice(call: LayerCall) -> list[View]:
    view, layer = call.view(), call.layer
    axis = view.axis(layer.whole(1))
    if view.is_spatial(axis):
        raise InputError("d4r splits only channels")
    count, parts = view.channels.shape[axis], len(layer.outputs)
    ends = [0, *(index % count for index in layer.wholes(2)), count] if layer.wholes(2) else [0]
    for place, size in enumerate([] if layer.wholes(2) else layer.wholes(0)):
        ends.append(ends[-1] + ((count - ends[-1]) // (parts - place) if size == UNSET else size))
    return [call.views.take(view, axis, range(count)[start:end]) for start, end in pairwise(ends)]


def _part(start: int, end: int) -> slice:
    return slice(0 if start == UNSET else start, None if end in (UNSET, 0) else end)


@converts("Crop")
def _crop(call: LayerCall) -> View:
    view, layer = call.view(), call.layer
    if 19 in layer.texts:
        starts, ends = call.sizes(19), call.sizes(20)
        for at, axis in enumerate(call.sizes(21)(call.sizing.typical)):
            view = call.views.cut(view, axis, lambda trial, at=at: _part(starts(trial)[at], ends(trial)[at]))  # type: ignore[misc]
        return view
    if len(call.inputs) > 1:
        like, first = call.reference(), layer.whole(2)
        call.views.overhangs.measured.add(view.tensor)
        tensor = call.net.add(Canvas(like.grid, (layer.whole(1), layer.whole(0))), call.picture())
        return call.views.view(call.net.pick(tensor, range(first, first + like.channels)), "cyx")
    parts: dict[int, slice] = {}
    if firsts := layer.wholes(9):
        for axis, start, end in zip(
            layer.wholes(11) or range(len(firsts)), firsts, layer.wholes(10), strict=True
        ):
            parts[axis] = _part(start, end)
    else:
        for key in range(min(view.rank, 3)):
            start, length, margin = layer.whole(key), layer.whole(3 + key), layer.whole(6 + key)
            parts[-1 - key] = slice(start, start + length if length > 0 else -margin or None)
    for axis, part in parts.items():
        view = call.views.cut(view, axis, lambda _, part=part: part)  # type: ignore[misc]
    return view


@converts("CopyTo")
def _copy_to(call: LayerCall) -> View:
    layer, view, new = call.layer, call.view(), call.view(1)
    starts = dict(zip(map(view.axis, layer.wholes(11)), layer.wholes(9), strict=True)) or dict(
        enumerate(map(layer.whole, (2, 1, 0)))
    )
    first = starts.pop(0, 0) % view.channels.size
    if any(starts.values()):
        raise InputError("d4r replaces only whole channels")
    return call.views.replaced(view, (slice(first, first + new.channels.size),), new)


@converts("Padding")
def _padding(call: LayerCall) -> View:
    layer = call.layer
    call.refuse(6, "a value for each channel")
    call.refuse(7, "padding of channels")
    call.refuse(8, "padding of channels")
    padding = [layer.whole(key) for key in (0, 2, 1, 3)]
    border = {0: "constant", 1: "edge", 2: "reflect"}[layer.whole(4)]
    return call.views.view(call.net.pad(call.picture(), padding, border, layer.real(5)), "cyx")


@converts("Permute")
def _permute(call: LayerCall) -> View:
    view, order = call.view(), call.layer.whole(0)
    if view.rank not in (2, 3) or order < 0:
        raise InputError("d4r reorders only arrays of two or three axes")
    return call.views.transpose(view, (_THREE_AXES if view.rank == 3 else [(0, 1), (1, 0)])[order])


@converts("Reshape", "Flatten")
def _reshape(call: LayerCall) -> Operand:
    call.refuse(3, "a permutation")
    source, layer = call.inputs[0], call.layer

    def sizes(trial: Trial) -> list[int]:
        if 6 in layer.texts:
            return call.sizes(6)(trial)[::-1]
        old = measures(call.shapes(trial)[0])
        given = {letter: layer.whole(key, UNSET) for letter, key in zip("cdhw", (2, 11, 1, 0), strict=True)}
        return [size or old[letter] for letter, size in given.items() if size != UNSET] or [-1]

    if isinstance(source, View):
        return call.views.reshape_for_all(source, sizes)
    return source.reshape(sizes(call.sizing.typical))


@converts("ExpandDims", "Squeeze")
def _unit_axes(call: LayerCall) -> View:
    view, axes = call.view(), call.layer.wholes(3)
    if not axes:
        raise InputError("it does not list its axes; convert the model again")
    return view.without(axes) if call.layer.kind == "Squeeze" else view.with_new(axes)
