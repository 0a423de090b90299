"""CNN2's operations. Coordinates and mip blocks are the whole picture's, also in a tile."""

from functools import reduce

import numpy as np

from d4r.graph import Cnn2Inputs, Cnn2Layer, Elementwise, FrameValues, Length
from d4r.graph.frame import Region
from d4r.graph.ops import Floats
from d4r.graph.shapes import Grid
from d4r.reference.bands import Indices, assemble
from d4r.reference.ops import apply


def _region(tensor: Floats, frame: FrameValues) -> Region:
    """After an upscaler, its picture is larger than the graph's input."""
    return frame.place.region(Grid.square(Length() * (tensor.shape[1] // frame.sizes.input[0])))


def cnn2_inputs(op: Cnn2Inputs, inputs: list[Floats], frame: FrameValues) -> Floats:
    colour, depth = inputs
    if op.mip_level:
        (left, top), (whole_width, whole_height) = _region(colour, frame)
        colour = _blur_rows(colour.swapaxes(0, 1), 2**op.mip_level, left, whole_width).swapaxes(0, 1)
        colour = _blur_rows(colour, 2**op.mip_level, top, whole_height)
    return np.concatenate([colour, depth], axis=2)


def _blur_rows(source: Floats, block: int, origin: int, whole: int) -> Floats:
    """Along the first axis: average blocks, and interpolate between their centres."""
    position = (origin + np.arange(len(source)) + 0.5) / block - 0.5
    before = np.floor(position).astype(np.intp)
    blocks = np.arange(before[0], before[-1] + 2).clip(0, (whole - 1) // block)
    # Clamping repeats the picture's edge. At a tile's own edge it is wrong, but only within the overlap.
    members = (blocks * block - origin + np.arange(block)[:, None]).clip(0, len(source) - 1)
    means = reduce(np.add, (source[rows] for rows in members)) / block
    result = np.diff(means, axis=0)[before - before[0]]
    result *= (position - before).astype(np.float32)[:, None, None]
    result += means[before - before[0]]
    return np.asarray(result)


def cnn2_layer(op: Cnn2Layer, inputs: list[Floats], frame: FrameValues) -> Floats:
    height, width, _ = inputs[0].shape
    size = op.weight.shape[3]
    taps = np.ascontiguousarray(op.weight[: op.channels].transpose(2, 3, 1, 0))  # [y][x][input][output]

    def band(rows: Indices) -> list[Floats]:
        around = np.arange(rows[0] - size // 2, rows[-1] + size // 2 + 1)
        features = _features(op, inputs[0], inputs[1], around, frame)
        sums = np.zeros((len(rows), width, op.channels), np.float32)
        for y, x in np.ndindex(size, size):
            sums += features[y : y + len(rows), x : x + width] @ taps[y, x]
        result = sums.clip(0, 1) if op.activation == "clamp" else apply(Elementwise(op.activation), sums)
        if op.blend is not None:
            result[..., :3] = (1 - op.blend) * inputs[2][rows] + op.blend * result[..., :3]
        return [result]

    return assemble(height, 4 * width, band)[0]


def _features(op: Cnn2Layer, before: Floats, static: Floats, rows: Indices, frame: FrameValues) -> Floats:
    """A layer's 12 channels in these rows, which may lie outside, with the border at both sides."""
    height, width, _ = before.shape
    (left, top), (whole_width, whole_height) = _region(before, frame)
    inside = rows.clip(0, height - 1)
    u = (left + np.arange(width)) / whole_width
    v = (top + inside[:, None]) / whole_height
    features = np.empty((len(rows), width, 12), np.float32)
    features[..., 0:4] = before[inside]
    features[..., 4:8] = static[inside]
    features[..., 8] = u
    features[..., 9] = v
    features[..., 10] = np.sin(10 * u if op.wave == "u" else 20 * v)
    features[..., 11] = 1
    sides = ((0, 0), (op.weight.shape[3] // 2,) * 2, (0, 0))
    if op.border == "clamp":
        return np.pad(features, sides, mode="edge")
    features[rows != inside] = 0
    return np.pad(features, sides)
