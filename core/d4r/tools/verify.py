"""Holds a device to the reference for one model, and finds the stage at which they part."""

import math
import time
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from d4r import reference
from d4r.compiler import Precision
from d4r.engine.engine import Engine
from d4r.graph import Effects, FrameValues, Sizes
from d4r.graph.ops import Floats
from d4r.metrics import pixel_errors, psnr
from d4r.model import Model
from d4r.runtime.gpu import GpuRunner
from d4r.tools.agreement import Agreement, agreement
from d4r.tools.probes import companions, probes
from d4r.tools.stages import step_through

_STAGE_TOLERANCE = {"f16": 4e-3, "f32": 1e-4}
"""Of the stage's largest value. One rounding to f16 is 5e-4 of it, and weights are rounded too."""
_SEARCHED_SIDE = 384
"""Input pixels. The reference holds whole tensors, so a larger picture is searched round its worst pixel."""


class StageDifference(NamedTuple):
    stage: str
    relative_error: float
    """The largest, over the stage's largest value."""
    difference: Floats
    """H×W: each pixel's largest error."""


@dataclass
class Verdict:
    found: Agreement
    milliseconds: float
    """For a second run of the picture, from host to host."""
    probe_psnr: float | None
    """The worst on the generated probes. It shows how the network bears a precision, and is not judged."""
    difference: Floats = field(repr=False)
    first_stage: StageDifference | None = None
    """On a mismatch, the first stage that is wrong even for its own inputs, if any is."""


class Expected:
    """The reference's results, worked out once for all devices."""

    def __init__(self, model: Model, image: Floats) -> None:
        self.images = [image, *probes(model.input_channels).values()]
        with Engine(model, "cpu") as engine:
            self.results = [_run(engine, each) for each in self.images]


def _further(engine: Engine, image: Floats) -> dict[str, Any]:
    return companions(engine.model.graph, image.shape[1], image.shape[0])


def _run(engine: Engine, image: Floats) -> Floats:
    return engine.run(image, **_further(engine, image))


def has_edges(model: Model) -> bool:
    return any(isinstance(node.op, Effects) for node in model.graph.nodes)


def judge(engine: Engine, expected: Expected) -> Verdict:
    image, wanted = expected.images[0], expected.results[0]
    actual, further = _run(engine, image), _further(engine, image)
    started = time.perf_counter()
    engine.run(image, out=actual, **further)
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
    graph = engine.model.graph
    route = engine._framer.of_array(image, _further(engine, image)).whole(engine.precision).route
    assert isinstance(engine._runner, GpuRunner)
    across, down = image.shape[1::-1]
    if graph.is_local:
        across, down = engine._dispatcher.tiling(route).window
    window = image[_around(y, down, image.shape[0]), _around(x, across, image.shape[1])]
    stored, size = engine._runner.plan(route.work).stored, (window.shape[1], window.shape[0])
    further = _further(engine, window)
    inputs = {name: reference.to_unit(further[name]) for name in graph.inputs if name in further}
    steps = step_through(
        engine, FrameValues(Sizes(size, size), values=further), {graph.input: window, **inputs}
    )
    wrong: list[StageDifference] = []

    def compare(name: str, wanted: Floats) -> Floats:
        if wrong or name not in stored:
            return wanted
        actual = next(step.results[name] for step in steps if step.node == name)
        if difference := _judge_stage(name, actual, wanted, engine.precision):
            wrong.append(difference)
        return actual

    reference.evaluate(engine.model.graph, window, compare, **further)
    return wrong[0] if wrong else None


def _around(centre: int, tile: int, length: int) -> slice:
    side = min(tile, _SEARCHED_SIDE)
    start = min(max(centre - side // 2, 0), length - side)
    return slice(start, start + side)


def _judge_stage(name: str, actual: Floats, wanted: Floats, precision: Precision) -> StageDifference | None:
    errors = pixel_errors(actual, wanted)
    # Below this, f16 has no full precision.
    relative = float(errors.max()) / max(float(np.abs(wanted).max()), 2.0**-10)
    if relative <= _STAGE_TOLERANCE[precision]:
        return None
    return StageDifference(name, math.inf if math.isnan(relative) else relative, errors)
