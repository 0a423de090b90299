"""ncnn's layers that hold constants, or reshape, join, cut and pad."""

import math
from itertools import pairwise

import numpy as np

from d4r.errors import InputError
from d4r.formats.graphs.ncnn.call import UNSET, Call, converts
from d4r.formats.graphs.views import Operand, View
from d4r.graph import Canvas

_THREE_AXES = [(0, 1, 2), (0, 2, 1), (1, 0, 2), (1, 2, 0), (2, 0, 1), (2, 1, 0)]


@converts("Split", "Noop")
def _split(call: Call) -> list[Operand]:
    return list(call.inputs) * (len(call.layer.outputs) // len(call.inputs))


@converts("MemoryData")
def _constant(call: Call) -> Operand:
    shape = [size for key in (2, 11, 1, 0) if (size := call.layer.whole(key))]
    if call.layer.whole(21, 1):
        return call.weights.plain(*shape)
    return call.weights.tagged(math.prod(shape)).reshape(shape)


@converts("PixelShuffle", "Reorg")
def _shuffle(call: Call) -> View:
    move = call.net.shuffle if call.layer.kind == "PixelShuffle" else call.net.unshuffle
    return call.views.view(
        move(call.picture(), call.layer.whole(0, 1), channels_first=not call.layer.whole(1)), "cyx"
    )


@converts("ShuffleChannel")
def _shuffle_channels(call: Call) -> View:
    source, groups = call.picture(), call.layer.whole(0, 1)
    channels = np.arange(call.net.channels(source)).reshape(
        (-1, groups) if call.layer.whole(1) else (groups, -1)
    )
    return call.views.view(call.net.pick(source, channels.T.ravel().tolist()), "cyx")


@converts("Concat")
def _concat(call: Call) -> View:
    call.view()
    return call.views.concat(call.inputs, call.layer.whole(0))


@converts("Slice")
def _slice(call: Call) -> list[View]:
    view, layer = call.view(), call.layer
    axis = view.axis(layer.whole(1))
    if view.is_spatial(axis):
        raise InputError("d4r splits only channels")
    count, parts = view.channels.shape[axis], len(layer.outputs)
    ends = [0, *(index % count for index in layer.wholes(2)), count] if layer.wholes(2) else [0]
    for place, size in enumerate([] if layer.wholes(2) else layer.wholes(0)):
        ends.append(ends[-1] + ((count - ends[-1]) // (parts - place) if size == UNSET else size))
    return [call.views.take(view, axis, range(count)[start:end]) for start, end in pairwise(ends)]


@converts("Crop")
def _crop(call: Call) -> View:
    view, layer = call.view(), call.layer
    call.refuse(19, "expressions for its bounds")
    if len(call.inputs) > 1:
        like, first = call.net.shapes[call.picture(1)], layer.whole(2)
        tensor = call.net.add(Canvas(like.lengths, (layer.whole(1), layer.whole(0))), call.picture())
        return call.views.view(call.net.pick(tensor, range(first, first + like.channels)), "cyx")
    parts: dict[int, slice] = {}
    if starts := layer.wholes(9):
        for axis, start, end in zip(
            layer.wholes(11) or range(len(starts)), starts, layer.wholes(10), strict=True
        ):
            parts[axis] = slice(0 if start == UNSET else start, None if end in (UNSET, 0) else end)
    else:
        for key in range(min(view.rank, 3)):
            start, length, margin = layer.whole(key), layer.whole(3 + key), layer.whole(6 + key)
            parts[-1 - key] = slice(start, start + length if length > 0 else -margin or None)
    for axis, part in parts.items():
        view = call.views.cut(view, axis, lambda _, part=part: part, is_literal=True)  # type: ignore[misc]
    return view


@converts("Padding")
def _padding(call: Call) -> View:
    layer = call.layer
    for key, what in (
        (6, "a value for each channel"),
        (7, "padding of channels"),
        (8, "padding of channels"),
    ):
        call.refuse(key, what)
    padding, border = (
        [layer.whole(key) for key in (0, 2, 1, 3)],
        {0: "constant", 1: "edge", 2: "reflect"}[layer.whole(4)],
    )
    return call.views.view(call.net.pad(call.picture(), padding, border, layer.real(5)), "cyx")


@converts("Permute")
def _permute(call: Call) -> View:
    view, order = call.view(), call.layer.whole(0)
    if view.rank not in (2, 3) or order < 0:
        raise InputError("d4r reorders only arrays of two or three axes")
    return call.views.transpose(view, (_THREE_AXES if view.rank == 3 else [(0, 1), (1, 0)])[order])


@converts("Reshape", "Flatten")
def _reshape(call: Call) -> Operand:
    call.refuse(3, "a permutation")
    call.refuse(6, "an expression for its shape")
    source = call.inputs[0]
    old = call.views.shape(source) if isinstance(source, View) else source.shape
    kept = {0: old[-1], 1: (1, *old)[-2], 2: old[0] if len(old) > 2 else 1, 11: old[1] if len(old) > 3 else 1}
    sizes = [
        size or kept[key] for key in (2, 11, 1, 0) if (size := call.layer.whole(key, UNSET)) != UNSET
    ] or [-1]
    return call.views.reshape(source, sizes) if isinstance(source, View) else source.reshape(sizes)
