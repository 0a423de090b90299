"""Video's planes, and resampling to any size."""

import math

import numpy as np

from d4r.graph import FrameValues
from d4r.graph.conversions import FromPlanes, Rescale, ToPlane
from d4r.graph.ops import Floats
from d4r.reference.geometry import keys, weighted


def from_planes(op: FromPlanes, luma: Floats, *others: Floats) -> Floats:
    chroma = np.concatenate(others, axis=2)
    for axis, (step, is_cosited) in enumerate(zip(*op.layout, strict=True)):
        if step > 1:
            places = np.arange(luma.shape[axis]) / 2 - (0 if is_cosited else 0.25)
            taps = np.floor(places).astype(int)[:, None] + (0, 1)
            chroma = weighted(chroma, axis, taps, 1 - np.abs(taps - places[:, None]))
    matrix = np.array(op.matrix, np.float32)
    return np.asarray(np.concatenate([luma, chroma], axis=2) @ matrix[:, :3].T + matrix[:, 3])


def to_plane(op: ToPlane, source: Floats) -> Floats:
    *weights, term = op.weights
    plane = source @ np.array(weights, np.float32)[:, None] + term
    for axis, (step, is_cosited) in enumerate(zip(*op.layout, strict=True)):
        if step > 1:
            taps = np.arange(0, plane.shape[axis], 2)[:, None] + (-1, 0, 1)
            shares = (0.25, 0.5, 0.25) if is_cosited else (0, 0.5, 0.5)
            plane = weighted(plane, axis, taps, np.broadcast_to(shares, taps.shape))
    return np.asarray(plane if op.largest is None else np.minimum(plane, op.largest), np.float32)


def rescale(op: Rescale, source: Floats, frame: FrameValues) -> Floats:
    side = 1 - op.axis
    (origin, output_origin), (whole, whole_output), _ = frame.place
    old = whole[side] * op.scale
    step = old / whole_output[side]
    centres = (output_origin[side] + np.arange(frame.sizes.output[side]) + 0.5) * step - 0.5
    radius = math.ceil(2 * max(step, 1))
    taps = np.floor(centres).astype(int)[:, None] + np.arange(1 - radius, 1 + radius)
    weights = keys(np.minimum(np.abs(taps - centres[:, None]) / max(step, 1), 2), -0.5)
    weights /= weights.sum(axis=1, keepdims=True)
    return weighted(source, op.axis, taps - origin[side] * op.scale, weights)
