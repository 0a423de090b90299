"""Replaces samples that are NaN or infinite, which a network would spread over all that it reaches."""

from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray


def _is_finite(picture: NDArray[Any]) -> bool:
    """Look at the bits as integers, which NumPy does many times as fast, and with no array in between."""
    if picture.dtype.kind != "f":
        return True
    signed, unsigned = (picture.dtype.str.replace("f", kind) for kind in "iu")
    infinity, minus_infinity = np.array([np.inf, -np.inf], picture.dtype).view(unsigned)
    # Only what is negative, infinite or NaN has bits as large as infinity's.
    largest = picture.view(unsigned).max()
    return bool(largest < infinity or (largest < minus_infinity and picture.view(signed).max() < infinity))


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
