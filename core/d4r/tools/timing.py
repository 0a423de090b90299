"""Measures an engine's speed on whole frames."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from itertools import repeat
from typing import Any

import numpy as np

from d4r.engine.engine import Engine
from d4r.engine.gpu import GpuExecutor
from d4r.errors import InputError
from d4r.graph.output_size import check_output_size
from d4r.tools.probes import companions, rendered_frame

WARM_UP_SECONDS = 0.3
"""A GPU that has been idle takes a while to raise its clocks."""


@dataclass(frozen=True)
class StageTiming:
    name: str
    kernel: str
    milliseconds: float
    tflops: float


@dataclass(frozen=True)
class Timing:
    """The times of one frame of random 8-bit pixels, or of a rendered scene."""

    host_milliseconds: float
    """This is the median of `engine.run(image)`, from array to array."""
    stream_milliseconds: float
    """This is the mean time from one result of `engine.stream` to the next."""
    tiles: int = 1
    gpu_milliseconds: float | None = None
    """This is the median of all kernels' time on the device, over all tiles."""
    device_bytes: int | None = None
    stages: tuple[StageTiming, ...] = ()


def sample_frame(engine: Engine, width: int, height: int) -> dict[str, Any]:
    """Return the keywords of `engine.run` for the frame that is timed."""
    model = engine.model
    check_output_size(width, height, model.scale)
    if model.is_temporal:
        engine.history.values_of((width, height), {}, {})  # This refuses a size before it is allocated.
        given = rendered_frame(width, height, 1)
    else:
        given = {
            "image": np.random.default_rng(0).integers(
                0, 256, (height, width, model.input_channels), np.uint8
            )
        }
    return given | companions(model.graph, width, height)


def median_milliseconds(work: Callable[[], object], frames: int) -> float:
    work()
    warm = time.perf_counter() + WARM_UP_SECONDS
    while time.perf_counter() < warm:
        work()
    seconds = []
    for _ in range(frames):
        started = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - started)
    return float(np.median(seconds)) * 1e3


def streamed_milliseconds(engine: Engine, given: dict[str, Any], frames: int) -> float:
    """The frames that fill the pipeline, and those that empty it, are not counted."""
    depth = engine.executor.depth
    lead = 3 * depth - 2
    ends = [time.perf_counter() for _ in engine.stream(repeat(given, lead + frames + depth - 1))]
    return (ends[lead + frames - 1] - ends[lead - 1]) / frames * 1e3


def measure(engine: Engine, width: int, height: int, frames: int, *, wall_time: bool = True) -> Timing:
    if min(width, height, frames) < 1:
        raise InputError("the width, height and number of frames must be at least 1")
    given = sample_frame(engine, width, height)
    host = median_milliseconds(lambda: engine.run(**given), frames * wall_time or 1)
    streamed = streamed_milliseconds(engine, given, frames) if wall_time else host
    if not isinstance(engine.executor, GpuExecutor):
        return Timing(host, streamed)

    def profile() -> Counter[str]:
        frame = engine.prepare(values=given)
        frame.seconds = seconds = Counter[str]()
        engine.submit(frame).result()
        return seconds

    executable = engine.compile(engine.prepare(values=given))
    kernels, flops = {}, Counter[str]()
    for segment in executable.segments:
        for dispatch in (each for batch in segment.batches for each in batch):
            kernels[dispatch.label] = executable.shaders[dispatch.shader].name
            flops[dispatch.label] += dispatch.flops * (len(segment.tiles) or 1)
    # Even and odd temporal frames shift their windows differently, so a row is the mean of one of each.
    together = 2 if executable.twins else 1
    profiles = [profile() for _ in range(together * (frames + 1))][together:]
    seconds = np.reshape(
        [[each[name] for name in kernels] for each in profiles], (frames, together, -1)
    ).mean(axis=1)
    stages = tuple(
        StageTiming(name, kernel, each * 1e3, flops[name] / max(each, 1e-9) / 1e12)
        for (name, kernel), each in zip(kernels.items(), np.median(seconds, axis=0).tolist(), strict=True)
    )
    tiles = max(len(each.tiles) for each in executable.segments) or 1
    gpu = float(np.median(seconds.sum(axis=1))) * 1e3
    return Timing(host, streamed, tiles, gpu, executable.device_bytes, stages)
