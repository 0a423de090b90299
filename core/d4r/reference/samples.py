"""Between a picture's samples and the 0..1 scale that networks work on."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray


def to_unit(image: NDArray[Any]) -> NDArray[np.float32]:
    values = image.astype(np.float32)
    if image.dtype.kind == "u":
        values /= np.iinfo(image.dtype).max
    return values


def from_unit(values: NDArray[np.float32], dtype: DTypeLike) -> NDArray[Any]:
    """Integers are clamped and rounded; floats are left as they are."""
    sample = np.dtype(dtype)
    if sample.kind == "u":
        values = np.rint(np.clip(values, 0, 1) * np.iinfo(sample.str).max)
    return values.astype(sample)
