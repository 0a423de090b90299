"""Replaces samples that are NaN or infinite, which a network would spread over all that it reaches."""

from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

_HALF_EXPONENT = 0x7C00


def _is_finite(picture: NDArray[Any]) -> bool:
    if picture.dtype == np.float16:  # NumPy is many times as fast on the bits.
        return bool((picture.view(np.uint16) & _HALF_EXPONENT).max() < _HALF_EXPONENT)
    return picture.dtype.kind != "f" or bool(np.isfinite(picture).all())


def mended(picture: NDArray[Any]) -> NDArray[Any]:
    """Return an H×W×C picture, or a copy in which each such sample is its finite neighbours' mean, or 0."""
    if _is_finite(picture):
        return picture
    y, x, channel = np.nonzero(~np.isfinite(picture))
    total, count = np.zeros(len(y)), np.zeros(len(y), np.uint8)
    for down, across in product((-1, 0, 1), repeat=2):
        rows, columns = (y + down).clip(0, picture.shape[0] - 1), (x + across).clip(0, picture.shape[1] - 1)
        near = picture[rows, columns, channel]
        is_known = np.isfinite(near)
        total += np.where(is_known, near, 0)
        count += is_known
    result = picture.copy()
    result[y, x, channel] = total / np.maximum(count, 1)
    return result
