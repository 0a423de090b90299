"""Runs frames on the host, tile by tile, through the reference."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, lru_cache, partial
from itertools import islice, product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from d4r import reference
from d4r.compiler import Limits, Precision, Signature
from d4r.compiler.plan import Step, Stored
from d4r.compiler.tiler import Tiler
from d4r.compiler.tiling import Cut, Part, Tiling, padded
from d4r.engine.executor import HOST_BYTES, DeviceExecutor, StageResult
from d4r.engine.frames import Frame
from d4r.errors import InputError
from d4r.graph import FrameValues, Graph, Node
from d4r.graph.ops import Floats
from d4r.graph.shapes import Grid
from d4r.runtime.arrays import window
from d4r.runtime.job import Job
from d4r_kernels.tensors import Picture
from d4r_kernels.texels import Texels

_SMALL_BUDGET, _MIDDLE_BUDGET, _LARGE_BUDGET = 256 << 20, 1 << 30, 4 << 30
_MOST_WORK = 1.1
"""The small budget serves unless its tiles would do more than so many times the whole picture's work."""
_FAR = 64
"""A network that looks so far, or pools over the picture, gets the large budget. Cutting it is costly."""
_COPIED_BYTE_COST = 300
"""Such a network keeps a tensor between segments if each byte saves so many floating-point operations. Any
other would save little that way, and would take memory that grows with the picture."""
_KEPT_PLANS = 4
"""Programs are kept for so many ways of cutting a graph into segments. Each may copy the weights."""
_STORED_AT_ONCE = 1 << 16
"""So many values stay in the cache while they are rounded."""
_RGB10A2 = Texels(channels=4, storage="unorm10")

Program = Callable[[Mapping[str, Floats], FrameValues], dict[str, Floats]]
"""A program runs some steps on a tile, and returns the tensors that are wanted of them."""


def _peak_bytes(cut: Cut) -> int:
    """Return an upper bound on what one tile holds at once."""
    last_use = {each: step for step in cut.steps for each in (*step.reads, *step.results)}
    size = cache(lambda grid, tensor: tensor.bytes(*grid.size(cut.window)))
    sizes: dict[Stored, int] = {each: size(each.grid, each.tensor) for each in last_use}
    held = peak = sum(sizes[each] for each in cut.reads)
    for step in cut.steps:
        held += sum(sizes[each] for each in step.results)
        peak = max(peak, held + 2 * max(sizes[each] for each in (*step.reads, step.results[0])))
        finished = (each for each in (*step.reads, *step.results) if last_use[each] is step)
        held -= sum(sizes[each] for each in finished if each not in cut.writes)
    return peak


def _work(tiling: Tiling) -> float:
    """Return the products in all the tiles, over those of the whole picture."""
    in_tiles = whole = 1
    for cut in tiling.cuts:
        in_tiles += len(cut.rows) * len(cut.columns) * sum(step.flops(cut.window) for step in cut.steps)
        whole += sum(step.flops(padded(tiling.sizes, cut.margin)) for step in cut.steps)
    return in_tiles / whole


