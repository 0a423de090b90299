"""A graph of operations, checked as it is made."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from d4r.errors import InputError
from d4r.graph.ops import MAX_SCALE, Conv, Input, Op, Shape

MAX_NODES = 50_000


@dataclass(frozen=True)
class Node:
    """An operation, and the tensor of the same name that it yields."""

    name: str
    op: Op
    inputs: tuple[str, ...] = ()


class Graph:
    """Nodes in running order: the first is the input and the last the output.

    Nodes that the output does not depend on are dropped.
    """

    def __init__(self, nodes: Iterable[Node]) -> None:
        listed = list(nodes)
        if not 2 <= len(listed) <= MAX_NODES:
            raise InputError(f"a graph has 2 to {MAX_NODES} nodes, not {len(listed)}")
        self.shapes: dict[str, Shape] = {}
        for node in listed:
            try:
                self.shapes[node.name] = self._infer(node)
            except InputError as error:
                raise InputError(f"layer {node.name!r:.80}: {error}") from None
        needed = {listed[-1].name}
        for node in reversed(listed):
            if node.name in needed:
                needed.update(node.inputs)
        self.nodes = tuple(node for node in listed if node.name in needed)

    def _infer(self, node: Node) -> Shape:
        if node.name in self.shapes:
            raise InputError("another layer has the same name")
        if isinstance(node.op, Input) == bool(self.shapes):
            raise InputError("a graph starts with its input, and has only one")
        if len(node.inputs) != node.op.arity:
            raise InputError(f"it takes {node.op.arity} inputs, not {len(node.inputs)}")
        for name in node.inputs:
            if name not in self.shapes:
                raise InputError(f"no earlier layer is called {name!r:.80}")
        shape = node.op.infer(*(self.shapes[name] for name in node.inputs))
        if shape.scale > MAX_SCALE:
            raise InputError(f"it enlarges the input {shape.scale} times; the limit is {MAX_SCALE}")
        return shape

    @property
    def input(self) -> str:
        return self.nodes[0].name

    @property
    def output(self) -> str:
        return self.nodes[-1].name

    @property
    def input_channels(self) -> int:
        return self.shapes[self.input].channels

    @property
    def output_channels(self) -> int:
        return self.shapes[self.output].channels

    @property
    def scale(self) -> int:
        return self.shapes[self.output].scale

    @property
    def reach(self) -> int:
        return math.ceil(self.shapes[self.output].reach)

    @property
    def parameters(self) -> int:
        return sum(array.size for node in self.nodes for array in node.op.arrays.values())

    def flops(self, node: Node) -> int:
        """Floating-point operations in a node's convolution, for each pixel of the graph's input."""
        return 2 * node.op.weight.size * self.shapes[node.name].scale ** 2 if isinstance(node.op, Conv) else 0


class GraphBuilder:
    def __init__(self, channels: int) -> None:
        self.input = "input"
        self._nodes = [Node(self.input, Input(channels))]

    def add(self, op: Op, *inputs: str, name: str | None = None) -> str:
        self._nodes.append(Node(name or f"{op.kind}{len(self._nodes)}", op, inputs))
        return self._nodes[-1].name

    def build(self) -> Graph:
        """The graph whose output is the node added last."""
        return Graph(self._nodes)
