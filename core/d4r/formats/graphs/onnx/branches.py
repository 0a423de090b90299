"""ONNX's If, whose two branches are graphs that may read any value from around them."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import onnx

from d4r.errors import InputError
from d4r.formats.graphs.infer_lengths import SizeInference, Trial
from d4r.formats.graphs.onnx.folding import Sized, at_size
from d4r.formats.graphs.views import Array, View

SIZE_DECIDES = (
    "its condition depends on the picture's size, and d4r runs the same layers at every size; "
    "export it by tracing, or with a fixed size"
)
_SMALL_TRIALS = ((8, 9), (17, 16), (64, 35), (101, 256), (720, 1280))


def _subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [each.g for each in node.attribute if each.HasField("g")]


def all_graphs(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.GraphProto]:
    """Give the graphs within these nodes, at any depth."""
    for graph in (graph for node in nodes for graph in _subgraphs(node)):
        yield graph
        yield from all_graphs(graph.node)


def names_read(node: onnx.NodeProto) -> list[str]:
    """Name a node's inputs, and the values that its graphs take from around it."""
    names = list(filter(None, node.input))
    for graph in _subgraphs(node):
        own = {name for inner in graph.node for name in inner.output}
        own.update(each.name for each in (*graph.input, *graph.initializer))
        own.update(each.values.name for each in graph.sparse_initializer)
        read = [name for inner in graph.node for name in names_read(inner)]
        names += (name for name in (*read, *(each.name for each in graph.output)) if name not in own)
    return list(dict.fromkeys(names))


def branch(node: onnx.NodeProto, holds: bool) -> onnx.GraphProto:
    graph = {each.name: each.g for each in node.attribute}["then_branch" if holds else "else_branch"]
    if len(graph.output) != len(node.output):
        raise InputError(f"it has {len(node.output)} outputs, and a branch gives {len(graph.output)}")
    return graph


def decide(node: onnx.NodeProto, condition: Array | Sized | View, sizing: SizeInference) -> bool | None:
    """Return whether the condition holds, or None if that follows from the picture's size."""
    if isinstance(condition, View):
        raise InputError(
            "its condition is computed from the picture's values, and d4r runs the same layers for "
            "every picture"
        )
    holds = bool(at_size(condition, sizing.typical).item())
    # With a fixed size this is the branch that tracing would have recorded.
    if not isinstance(condition, Sized) or sizing.declared:
        return holds
    # PyTorch squeezes an axis if its length is 1, which a picture's is only by chance.
    squeezes = {each.op_type for each in branch(node, True).node} - {"Constant"} == {"Squeeze"}
    return False if squeezes and not holds else None


def either(condition: Sized, choices: Sequence[object], sizing: SizeInference) -> Sized:
    """Choose between two sizes, such as amounts of padding. The first is for a condition that fails."""
    arrays = [each for each in choices if isinstance(each, np.ndarray | Sized)]
    sized = [condition, *(each for each in arrays if isinstance(each, Sized))]

    def holds(trial: Trial) -> bool:
        return bool(condition.at(trial).item())

    # Lengths are fitted on large pictures, so only remainders may decide, and no threshold.
    height, width = sizing.typical
    if len(arrays) < 2 or sizing.is_constant(holds):
        raise InputError(SIZE_DECIDES)
    if any(holds((down, across)) != holds((height + down, width + across)) for down, across in _SMALL_TRIALS):
        raise InputError(SIZE_DECIDES)
    first, second = (at_size(each, sizing.typical).shape for each in arrays)
    is_steady = first == second and all(each.varies is not None for each in sized)
    return Sized(
        lambda trial: at_size(arrays[holds(trial)], trial),
        np.ones(first, bool) if is_steady else None,
        frozenset[str]().union(*(each.tensors for each in sized)),
        max(each.depth for each in sized) + 1,
    )
