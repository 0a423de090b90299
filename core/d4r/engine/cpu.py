"""Runs jobs through the reference."""

import math
import time
from collections.abc import Iterator, Mapping

import numpy as np

from d4r import reference
from d4r.graph import FrameValues, Sizes
from d4r.graph.ops import Floats
from d4r.runtime.runner import Job, Runner, Step, Work, over_budget
from d4r_kernels.texels import Texels

_DEFAULT_BUDGET = 256 << 20
_GENEROUS_BUDGET = 4 << 30
"""For networks whose tiles are inexact, or mostly overlap."""
_FAR = 64
_RGB10A2 = Texels(channels=4, storage="unorm10")


class CpuRunner(Runner):
    backend, name = "cpu", "NumPy"

    def __init__(self, memory: int | None, exact: bool) -> None:
        self._memory, self._exact = memory, exact
        self._state: dict[str, Floats] = {}

    def objection(self, work: Work, sizes: Sizes) -> str | None:
        graph = work.graph
        if not graph.is_temporal:
            need = reference.peak_bytes(graph, sizes)
            can_be_cut = graph.is_local or len(graph.steps) > 1
            budget = _DEFAULT_BUDGET if graph.tiles_exactly and graph.reach < _FAR else _GENEROUS_BUDGET
            return over_budget(need, self._memory or (budget if can_be_cut else need))
        need = sum(4 * shape.channels * math.prod(shape.grid.size(sizes)) for shape in graph.shapes.values())
        return over_budget(need, self._memory or need)

    def start(self, job: Job) -> None:
        graph, inputs = job.work.graph, {} if job.frame.reset else dict(self._state)
        for name, values in job.inputs.items():
            missing = graph.shapes[name].channels - values.shape[2]
            inputs[name] = reference.to_unit(values)
            if missing:
                inputs[name] = np.pad(inputs[name], ((0, 0), (0, 0), (0, missing)), constant_values=1)
        results = reference.run(graph, inputs, job.frame, exact=self._exact)
        self._state = {previous: results[source] for previous, source in graph.state.items()}
        for name, (destination, crop) in job.outputs.items():
            result = results[name][crop]
            if job.work.samples.packs_result:
                destination[...] = _RGB10A2.encode(result)
            else:
                destination[...] = reference.from_unit(result[..., : destination.shape[2]], destination.dtype)

    def step_through(self, work: Work, frame: FrameValues, inputs: Mapping[str, Floats]) -> Iterator[Step]:
        tensors = dict(inputs)
        for node in work.graph.steps:
            started = time.perf_counter()
            values = reference.run_node(
                node.op, [tensors[name] for name in node.inputs], frame, exact=self._exact
            )
            results = dict(zip(work.graph.results[node.name], values, strict=True))
            tensors |= results
            yield Step(node.name, results, time.perf_counter() - started)

    def read_state(self) -> dict[str, Floats]:
        return dict(self._state)

    def write_state(self, state: Mapping[str, Floats]) -> None:
        self._state = dict(state)
