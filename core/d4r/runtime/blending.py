"""Runs tiles that are not exact, and fades each into those above it and to its left."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from d4r.compiler.tiling import Tiling
from d4r.errors import AccuracyWarning
from d4r.runtime.passes import Pass
from d4r.runtime.runner import Runner


@contextmanager
def _fading_in(overlaps: list[NDArray[Any]]) -> Iterator[None]:
    """What is written over these takes the place of what was there gradually, along their first axis."""
    before = [each.copy() for each in overlaps]
    yield
    for new, old in zip(overlaps, before, strict=True):
        share = ((np.arange(len(new), dtype=np.float32) + 0.5) / max(len(new), 1))[:, None, None]
        mixed = share * new + (1 - share) * old
        new[...] = np.rint(mixed) if new.dtype.kind == "u" else mixed


def run_blended(runner: Runner, whole: Pass, tiling: Tiling) -> None:
    warnings.warn(
        "this picture is run in tiles, and the network looks further than they overlap, so they are blended; "
        "the result differs a little from that of the whole picture at once",
        AccuracyWarning,
        stacklevel=1,
    )
    bottom = dict.fromkeys(whole.outputs, 0)
    for row in whole.rows(tiling):
        down = {name: rows for name, (rows, _) in row[0].places.items()}
        right = dict.fromkeys(whole.outputs, 0)
        with _fading_in([whole.outputs[name][rows.start : bottom[name]] for name, rows in down.items()]):
            for job, places in row:
                seams = [whole.outputs[name][y, x.start : right[name]] for name, (y, x) in places.items()]
                with _fading_in([each.swapaxes(0, 1) for each in seams]):
                    runner.start(job)
                    runner.finish()
                right = {name: columns.stop for name, (_, columns) in places.items()}
        bottom = {name: rows.stop for name, rows in down.items()}
