"""Runs picture networks through onnxruntime."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from math import prod

import numpy as np

from d4r.engine.executor import HOST_BYTES
from d4r.engine.host import HostExecutor, Program
from d4r.engine.sessions import Session, free_spare_memory
from d4r.formats.onnx_export import write_steps
from d4r.graph import Effects, FrameValues, GlobalAttention, Graph, Node, WindowAttention
from d4r.graph.conversions import FromPlanes, Rescale, ToPlane
from d4r.graph.ops import Floats
from d4r.runtime.arrays import Pool

_FOR_THE_REFERENCE = (FromPlanes, ToPlane, Rescale, Effects, GlobalAttention)
"""No model holds the first three, so they have no ONNX. In ONNX, effects would lose their f64, and attention
over the picture would hold all of a tile's scores at once."""
_SMALLEST_BLOCK = 4 << 20


class CpuExecutor(HostExecutor):
    """Tensors lie channel by channel, as ONNX has them, and are passed round as [y][x][channel] views."""

    name = "onnxruntime"
    _pool: Pool | None = None

    def _program(self, graph: Graph, steps: Sequence[Node], wanted: Sequence[str]) -> Program:
        """A graph with no layer, such as bicubic or effects alone, is not worth starting a session for."""
        if not any(node.op.pixel_flops for node in graph.nodes):
            return super()._program(graph, steps, wanted)
        runs = groupby(steps, lambda node: isinstance(node.op, _FOR_THE_REFERENCE))
        needed, parts = set(wanted), list[tuple[Program, set[str]]]()
        for is_plain, nodes in reversed([(is_plain, list(run)) for is_plain, run in runs]):
            given = [node.name for node in nodes if node.name in needed]
            parts.insert(
                0, ((super()._program if is_plain else self._in_onnxruntime)(graph, nodes, given), needed)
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

    def _allocate(self, height: int, width: int, channels: int) -> Floats:
        """Fresh pages cost more than a copy. Blocks are powers of two, so that tensors can take turns."""
        self._pool = self._pool or Pool(spare_bytes=self._memory or HOST_BYTES)
        room = max(1 << (4 * channels * height * width - 1).bit_length(), _SMALLEST_BLOCK)
        return self._pool.allocate((channels, height, width), np.float32, room).transpose(1, 2, 0)

    def _in_onnxruntime(self, graph: Graph, steps: Sequence[Node], wanted: Sequence[str]) -> Program:
        file, names, numbers = write_steps(graph, steps, wanted)
        session = Session(file)

        def run(tensors: Mapping[str, Floats], frame: FrameValues) -> dict[str, Floats]:
            inputs = {name: feed(frame) for name, feed in numbers.items()}
            for name, own in names.items():
                if not (tensor := tensors[name]).transpose(2, 0, 1).flags.c_contiguous:
                    tensor = self._allocate(*tensor.shape)
                    tensor[...] = tensors[name]
                inputs[own] = tensor.transpose(2, 0, 1)[None]
            results = (each[0].transpose(1, 2, 0) for each in session.run(inputs))
            return dict(zip(wanted, results, strict=True))

        return run

    def close(self, *, wait: bool = True) -> None:
        had_sessions = self._programs.cache_info().currsize
        super().close()
        if pool := self._pool:
            self._pool = None
            pool.close()
        if had_sessions:
            free_spare_memory()
