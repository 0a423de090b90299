"""Measures an engine's speed."""

import time
from dataclasses import dataclass

import numpy as np

from d4r.engine.engine import Engine
from d4r.engine.frames import Frame
from d4r.errors import InputError
from d4r.graph.output_size import check_output_size
from d4r.runtime.gpu import GpuRunner
from d4r.runtime.opened import WARM_UP_SECONDS
from d4r.tools.probes import companions, rendered_frame


@dataclass(frozen=True)
class StageTiming:
    name: str
    kernel: str
    milliseconds: float
    tflops: float


@dataclass(frozen=True)
class Timing:
    """Medians for one frame of random 8-bit pixels, or of a rendered scene."""

    host_milliseconds: float
    """`engine.run(image, out=...)`, from array to array."""
    tiles: int
    gpu_milliseconds: float | None = None
    """From the start of the first kernel to the end of the last, over all tiles."""
    device_bytes: int | None = None
    stages: tuple[StageTiming, ...] = ()


def measure(engine: Engine, width: int, height: int, frames: int) -> Timing:
    if min(width, height, frames) < 1:
        raise InputError("the width, height and number of frames must be at least 1")
    model = engine.model
    check_output_size(width, height, model.scale)
    if model.is_temporal:
        engine._timeline.following((width, height), {})  # Refuses a size before it is allocated.
        given = rendered_frame(width, height, 1)
    else:
        given = {
            "image": np.random.default_rng(0).integers(
                0, 256, (height, width, model.input_channels), np.uint8
            )
        }
    given |= companions(model.graph, width, height)
    out = engine.run(**given)
    warm = time.perf_counter() + WARM_UP_SECONDS
    while time.perf_counter() < warm:
        engine.run(**given, out=out)
    host_seconds = []
    for _ in range(frames):
        started = time.perf_counter()
        engine.run(**given, out=out)
        host_seconds.append(time.perf_counter() - started)
    host = float(np.median(host_seconds)) * 1e3

    frame = engine._frame(None, given, out)
    if isinstance(frame, Frame):
        first, *others = engine._dispatcher.passes(frame)
        if others:
            return Timing(host, 1)
        jobs = list(first.jobs(engine._dispatcher.tiling(first.route)))
    else:
        jobs = [frame.job]
    job, tiles, runner = jobs[0], len(jobs), engine._runner
    if not isinstance(runner, GpuRunner):
        return Timing(host, tiles)
    plan, sizes = runner.plan(job.work), job.frame.sizes
    seconds = runner.time_stages(job, frames) * tiles
    stages = tuple(
        StageTiming(
            stage.name,
            stage.schedule.kernel.name,
            each * 1e3,
            stage.flops(sizes) * tiles / max(each, 1e-9) / 1e12,
        )
        for stage, each in zip(plan.stages, np.median(seconds, axis=0).tolist(), strict=True)
    )
    gpu = float(np.median(seconds.sum(axis=1))) * 1e3
    return Timing(host, tiles, gpu, plan.layout(sizes).total_bytes, stages)
