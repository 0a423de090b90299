"""Operations that rearrange pixels, or sample them at computed places."""

import numpy as np

from d4r.formats.onnx_export.converting import Call, convert
from d4r.formats.onnx_export.values import Value
from d4r.formats.onnx_names import BORDERS, MODES
from d4r.graph import Interleave, PixelShuffle, PixelUnshuffle, Warp


@convert.register
def _pixel_shuffle(op: PixelShuffle, call: Call) -> Value:
    return call.inputs[0].apply("DepthToSpace", blocksize=op.factor, mode="CRD")


@convert.register
def _pixel_unshuffle(op: PixelUnshuffle, call: Call) -> Value:
    """ONNX has a block's pixels first, and the channels within each."""
    order = np.arange(call.result.channels).reshape(op.factor**2, -1).T.ravel()
    return call.inputs[0].apply("SpaceToDepth", blocksize=op.factor).take(1, order)


@convert.register
def _interleave(op: Interleave, call: Call) -> Value:
    axis = "yx".index(op.over)
    order = call.size()[axis].count().reshape(*((-1, op.parts) if op.undoes else (op.parts, -1)))
    return call.inputs[0].take(2 + axis, order.transpose(1, 0).reshape(-1))


def sampled(op: Warp, source: Value, grid: Value) -> Value:
    """`grid` has x and y as its channels, with −1 and 1 on the picture's edges or outermost centres."""
    return source.apply(
        "GridSample",
        grid.transpose(0, 2, 3, 1),
        mode=MODES[op.mode],
        padding_mode=BORDERS[op.border],
        align_corners=op.places == "centres",
    )


def as_grid(pixels: Value, length: Value) -> Value:
    """Turn places that count pixels into those that have −1 and 1 on the picture's edges."""
    return (2 * pixels + 1) / length - 1


@convert.register
def _warp(op: Warp, call: Call) -> Value:
    source, places = call.inputs
    if op.places in ("centres", "edges"):
        return sampled(op, source, places)
    lengths = call.net.value(call.size()[::-1]).to("float32").reshape(1, 2, 1, 1)
    if op.places == "offsets":
        factor = op.factor(*call.shapes)
        y, x = ((length.count().to("float32") + 0.5) / factor - 0.5 for length in call.size(1))
        own = call.spread(x.reshape(1, 1, 1, -1)).join(call.spread(y.reshape(1, 1, -1, 1)))
        places = places.clip(-op.reach, op.reach) + own
    # A tie would not survive the division.
    return sampled(op, source, as_grid(places.apply("Round") if op.mode == "nearest" else places, lengths))
