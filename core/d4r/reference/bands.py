"""Work on a large image a piece at a time, which bounds the f64 temporaries and keeps them in the cache."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from d4r.graph.ops import Floats
from d4r.reference.rounding import Doubles, Reals

Indices = NDArray[np.intp]

_RUN_VALUES = 1 << 17


def runs(count: int, values_each: int) -> Iterator[Indices]:
    """Split 0 to `count` into runs. Each starts at an even number, since some stages pair their rows."""
    length = 2 * max(1, _RUN_VALUES // (2 * values_each))
    for first in range(0, count, length):
        yield np.arange(first, min(first + length, count))


def assemble(height: int, row_values: int, band: Callable[[Indices], Sequence[Reals]]) -> tuple[Floats, ...]:
    """Assemble images whose rows come from `band`, which is given runs of row numbers."""
    pieces = [[each.astype(np.float32, copy=False) for each in band(y)] for y in runs(height, row_values)]
    return tuple(np.concatenate(image) for image in zip(*pieces, strict=True))


def reflect(positions: Indices, length: int) -> Indices:
    """Mirror positions about the first and the last, which are not repeated."""
    return np.asarray(np.minimum(np.abs(positions), 2 * length - 2 - np.abs(positions)).clip(min=0))


def reflected(image: Floats, x: Indices, y: Indices) -> Doubles:
    height, width, _ = image.shape
    return image[reflect(y, height), reflect(x, width)].astype(np.float64)