class HostExecutor(DeviceExecutor):
    """The `reference` backend. It is `cpu` too, for a temporal model."""

    name = "NumPy"

    def __init__(self, backend: str, memory: int | None, tile: int | None, exact: bool) -> None:
        self.backend, self._memory, self._tile, self._exact = backend, memory, tile, exact
        self._state: dict[str, Floats] = {}
        self._tiler: Callable[[Graph], Tiler] = cache(self._tiler_of)
        self._programs = lru_cache(_KEPT_PLANS)(self._programs_of)
        self._tilings: Callable[[Signature], Tiling] = lru_cache(16)(self._tiling)

    def _program(self, graph: Graph, steps: Sequence[Node], wanted: Sequence[str]) -> Program:
        return partial(reference.run, graph, exact=self._exact, steps=steps, wanted=wanted)

    def _scratch(self, node: Node, graph: Graph) -> int:
        """Count the values for each pixel that a node holds as it works, beyond two more of its tensors."""
        return 5 * graph.shapes[node.name].channels * (getattr(node.op, "function", "") in ("gelu", "erf"))

    def _allocate(self, height: int, width: int, channels: int) -> Floats:
        return np.empty((height, width, channels), np.float32)

    def _tiler_of(self, graph: Graph) -> Tiler:
        """Each node is a step, and each tensor is f32. A step's scratch is a result that nothing reads."""

        def tensor(name: str, channels: int, grid: Grid) -> Stored:
            return Stored(name, Picture(channels=channels, sample="float32"), grid)

        stored = {name: tensor(name, shape.channels, shape.grid) for name, shape in graph.shapes.items()}
        steps = []
        for node in graph.steps:
            reads, grid = tuple(stored[name] for name in dict.fromkeys(node.inputs)), stored[node.name].grid
            results = [stored[name] for name in graph.results[node.name]]
            if scratch := self._scratch(node, graph):
                results.append(tensor(f"<scratch of {node.name}>", scratch, grid))
            steps.append(Step((node.name,), reads, tuple(results), grid, node.op.pixel_flops))
        return Tiler(graph, steps)

    def _programs_of(self, graph: Graph, segments: Sequence[tuple[int, Sequence[str]]]) -> list[Program]:
        """Each segment has so many steps, and writes these tensors."""
        steps = iter(graph.steps)
        return [
            self._program(graph, list(islice(steps, count)), [*writes, *graph.state.values()])
            for count, writes in segments
        ]

    def _tiling(self, signature: Signature) -> Tiling:
        def measured(tiling: Tiling) -> tuple[Tiling, Limits]:
            return tiling, Limits(max(map(_peak_bytes, tiling.cuts)), 0, 0, 0)

        def fit(budget: float, **costs: Any) -> Tiling:
            return self._tiler(graph).fit(
                signature,
                Limits(memory=budget),
                self._tile,
                measured,
                host_bytes=HOST_BYTES,
                has_device=False,
                **costs,
            )

        graph = signature.graph
        if not self._memory and graph.can_tile:
            is_near = all(axis.is_local and axis.reach + axis.drift < _FAR for axis in graph.axes)
            with suppress(InputError):
                if is_near and _work(tiling := fit(_SMALL_BUDGET)) <= _MOST_WORK:
                    return tiling
            with suppress(InputError):
                if is_near:
                    return fit(_MIDDLE_BUDGET)
            with suppress(InputError):
                return fit(_LARGE_BUDGET, host_byte_cost=_COPIED_BYTE_COST)
        return fit(self._memory or math.inf)

    def check(self, frame: Frame) -> Tiling:
        return self._tilings(frame.signature)

    def start(self, frame: Frame, job: Job) -> None:
        graph, tiling = frame.signature.graph, self.check(frame)
        segments = tuple((len(cut.steps), tuple(each.name for each in cut.writes)) for cut in tiling.cuts)
        arrays: dict[str, Any] = dict(job.inputs)
        for number, (cut, program) in enumerate(
            zip(tiling.cuts, self._programs(graph, segments), strict=True)
        ):
            for each in cut.writes:
                shape = (*tiling.size(each)[::-1], each.tensor.channels)
                is_output = each.name in job.outputs
                arrays[each.name] = job.outputs[each.name] if is_output else self._allocate(*shape)
            for part in tiling.parts(cut):
                if part.band == job.band:
                    self._run_tile(frame, program, cut, part, arrays)
            needed = {each.name for later in tiling.cuts[number + 1 :] for each in later.reads}
            arrays = {name: each for name, each in arrays.items() if name in needed}
        job.is_done = True

    def _run_tile(
        self, frame: Frame, program: Program, cut: Cut, part: Part, arrays: Mapping[str, Any]
    ) -> None:
        graph, tensors = frame.signature.graph, {} if frame.values.reset else dict(self._state)
        for each, origin in zip(cut.reads, part.origins, strict=True):
            if each.name in arrays:  # Or else it is optional, and was left out.
                given = window(arrays[each.name], origin, each.grid.size(cut.window)[::-1])
                tensors[each.name] = (
                    _widened(given, each.tensor.channels) if each.name in graph.inputs else given
                )
        values = replace(frame.values, sizes=cut.window, tile=part.place) if graph.can_tile else frame.values
        results = program(tensors, values)
        for each, (start, size, corner) in zip(cut.writes, part.crops, strict=True):
            _store(
                window(arrays[each.name], corner, size[::-1]), window(results[each.name], start, size[::-1])
            )
        self._state = {previous: results[source] for previous, source in graph.state.items()}

    def close(self, *, wait: bool = True) -> None:
        self._programs.cache_clear()

    def step_through(
        self, graph: Graph, precision: Precision, frame: FrameValues, inputs: Mapping[str, Floats]
    ) -> Iterator[StageResult]:
        tensors = dict(inputs)
        for node in graph.steps:
            started = time.perf_counter()
            results = self._program(graph, [node], graph.results[node.name])(tensors, frame)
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
    elif destination.dtype == np.float32 and destination.shape[2] > 4:
        destination[...] = values
    else:
        # NumPy is slow to interleave a few channels, unless it is given one at a time.
        rows = max(1, _STORED_AT_ONCE // max(1, destination.shape[1]))
        with np.errstate(over="ignore"):
            for top, channel in product(range(0, len(values), rows), range(destination.shape[2])):
                part = np.s_[top : top + rows, :, channel]
                destination[part] = reference.from_unit(values[part], destination.dtype)
