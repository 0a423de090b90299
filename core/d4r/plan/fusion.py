"""Cuts a graph into the parts that each become one kernel."""

from collections import defaultdict
from dataclasses import dataclass, field

from d4r.graph import Concat, Conv, Effects, Elementwise, Graph, Node, PixelShuffle, Resize

_MAX_NODES = 12
"""A part's expression is a tree, which doubles with each node that is used twice."""
_MAX_READS = 4
"""With sizes, constants, weights and the result, that makes WebGPU's eight bindings."""
_MAX_FUSED_GROUP = 32
"""Sums for one row of a picture's shuffled block. A thread must hold them all."""


@dataclass(eq=False)
class Part:
    """Nodes of which only the root's result is stored: at most one convolution, and what follows it."""

    root: str
    nodes: dict[str, Node] = field(default_factory=dict)
    reads: set[str] = field(default_factory=set)
    """The stored tensors that it needs."""
    convolution: Node | None = None
    shuffle: int = 1
    """The pixel shuffle between the convolution and the root."""
    is_last: bool = False
    """Whether it writes the output picture. It has no nodes if all it does is convert its root."""
    feeds_effects: bool = False
    """Whether it writes a picture for effects to sample, which is smaller than features would be."""

    @property
    def whole_kernel(self) -> Node | None:
        """Its only node, if that is an operation that does not fuse."""
        return next((node for node in self.nodes.values() if not _fuses(node)), None)


_Route = tuple[Part, tuple[Node, ...]]
"""A part, and the shuffles, resizes and concatenations between a node and the part's root."""


def fuse(graph: Graph) -> list[Part]:
    """The parts in running order.

    Working back from the output, a node joins its readers if they are all in one part and want it at
    the same places. Otherwise it is stored, as the root of a new part.
    """
    parts = [Part(graph.output, reads={graph.output}, is_last=True)]
    wanted: dict[str, set[_Route | None]] = defaultdict(set)  # None: a reader needs it stored.
    wanted[graph.output].add((parts[0], ()))
    sampled = {node.inputs[0] for node in graph.nodes if isinstance(node.op, Effects)}
    for node in reversed(graph.steps):
        route = next(iter(wanted[node.name])) if len(wanted[node.name]) == 1 else None
        if route is None or not _can_join(graph, node, route):
            parts.append(Part(node.name, feeds_effects=node.name in sampled))
            route = (parts[-1], ())
        part, moves = route
        part.nodes[node.name] = node
        part.reads = part.reads - {node.name} | set(node.inputs)
        if isinstance(node.op, Conv):
            part.convolution = node
            part.shuffle = graph.shapes[part.root].scale // graph.shapes[node.name].scale
        onward = (part, moves if isinstance(node.op, Elementwise) else (*moves, node))
        for name in node.inputs:
            wanted[name].add(None if _reads_neighbours(node) or not _fuses(node) else onward)
    return parts[::-1]


def _fuses(node: Node) -> bool:
    return isinstance(node.op, Conv | Concat | Elementwise | PixelShuffle | Resize)


def _reads_neighbours(node: Node) -> bool:
    return isinstance(node.op, Conv) or (isinstance(node.op, Resize) and node.op.mode != "nearest")


def _can_join(graph: Graph, node: Node, route: _Route) -> bool:
    part, moves = route
    if not _fuses(node):
        return not part.nodes
    if len(part.nodes) >= _MAX_NODES or len(part.reads - {node.name} | set(node.inputs)) > _MAX_READS:
        return False
    if isinstance(node.op, Conv):
        only_shuffled = len(moves) <= 1 and all(isinstance(move.op, PixelShuffle) for move in moves)
        root = graph.shapes[part.root]
        group = root.channels * root.scale // graph.shapes[node.name].scale
        is_picture = part.is_last or part.feeds_effects
        return part.convolution is None and only_shuffled and not (is_picture and group > _MAX_FUSED_GROUP)
    return True
