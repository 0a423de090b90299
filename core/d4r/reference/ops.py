"""Each operation on [y][x][channel] arrays of f32."""

from collections.abc import Callable
from functools import singledispatch

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from d4r.graph import Concat, Conv, Elementwise, Op, PixelShuffle, Resize
from d4r.graph.ops import Floats

_BAND_BYTES = 4 << 20
"""Patches are multiplied a band of rows at a time, which keeps them in the cache."""


@singledispatch
def apply(op: Op, *inputs: Floats) -> Floats:
    raise NotImplementedError(f"{op.kind} has no reference")


@apply.register
def _convolve(op: Conv, source: Floats) -> Floats:
    outputs, _, kernel_height, kernel_width = op.weight.shape
    height, width, _ = source.shape
    padded = np.pad(source, ((kernel_height // 2,) * 2, (kernel_width // 2,) * 2, (0, 0)))
    patches = sliding_window_view(padded, (kernel_height, kernel_width), axis=(0, 1)).transpose(0, 1, 3, 4, 2)
    matrix = op.weight.transpose(2, 3, 1, 0).reshape(-1, outputs)
    result = np.empty((height, width, outputs), np.float32)
    rows = max(1, _BAND_BYTES // (4 * width * len(matrix)))
    for top in range(0, height, rows):
        band = result[top : top + rows].reshape(-1, outputs)
        np.matmul(patches[top : top + rows].reshape(-1, len(matrix)), matrix, out=band)
        if op.bias is not None:
            band += op.bias
    return result


def _logistic(x: Floats) -> Floats:
    return np.asarray((np.tanh(x / 2) + 1) / 2, np.float32)


_FUNCTIONS: dict[str, Callable[..., Floats]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "prelu": lambda x, slope: np.maximum(x, 0) + slope * np.minimum(x, 0),
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": _logistic,
    "silu": lambda x: x * _logistic(x),
}


@apply.register
def _elementwise(op: Elementwise, *inputs: Floats) -> Floats:
    return _FUNCTIONS[op.function](*inputs, *op.arrays.values())


@apply.register
def _concat(op: Concat, *inputs: Floats) -> Floats:
    return np.concatenate(inputs, axis=2)


@apply.register
def _pixel_shuffle(op: PixelShuffle, source: Floats) -> Floats:
    height, width, _ = source.shape
    blocks = source.reshape(height, width, -1, op.factor, op.factor)
    return blocks.transpose(0, 3, 1, 4, 2).reshape(height * op.factor, width * op.factor, -1)


@apply.register
def _resize(op: Resize, source: Floats) -> Floats:
    if op.mode == "nearest":
        return source.repeat(op.factor, axis=0).repeat(op.factor, axis=1)
    wide = _cubic_rows(source.swapaxes(0, 1), op.factor).swapaxes(0, 1)
    return _cubic_rows(wide, op.factor)


def _cubic_rows(source: Floats, factor: int) -> Floats:
    """Enlarge along the first axis."""
    padded = np.pad(source, ((2, 2), (0, 0), (0, 0)), mode="symmetric")
    result = np.zeros((len(source) * factor, *source.shape[1:]), np.float32)
    for phase in range(factor):
        centre = (phase + 0.5) / factor - 0.5
        for offset in range(-2, 3):
            if weight := _keys(abs(offset - centre)):
                result[phase::factor] += weight * padded[offset + 2 :][: len(source)]
    return result


def _keys(distance: float, a: float = -0.5) -> float:
    if distance <= 1:
        return (a + 2) * distance**3 - (a + 3) * distance**2 + 1
    return a * (distance**3 - 5 * distance**2 + 8 * distance - 4) if distance < 2 else 0.0
