"""Convolution and pooling."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from d4r.graph import Conv, Pool
from d4r.graph.ops import Floats
from d4r.graph.windows import Window
from d4r.reference.geometry import padded


def _patches(op: Window, source: Floats) -> Floats:
    """View a source that is padded already as [y][x][tap y][tap x][channel]."""
    windows = sliding_window_view(source, op.spans, axis=(0, 1))
    (down, across), (gap_y, gap_x) = op.stride, op.dilation
    return windows[::down, ::across, :, ::gap_y, ::gap_x].transpose(0, 1, 3, 4, 2)


def convolve(op: Conv, source: Floats) -> Floats:
    patches = _patches(op, padded(source, op.lead, op.trail, op.border))
    result = np.zeros((*patches.shape[:2], len(op.weight)), np.float32)
    for y, x in np.ndindex(op.taps):
        pixels, weight = patches[:, :, y, x], op.weight[:, :, y, x]
        result += pixels * weight[:, 0] if op.is_depthwise else _multiplied(pixels, weight, op.groups)
    return result if op.bias is None else result + op.bias


def _multiplied(pixels: Floats, weight: Floats, groups: int) -> Floats:
    """Multiply each group of channels by its own rows of an [output][input] matrix."""
    if groups == 1:
        return np.asarray(pixels @ weight.T.copy())
    parts = zip(np.split(pixels, groups, axis=2), np.split(weight, groups), strict=True)
    return np.concatenate([_multiplied(*each, 1) for each in parts], axis=2)


def pool(op: Pool, source: Floats) -> Floats:
    def patches(values: Floats, padding: float, beyond: float) -> Floats:
        values = padded(values, op.lead, op.trail, "constant", padding)
        return _patches(op, padded(values, (0, 0), op.overhang, "constant", beyond))

    if op.function == "max":
        return np.asarray(patches(source, -np.inf, -np.inf).max(axis=(2, 3)))
    counts = patches(np.ones_like(source[..., :1]), op.counts_padding, 0).sum(axis=(2, 3))
    # NumPy's own order of sums follows the array's shape, and so would differ from tile to tile.
    taps = patches(source, 0, 0)
    return np.asarray(sum(taps[:, :, y, x] for y, x in np.ndindex(op.size)) / counts)
