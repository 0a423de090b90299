"""Runs frames through the reference."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from d4r import reference
from d4r.compiler import Limits, Precision, Signature
from d4r.compiler.plan import Step, Stored
from d4r.compiler.tiler import Tiler
from d4r.compiler.tiling import Cut, Tiling
from d4r.engine.executor import HOST_BYTES, DeviceExecutor, StageResult
from d4r.engine.frames import Frame
from d4r.errors import InputError
from d4r.graph import FrameValues, Graph
from d4r.graph.ops import Floats
from d4r.runtime.arrays import window
from d4r.runtime.job import Job
from d4r_kernels.tensors import Picture
from d4r_kernels.texels import Texels

_DEFAULT_BUDGET, _GENEROUS_BUDGET = 256 << 20, 4 << 30
_FAR = 64
"""A network that looks so far, or pools over the picture, gets the generous budget. Cutting it is costly."""
_RGB10A2 = Texels(channels=4, storage="unorm10")


def _tiler(graph: Graph) -> Tiler:
    """Each node is a step, and each tensor is f32."""
    stored = {
        name: Stored(name, Picture(channels=shape.channels, sample="float32"), shape.grid)
        for name, shape in graph.shapes.items()
    }
    steps = [
        Step(
            (node.name,),
            tuple(stored[name] for name in dict.fromkeys(node.inputs)),
            tuple(stored[name] for name in graph.results[node.name]),
            stored[node.name].grid,
            node.op.pixel_flops,
        )
        for node in graph.steps
    ]
    return Tiler(graph, steps)


def _peak_bytes(cut: Cut) -> int:
    """Return an upper bound on what the reference holds at once for one tile."""
    last_use = {each: step for step in cut.steps for each in step.reads}
    by_shape = {(each.grid, each.tensor): each for step in cut.steps for each in (*step.reads, *step.results)}
    sizes = {shape: each.bytes(cut.window) for shape, each in by_shape.items()}
    held = peak = sum(sizes[each.grid, each.tensor] for each in cut.reads)
    for step in cut.steps:
        held += sum(sizes[each.grid, each.tensor] for each in step.results)
        peak = max(
            peak, held + 2 * max(sizes[each.grid, each.tensor] for each in (*step.reads, *step.results))
        )
        finished = (each for each in step.reads if last_use[each] is step and each not in cut.writes)
        held -= sum(sizes[each.grid, each.tensor] for each in finished)
    return peak


class CpuExecutor(DeviceExecutor):
    backend, name = "cpu", "NumPy"

    def __init__(self, memory: int | None, tile: int | None, exact: bool) -> None:
        self._memory, self._tile, self._exact = memory, tile, exact
        self._state: dict[str, Floats] = {}
        self._tiler: Callable[[Graph], Tiler] = cache(_tiler)
        self._tilings: Callable[[Signature], Tiling] = lru_cache(16)(self._tiling)

    def _tiling(self, signature: Signature) -> Tiling:
        def fit(budget: float) -> Tiling:
            return self._tiler(graph).fit(
                signature,
                Limits(memory=budget),
                self._tile,
                measured,
                host_bytes=HOST_BYTES,
                has_device=False,
            )

        def measured(tiling: Tiling) -> tuple[Tiling, Limits]:
            return tiling, Limits(max(map(_peak_bytes, tiling.cuts)), 0, 0, 0)

        graph = signature.graph
        if not self._memory and graph.can_tile:
            is_near = all(axis.is_local and axis.reach + axis.drift < _FAR for axis in graph.axes)
            for budget in (_DEFAULT_BUDGET, _GENEROUS_BUDGET)[not is_near :]:
                with suppress(InputError):
                    return fit(budget)
        return fit(self._memory or math.inf)

    def check(self, frame: Frame) -> Tiling:
        return self._tilings(frame.signature)

    def start(self, frame: Frame, job: Job) -> None:
        graph, tiling = frame.signature.graph, self.check(frame)
        nodes = {node.name: node for node in graph.nodes}
        arrays: dict[str, Any] = dict(job.inputs)
        for number, cut in enumerate(tiling.cuts):
            for each in cut.writes:
                shape = (*tiling.size(each)[::-1], each.tensor.channels)
                arrays[each.name] = (
                    job.outputs[each.name] if each.name in job.outputs else np.empty(shape, np.float32)
                )
            steps = [nodes[step.nodes[0]] for step in cut.steps]
            wanted = [*(each.name for each in cut.writes), *graph.state.values()]
            for part in (each for each in tiling.parts(cut) if each.band == job.band):
                tensors = {} if frame.values.reset else dict(self._state)
                for each, origin in zip(cut.reads, part.origins, strict=True):
                    if each.name in arrays:  # Or else it is optional, and was left out.
                        given = window(arrays[each.name], origin, each.grid.size(cut.window)[::-1])
                        tensors[each.name] = _widened(given, each.tensor.channels)
                values = (
                    replace(frame.values, sizes=cut.window, tile=part.place)
                    if graph.can_tile
                    else frame.values
                )
                results = reference.run(graph, tensors, values, exact=self._exact, steps=steps, wanted=wanted)
                for each, (start, size, destination) in zip(cut.writes, part.crops, strict=True):
                    _store(
                        window(arrays[each.name], destination, size[::-1]),
                        window(results[each.name], start, size[::-1]),
                    )
                self._state = {previous: results[source] for previous, source in graph.state.items()}
            needed = {each.name for later in tiling.cuts[number + 1 :] for each in later.reads}
            arrays = {name: each for name, each in arrays.items() if name in needed}
        job.is_done = True

    def step_through(
        self, graph: Graph, precision: Precision, frame: FrameValues, inputs: Mapping[str, Floats]
    ) -> Iterator[StageResult]:
        tensors = dict(inputs)
        for node in graph.steps:
            started = time.perf_counter()
            values = reference.run_node(
                node.op, [tensors[name] for name in node.inputs], frame, exact=self._exact
            )
            results = dict(zip(graph.results[node.name], values, strict=True))
            tensors |= results
            yield StageResult(node.name, results, time.perf_counter() - started)

    def read_state(self) -> dict[str, Floats]:
        return dict(self._state)

    def write_state(self, state: Mapping[str, Floats]) -> None:
        self._state = dict(state)


def _widened(array: NDArray[Any], channels: int) -> Floats:
    """One channel stands for all. Otherwise those that are missing are 1."""
    values, missing = reference.to_unit(array), channels - array.shape[2]
    if missing and array.shape[2] == 1:
        return values.repeat(channels, axis=2)
    return np.pad(values, ((0, 0), (0, 0), (0, missing)), constant_values=1) if missing else values


def _store(destination: NDArray[Any], values: Floats) -> None:
    if destination.dtype == np.uint32:
        destination[...] = _RGB10A2.encode(values)
    else:
        with np.errstate(over="ignore"):
            destination[...] = reference.from_unit(values[..., : destination.shape[2]], destination.dtype)
