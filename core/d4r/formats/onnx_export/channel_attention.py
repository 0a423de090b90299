"""Attention across channels. Its matrices are [down][across][head][row][column] while they are worked on."""

from d4r.formats.onnx_export.converting import Call, convert
from d4r.formats.onnx_export.padding import padded
from d4r.formats.onnx_export.values import Value, Whole
from d4r.graph import ChannelProducts, ChannelSoftmax, MixChannels
from d4r.graph.channel_attention import SHORTEST_NORM

_WINDOWS, _PERIODS = (2, 4, 0, 1, 3, 5), (3, 5, 0, 1, 2, 4)
"""These bring [head][channel][y / size][y % size][x / size][x % size] into the order of regions."""


def _regions(
    op: ChannelProducts | MixChannels, call: Call, place: int, down: Whole
) -> tuple[Value, list[Whole]]:
    """Return an input as [down][across][head][channel][pixel], and its shape with pixels as y and x."""
    height, width = call.size(place)
    missing = [0 if side == 1 else -length % side for length, side in ((height, down), (width, op.size))]
    split: list[Whole] = [op.heads, call.shapes[place].channels // op.heads]
    split += [(height + missing[0]) // down, down, (width + missing[1]) // op.size, op.size]
    order = _WINDOWS if op.is_windowed else _PERIODS
    ordered, shape = (
        padded(call.inputs[place], (0, 0), missing).reshape(*split).transpose(*order),
        [split[axis] for axis in order],
    )
    return ordered.reshape(*shape[:4], -1), shape


def _as_matrices(call: Call, place: int, heads: int, width: int) -> Value:
    return call.inputs[place].transpose(0, 2, 3, 1).reshape(*call.size(place), heads, -1, width)


def _as_picture(call: Call, matrices: Value) -> Value:
    return matrices.reshape(1, *call.around.size(call.result.grid), call.result.channels).transpose(
        0, 3, 1, 2
    )


@convert.register
def _channel_products(op: ChannelProducts, call: Call) -> Value:
    down = op.size if op.is_windowed else call.size()[0]
    queries, keys = (_regions(op, call, place, down)[0] for place in (0, 1))
    squares = (each.apply("ReduceSumSquare", [4]).transpose(0, 1, 2, 4, 3) for each in (queries, keys))
    return _as_picture(call, queries.apply("MatMul", keys.transpose(0, 1, 2, 4, 3)).join(*squares, axis=3))


@convert.register
def _channel_softmax(op: ChannelSoftmax, call: Call) -> Value:
    sums = _as_matrices(call, 0, len(op.temperatures), op.width).cut(4, 0, op.used)
    own, its = (
        sums.cut(3, row, row + 1).apply("Sqrt").at_least(SHORTEST_NORM) for row in (op.width, op.width + 1)
    )
    cosines = sums.cut(3, 0, op.used) / own.transpose(0, 1, 2, 4, 3) / its
    shares = (cosines * op.temperatures[:, None, None]).apply("Softmax", axis=-1).transpose(0, 1, 2, 4, 3)
    return _as_picture(call, shares.apply("Pad", [0] * 8 + [op.width - op.used] * 2))


@convert.register
def _mix_channels(op: MixChannels, call: Call) -> Value:
    channels, (height, _) = call.result.channels, call.size()
    regions, shape = _regions(op, call, 0, op.size)
    matrices = _as_matrices(call, 1, op.heads, channels // op.heads).transpose(0, 1, 2, 4, 3)
    order = _WINDOWS if op.is_windowed else _PERIODS
    mixed = matrices.apply("MatMul", regions).reshape(*shape).transpose(*map(order.index, range(6)))
    return mixed.reshape(1, channels, height + -height % op.size, -1).apply(
        "Slice", [0, 0], call.size(), [2, 3]
    )
