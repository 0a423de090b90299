"""Holds a device to the reference for one model, and finds the stage at which they part."""

import math
import time
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from d4r import reference
from d4r.compiler import Precision
from d4r.engine.engine import Engine
from d4r.engine.gpu import GpuExecutor
from d4r.graph import Effects, FrameValues, Sizes
from d4r.graph.ops import Floats
from d4r.metrics import pixel_errors, psnr
from d4r.model import Model
from d4r.reference.probes import probes
from d4r.tools.agreement import Agreement, agreement
from d4r.tools.probes import companions
from d4r.tools.stages import step_through

_STAGE_TOLERANCE = {"f16": 4e-3, "f32": 1e-4}
"""These are shares of the stage's largest value. One rounding to f16 is 5e-4, and weights are rounded too."""
_SEARCHED_SIDE = 384
"""The reference holds whole tensors, so a picture of more pixels a side is searched round its worst one."""


class StageDifference(NamedTuple):
    stage: str
    relative_error: float
    """This is the largest error over the stage's largest value."""
    difference: Floats
    """This H×W array has each pixel's largest error."""


@dataclass
class Verdict:
    found: Agreement
    milliseconds: float
    """A second run of the picture took so long, from host to host."""
    probe_psnr: float | None
    """The worst score on the generated probes shows how the network bears a precision. It is not judged."""
    difference: Floats = field(repr=False)
    first_stage: StageDifference | None = None
    """On a mismatch, this is the first stage that is wrong even for its own inputs, if any is."""


class Expected:
    """The reference's results, worked out once for all devices."""

    def __init__(self, model: Model, image: Floats) -> None:
        self.images = [image, *probes(model.input_channels).values()]
        with Engine(model, "reference") as engine:
            self.results = [_run(engine, each) for each in self.images]


def _extra_inputs(engine: Engine, image: Floats) -> dict[str, Any]:
    return companions(engine.model.graph, image.shape[1], image.shape[0])


def _run(engine: Engine, image: Floats) -> Floats:
    result: Floats = engine.run(image, **_extra_inputs(engine, image))
    return result


def has_edges(model: Model) -> bool:
    return any(isinstance(node.op, Effects) for node in model.graph.nodes)


def judge(engine: Engine, expected: Expected) -> Verdict:
    image, wanted = expected.images[0], expected.results[0]
    actual, extra_inputs = _run(engine, image), _extra_inputs(engine, image)
    started = time.perf_counter()
    engine.run(image, out=actual, **extra_inputs)
    milliseconds = (time.perf_counter() - started) * 1e3
    scores = [
        psnr(_run(engine, probe).clip(0, 1), result.clip(0, 1))
        for probe, result in zip(expected.images[1:], expected.results[1:], strict=True)
    ]
    found = agreement(actual, wanted, engine.precision, has_edges=has_edges(engine.model))
    verdict = Verdict(found, milliseconds, float(np.min(scores)), pixel_errors(actual, wanted))
    if not found.is_same:
        worst = np.unravel_index(verdict.difference.argmax(), verdict.difference.shape)
        verdict.first_stage = _first_wrong_stage(
            engine, image, *(int(at) // engine.model.scale for at in worst)
        )
    return verdict


def _first_wrong_stage(engine: Engine, image: Floats, y: int, x: int) -> StageDifference | None:
    """The reference goes on from each stage's result on the device, so earlier rounding does not add up."""
    window, stored = _searched_window(engine, image, y, x)
    graph, size = engine.model.graph, (window.shape[1], window.shape[0])
    extra_inputs = _extra_inputs(engine, window)
    inputs = {name: reference.to_unit(extra_inputs[name]) for name in graph.inputs if name in extra_inputs}
    steps = step_through(
        engine, FrameValues(Sizes(size, size), values=extra_inputs), {graph.input: window, **inputs}
    )
    wrong: list[StageDifference] = []
    waiting: dict[str, Floats] = {}

    def compare(name: str, wanted: Floats) -> Floats:
        if wrong or name not in stored:
            return wanted
        while name not in waiting:  # A stage may have several results, and need not run in the graph's order.
            waiting.update(next(steps).results)
        actual = waiting.pop(name)
        if difference := _judge_stage(name, actual, wanted, engine.precision):
            wrong.append(difference)
        return actual

    reference.evaluate(engine.model.graph, window, compare, **extra_inputs)
    return wrong[0] if wrong else None


def _searched_window(engine: Engine, image: Floats, y: int, x: int) -> tuple[Floats, Collection[str]]:
    """Return a part round a pixel that runs as one tile, and the tensors that the device stores for it."""
    side = _SEARCHED_SIDE if engine.model.graph.is_local else max(image.shape)
    while True:
        window = image[_around(y, side, image.shape[0]), _around(x, side, image.shape[1])]
        if not isinstance(engine.executor, GpuExecutor):
            return window, engine.model.graph.shapes
        frame = engine.prepare(window, _extra_inputs(engine, window))
        if engine.compile(frame).tensors or side < 2:
            return window, engine.executor.check(frame)[0].stored
        side //= 2


def _around(centre: int, most: int, length: int) -> slice:
    side = min(most, length)
    start = min(max(centre - side // 2, 0), length - side)
    return slice(start, start + side)


def _judge_stage(name: str, actual: Floats, wanted: Floats, precision: Precision) -> StageDifference | None:
    errors = pixel_errors(actual, wanted)
    # Below this, f16 has no full precision.
    relative = float(errors.max()) / max(float(np.abs(wanted).max()), 2.0**-10)
    if relative <= _STAGE_TOLERANCE[precision]:
        return None
    return StageDifference(name, math.inf if math.isnan(relative) else relative, errors)
