"""Runs picture networks through onnxruntime."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from math import prod

import numpy as np

from d4r.engine.host import HostExecutor, Program
from d4r.engine.sessions import Session, free_spare_memory
from d4r.formats.onnx_export import write_steps
from d4r.graph import Effects, FrameValues, GlobalAttention, Graph, Node, WindowAttention
from d4r.graph.conversions import FromPlanes, Rescale, ToPlane
from d4r.graph.ops import Floats

_FOR_THE_REFERENCE = (FromPlanes, ToPlane, Rescale, Effects, GlobalAttention)
"""No model holds the first three, so they have no ONNX. In ONNX, effects would lose their f64, and attention
over the picture would hold all of a tile's scores at once."""


class CpuExecutor(HostExecutor):
    """Tensors lie channel by channel, as ONNX has them, and are passed round as [y][x][channel] views."""

    name, _holds_memory = "onnxruntime", False

    def _program(self, graph: Graph, steps: Sequence[Node], wanted: Sequence[str]) -> Program:
        """A graph with no layer, such as bicubic or effects alone, is not worth starting a session for."""
        if not any(node.op.pixel_flops for node in graph.nodes):
            return super()._program(graph, steps, wanted)
        self._holds_memory = True
        runs = groupby(steps, lambda node: isinstance(node.op, _FOR_THE_REFERENCE))
        needed, parts = set(wanted), list[tuple[Program, set[str]]]()
        for is_plain, nodes in reversed([(is_plain, list(run)) for is_plain, run in runs]):
            given = [node.name for node in nodes if node.name in needed]
            parts.insert(
                0, ((super()._program if is_plain else _in_onnxruntime)(graph, nodes, given), needed)
            )
            needed = needed.union(*(node.inputs for node in nodes)).difference(node.name for node in nodes)

        def run(inputs: Mapping[str, Floats], frame: FrameValues) -> dict[str, Floats]:
            tensors = dict(inputs)
            for name in graph.optional & needed - inputs.keys():
                shape = graph.shapes[name]
                tensors[name] = np.ones((*shape.grid.size(frame.sizes)[::-1], shape.channels), np.float32)
            for program, kept in parts:
                tensors |= program(tensors, frame)
                tensors = {name: tensors[name] for name in kept}
            return tensors

        return run

    def _scratch(self, node: Node, graph: Graph) -> int:
        """Attention has its scores twice, and its inputs in another order."""
        if not isinstance(op := node.op, WindowAttention):
            return 0
        return 2 * op.heads * prod(op.key_window) + sum(graph.shapes[name].channels for name in node.inputs)

    def _between_segments(self, height: int, width: int, channels: int) -> Floats:
        return np.empty((channels, height, width), np.float32).transpose(1, 2, 0)

    def close(self, *, wait: bool = True) -> None:
        super().close()
        if self._holds_memory:
            self._holds_memory = False
            free_spare_memory()


def _in_onnxruntime(graph: Graph, steps: Sequence[Node], wanted: Sequence[str]) -> Program:
    file, names, numbers = write_steps(graph, steps, wanted)
    session = Session(file)

    def run(tensors: Mapping[str, Floats], frame: FrameValues) -> dict[str, Floats]:
        inputs = {name: feed(frame) for name, feed in numbers.items()}
        for name, own in names.items():
            inputs[own] = np.ascontiguousarray(tensors[name].transpose(2, 0, 1))[None]
        results = (each[0].transpose(1, 2, 0) for each in session.run(inputs))
        return dict(zip(wanted, results, strict=True))

    return run
