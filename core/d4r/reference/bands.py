"""Work on a large image a piece at a time, which bounds the f64 temporaries and keeps them in the cache."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from d4r.graph.ops import Floats
from d4r.reference.rounding import Reals

Indices = NDArray[np.intp]

_RUN_VALUES = 1 << 17
_THREADS = min(8, os.cpu_count() or 1)


def runs(count: int, values_each: int) -> Iterator[Indices]:
    """Split 0 to `count` into runs. Each starts at an even number, since some stages pair their rows."""
    length = 2 * max(1, _RUN_VALUES // (2 * values_each))
    for first in range(0, count, length):
        yield np.arange(first, min(first + length, count))


def assemble(height: int, row_values: int, band: Callable[[Indices], Sequence[Reals]]) -> tuple[Floats, ...]:
    """Assemble images whose rows come from `band`, which is given runs of row numbers."""
    pieces = [[each.astype(np.float32, copy=False) for each in band(y)] for y in runs(height, row_values)]
    return tuple(np.concatenate(image) for image in zip(*pieces, strict=True))


def in_bands(work: Callable[[slice], None], height: int, rows: int, *, threaded: bool = True) -> None:
    """Share bands of so many rows between threads. `work` stores its own results."""

    def work_through(tops: range) -> None:
        with np.errstate(all="ignore"):
            for top in tops:
                work(slice(top, top + rows))

    tops = range(0, height, rows)
    if threaded and len(tops) > _THREADS:
        with ThreadPoolExecutor(_THREADS) as threads:
            list(threads.map(work_through, (tops[first::_THREADS] for first in range(_THREADS))))
    else:
        work_through(tops)


def reflect(positions: Indices, length: int) -> Indices:
    """Mirror positions about the first and the last, which are not repeated."""
    return np.asarray(np.minimum(np.abs(positions), 2 * length - 2 - np.abs(positions)).clip(min=0))
