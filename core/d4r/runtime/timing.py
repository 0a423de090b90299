"""Measures an engine's speed."""

import time
from dataclasses import dataclass

import numpy as np

from d4r.errors import InputError
from d4r.runtime.engine import Engine
from d4r.runtime.frames import check_output_size
from d4r.runtime.gpu import GpuRunner

_WARM_UP_SECONDS = 0.3
"""A GPU that has been idle takes a while to raise its clocks."""


@dataclass(frozen=True)
class StageTiming:
    name: str
    kernel: str
    milliseconds: float
    tflops: float


@dataclass(frozen=True)
class Timing:
    """Medians for one frame of random 8-bit pixels. The cpu backend has only the host's time."""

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
    check_output_size(width, height, engine.model.scale)
    image = np.random.default_rng(0).integers(0, 256, (height, width, engine.model.input_channels), np.uint8)
    out = engine.run(image)
    warm = time.perf_counter() + _WARM_UP_SECONDS
    while time.perf_counter() < warm:
        engine.run(image, out=out)
    host_seconds = []
    for _ in range(frames):
        started = time.perf_counter()
        engine.run(image, out=out)
        host_seconds.append(time.perf_counter() - started)
    host = float(np.median(host_seconds)) * 1e3

    (across, down), tiles = engine._tiling("uint8", width, height)
    runner = engine._runner
    if not isinstance(runner, GpuRunner):
        return Timing(host, len(tiles))
    plan = runner.plan("uint8")
    seconds = runner.time_stages(image[:down, :across], frames) * len(tiles)
    pixels = across * down * len(tiles)
    stages = tuple(
        StageTiming(
            stage.result.node,
            stage.schedule.kernel.name,
            each * 1e3,
            stage.flops * pixels / max(each, 1e-9) / 1e12,
        )
        for stage, each in zip(plan.stages, np.median(seconds, axis=0).tolist(), strict=True)
    )
    gpu = float(np.median(seconds.sum(axis=1))) * 1e3
    return Timing(host, len(tiles), gpu, plan.layout(across, down).total_bytes, stages)
