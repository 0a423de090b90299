"""Lets 1×1 layers read round another one, whose result then need not be stored.

In a spatial gate such as RLFN's, a 1×1 layer's result is read twice: by a narrow 1×1 layer that starts the
gate, and by the product at its end. With both layers' weights multiplied out, the narrow one reads the
first's input. The first then has one reader, and runs in that one's kernel.
"""

from collections.abc import Set
from dataclasses import replace

import numpy as np

from d4r.graph import Conv, Elementwise, Graph, Node, Op

_SAFE = (2.0**-8, 2.0**15)
"""If the largest weight lies between these, f16 holds all that matter with its full precision."""


def bypassed(graph: Graph, wide: Set[Op]) -> Graph:
    """Every tensor keeps its name and its values.

    Stages that must be `wide` are known by their operations, so a network that has any is left as it is.
    """
    if wide:
        return graph
    replacements: dict[str, list[Node]] = {}
    for node in graph.steps:
        match node.name not in graph.outputs and graph.readers(node.name):
            case [Node(op=Conv() as second) as early, Node(op=Elementwise()) as late] if (
                both := _composed(node.op, second)
            ) and replacements.keys().isdisjoint((node.name, late.name)):
                replacements[node.name] = []
                replacements[early.name] = [Node(early.name, both, node.inputs)]
                replacements[late.name] = [node, late]
    nodes = [each for old in graph.nodes for each in replacements.get(old.name, [old])]
    return Graph(nodes, graph.outputs) if replacements else graph


def _composed(first: Op, second: Conv) -> Conv | None:
    """Return one layer for the two, if it reads no more channels than the second."""
    if not (isinstance(first, Conv) and first.is_pointwise and second.is_pointwise):
        return None
    earlier, later = (each.weight[:, :, 0, 0].astype(np.float64) for each in (first, second))
    weight = later @ earlier
    if weight.shape[1] > later.shape[1] or not _SAFE[0] < np.abs(weight).max() < _SAFE[1]:
        return None
    bias = np.zeros(len(later)) if first.bias is None else later @ first.bias
    bias += 0 if second.bias is None else second.bias
    return replace(second, weight=weight.astype(np.float32)[..., None, None], bias=bias.astype(np.float32))
