"""Convolution and pooling."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from d4r.graph import Conv, Pool
from d4r.graph.ops import Floats
from d4r.graph.windows import Window
from d4r.reference.bands import in_bands
from d4r.reference.geometry import padded

_BAND_BYTES = 4 << 20
"""Patches are multiplied a band of rows at a time, which keeps them in the cache."""
_LONE_PRODUCTS, _SHORTEST_RUN = 1 << 18, 24
"""OpenBLAS keeps so few products in the calling thread. A narrow layer waits on the copying of its patches,
so it is cut into such runs of pixels, and our threads share the copying too."""


def _patches(op: Window, source: Floats) -> Floats:
    """View a source that is padded already as [y][x][tap y][tap x][channel]."""
    windows = sliding_window_view(source, op.spans, axis=(0, 1))
    (down, across), (gap_y, gap_x) = op.stride, op.dilation
    return windows[::down, ::across, :, ::gap_y, ::gap_x].transpose(0, 1, 3, 4, 2)


def convolve(op: Conv, source: Floats) -> Floats:
    source = padded(source, op.lead, op.trail, op.border)
    patches = source[:, :, None, None] if op.taps == op.stride == (1, 1) else _patches(op, source)
    if op.is_depthwise:
        result = np.einsum("yxstc,stc->yxc", patches, op.weight[:, 0].transpose(1, 2, 0).copy())
    elif op.groups == 1:
        result = _multiplied(patches, op.weight)
    else:
        groups = (np.split(patches, op.groups, axis=4), np.split(op.weight, op.groups))
        result = np.concatenate(list(map(_multiplied, *groups)), axis=2)
    if op.bias is not None:
        result += op.bias
    return np.asarray(result)


def _multiplied(patches: Floats, weight: Floats) -> Floats:
    height, width = patches.shape[:2]
    matrix = weight.transpose(2, 3, 1, 0).reshape(-1, len(weight)).copy()
    result = np.empty((height, width, len(weight)), np.float32)
    is_narrow = matrix.size * _SHORTEST_RUN <= _LONE_PRODUCTS
    rows = max(1, (_BAND_BYTES // 8 if is_narrow else _BAND_BYTES) // (4 * width * len(matrix)))

    def multiply(band: slice) -> None:
        lines, sums = patches[band].reshape(-1, len(matrix)), result[band].reshape(-1, len(weight))
        run = _LONE_PRODUCTS // matrix.size if is_narrow else len(lines)
        whole = len(lines) // run * run
        runs = sums[:whole].reshape(-1, run, len(weight))
        np.matmul(lines[:whole].reshape(-1, run, len(matrix)), matrix, out=runs)
        np.matmul(lines[whole:], matrix, out=sums[whole:])

    in_bands(multiply, height, rows, threaded=is_narrow)
    return result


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
