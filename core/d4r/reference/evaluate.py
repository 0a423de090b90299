"""Runs a whole graph, holding only the tensors that are still needed."""

from collections.abc import Callable, Iterator

import numpy as np

from d4r.graph import Graph, Node
from d4r.graph.ops import Floats
from d4r.reference.ops import apply


def _with_last_uses(graph: Graph) -> Iterator[tuple[Node, set[str]]]:
    last_reader = {name: node for node in graph.nodes for name in node.inputs}
    for node in graph.nodes[1:]:
        yield node, {name for name in node.inputs if last_reader[name] is node}


def evaluate(graph: Graph, image: Floats, watch: Callable[[str, Floats], Floats] | None = None) -> Floats:
    """The graph's output. `watch` sees each node's result by name, and returns what to go on with."""
    tensors = {graph.input: image}
    with np.errstate(all="ignore"):
        for node, finished in _with_last_uses(graph):
            result = apply(node.op, *(tensors[name] for name in node.inputs))
            tensors[node.name] = watch(node.name, result) if watch else result
            for name in finished:
                del tensors[name]
    return tensors[graph.output]


def peak_bytes(graph: Graph) -> int:
    """An upper bound on what `evaluate` holds at once, for each input pixel."""
    sizes = {name: 4 * shape.channels * shape.scale**2 for name, shape in graph.shapes.items()}
    held = peak = sizes[graph.input]
    for node, finished in _with_last_uses(graph):
        held += sizes[node.name]
        temporaries = 2 * max(sizes[name] for name in (node.name, *node.inputs))
        peak = max(peak, held + temporaries)
        held -= sum(sizes[name] for name in finished)
    return peak
