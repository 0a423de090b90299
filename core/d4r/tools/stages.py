"""Runs a graph one stage at a time, to compare each with something else."""

from collections.abc import Iterator, Mapping

import numpy as np

from d4r.compiler import Samples, least_ratio
from d4r.engine.engine import Engine
from d4r.errors import InputError
from d4r.graph import FrameValues
from d4r.graph.ops import Floats
from d4r.runtime.runner import Step, Work


def step_through(engine: Engine, frame: FrameValues, inputs: Mapping[str, Floats]) -> Iterator[Step]:
    """`inputs` has the graph's inputs and state; missing state is zeros. The engine's next frame resets."""
    graph, given = engine.model.graph, dict(inputs)
    work = Work(graph, Samples("float32", least_ratio=least_ratio(frame.sizes)), engine.precision)
    if limit := engine._runner.objection(work, frame.sizes):
        raise InputError(f"a frame of this size would pass {limit}")
    for name in (*graph.inputs, *graph.state):
        width, height = graph.shapes[name].grid.size(frame.sizes)
        shape = (height, width, graph.shapes[name].channels)
        if name in (*graph.state, *graph.optional):
            given.setdefault(name, np.full(shape, name in graph.optional, np.float32))
        if given[name].shape != shape:
            raise InputError(f"`{name}` has the shape {given[name].shape}, and needs {shape}")
    engine._timeline.interrupt()
    return engine._runner.step_through(work, frame, given)
