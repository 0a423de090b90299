"""Attention within windows, and over a whole picture. Pairs are y, x."""

import math
from collections.abc import Sequence

from d4r.formats.onnx_export.converting import Call, Pair, convert
from d4r.formats.onnx_export.padding import LONGEST_SIDE, padded
from d4r.formats.onnx_export.values import Value, Whole
from d4r.graph import Condense, GlobalAttention, WindowAttention
from d4r.graph.attention import CONDENSED_SIDE, CONDENSING_STEP

_NEVER = -1e30
"""This is added to the score of a key that does not exist."""
_ROUNDS = math.ceil(math.log(2 * LONGEST_SIDE / CONDENSED_SIDE, CONDENSING_STEP))
"""So many rounds condense any picture. All are in the graph, and the picture's size picks one's result."""


@convert.register
def _window_attention(op: WindowAttention, call: Call) -> Value:
    leads = [-shift % side for shift, side in zip(op.shift, op.window, strict=True)]
    counts = [
        (length + (lead + side - 1)) // side
        for length, lead, side in zip(call.size(), leads, op.window, strict=True)
    ]

    def tokens(place: int, step: int, margin: int) -> Value:
        """Return an input as [window][head][token][channel], with zeros beyond the picture."""
        sides, first = [side // step for side in op.window], [lead // step + margin for lead in leads]
        last = [
            count * side + (2 * margin - lead) - length
            for count, side, lead, length in zip(counts, sides, first, call.size(place), strict=True)
        ]
        picture, width = padded(call.inputs[place], first, last), call.shapes[place].channels // op.heads
        spans = [side + 2 * margin for side in sides]
        for axis in (1, 0) if margin else ():
            starts = (counts[axis].count() * sides[axis]).reshape(-1, 1)
            picture = picture.take(2 + axis, starts + range(spans[axis]))
        split = picture.reshape(op.heads, width, counts[0], spans[0], counts[1], spans[1])
        return split.transpose(2, 4, 0, 3, 5, 1).reshape(-1, op.heads, math.prod(spans), width)

    keys, values = (tokens(place, op.key_step, op.margin) for place in (1, 2))
    scores = tokens(0, 1, 0).apply("MatMul", keys.transpose(0, 1, 3, 2)) + op.bias
    if not op.margin and _may_overhang(op, call):
        exist = [
            ((at := (count * (side // op.key_step)).count() - lead // op.key_step) >= 0)
            & (at < length + -length % op.multiple)
            for count, side, lead, length in zip(counts, op.window, leads, call.size(1), strict=True)
        ]
        both = exist[0].reshape(counts[0], 1, -1, 1) & exist[1].reshape(1, counts[1], 1, -1)
        scores += both.choose(0, _NEVER).reshape(-1, 1, 1, math.prod(op.key_window))
    mixed = scores.apply("Softmax", axis=-1).apply("MatMul", values)
    pixels = mixed.reshape(*counts, op.heads, *op.window, -1).transpose(2, 5, 0, 3, 1, 4)
    result = pixels.reshape(1, call.result.channels, counts[0] * op.window[0], -1)
    return result.apply(
        "Slice", leads, [length + lead for length, lead in zip(call.size(), leads, strict=True)], [2, 3]
    )


def _may_overhang(op: WindowAttention, call: Call) -> bool:
    """Say whether some size of picture leaves a window without all of its keys."""
    return any(op.shift) or any(
        op.multiple % side and (length.ratio * length.multiple % side or length.offset % side)
        for length, side in zip(call.shapes[1].grid, op.key_window, strict=True)
    )


def _condensed_sizes(size: Pair) -> list[tuple[Value, Pair]]:
    """Return for each round whether it takes place, and the size after it."""
    rounds: list[tuple[Value, Pair]] = []
    for _ in range(_ROUNDS):
        is_large = size[0].at_least(size[1]) >= CONDENSED_SIDE
        size = [is_large.choose((length // CONDENSING_STEP).at_least(1), length) for length in size]
        rounds.append((is_large, size))
    return rounds


def _corner(source: Value, old: Sequence[Whole], new: Sequence[Whole]) -> Value:
    """Return the top left corner of this size, with zeros beyond the picture."""
    missing = [source.net.value(own - its, "int64").at_least(0) for own, its in zip(new, old, strict=True)]
    return padded(source, (0, 0), missing).apply("Slice", [0, 0], new, [2, 3])


@convert.register
def _condense(op: Condense, call: Call) -> Value:
    small, size, square = call.inputs[0], call.size(), (CONDENSED_SIDE,) * 2
    result = _corner(small, size, square)
    for takes_place, _ in _condensed_sizes(size):
        missing = [(CONDENSING_STEP - length).at_least(0) for length in size]
        small = padded(small, (0, 0), missing).apply(
            "Conv", op.weight[:, None], op.bias, strides=(CONDENSING_STEP,) * 2, group=len(op.bias)
        )
        size = [(length // CONDENSING_STEP).at_least(1) for length in size]
        result = takes_place.choose(_corner(small, size, square), result)
    return _corner(result, square, call.size())


@convert.register
def _global_attention(op: GlobalAttention, call: Call) -> Value:
    _, whole = call.around.region(call.shapes[0].grid)
    _, size = _condensed_sizes([(length // op.key_step).at_least(1) for length in whole])[-1]
    pictures = [call.inputs[0], *(each.apply("Slice", [0, 0], size, [2, 3]) for each in call.inputs[1:])]
    queries, keys, values = (
        picture.reshape(op.heads, shape.channels // op.heads, -1)
        for picture, shape in zip(pictures, call.shapes, strict=True)
    )
    shares = queries.transpose(0, 2, 1).apply("MatMul", keys).apply("Softmax", axis=-1)
    mixed = shares.apply("MatMul", values.transpose(0, 2, 1))
    return mixed.transpose(0, 2, 1).reshape(1, call.result.channels, *call.size())
