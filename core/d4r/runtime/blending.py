"""Runs a frame in tiles that are not exact, and fades each into those above it and to its left."""

import warnings

import numpy as np

from d4r.errors import AccuracyWarning
from d4r.plan.tiling import Tiling
from d4r.runtime.frames import Frame
from d4r.runtime.runner import Runner


def run_blended(runner: Runner, frame: Frame, tiling: Tiling) -> None:
    warnings.warn(
        "this picture is run in tiles, and the network looks further than they overlap, so they are blended; "
        "the result differs a little from that of the whole picture at once",
        AccuracyWarning,
        stacklevel=1,
    )
    scale, fade = frame.graph.scale, tiling.fade
    widened = [(rows.widened(fade), columns.widened(fade)) for rows, columns in tiling.tiles]
    for job, spans, wider in zip(
        frame.jobs(tiling._replace(tiles=widened)), tiling.tiles, widened, strict=True
    ):
        tile = np.empty_like(job.destination)
        runner.start(job._replace(destination=tile))
        runner.finish()
        for axis, (span, wide) in enumerate(zip(spans, wider, strict=True)):
            new, old = (each.swapaxes(0, axis) for each in (tile, job.destination))
            count = (
                min(len(new), (span.kept.start - wide.kept.start + fade) * scale) if span.kept.start else 0
            )
            share = ((np.arange(count, dtype=np.float32) + 0.5) / max(count, 1))[:, None, None]
            mixed = share * new[:count] + (1 - share) * old[:count]
            new[:count] = np.rint(mixed) if tile.dtype.kind == "u" else mixed
        job.destination[...] = tile
