"""A graph of operations, checked as it is made."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

from d4r.errors import InputError, error_context
from d4r.graph.cnn2 import Cnn2Inputs
from d4r.graph.effects import Setting
from d4r.graph.ops import MAX_SCALE, Input, Op, Previous
from d4r.graph.shapes import Shape

MAX_NODES = 50_000
_MAX_TEMPORAL_NODES = 256
_MAX_VALUES = 4000
"""With a frame's other values, they fill the largest uniform buffer that every device has."""


@dataclass(frozen=True)
class Node:
    """An operation. Its first result has the node's name, and any other is called NODE.RESULT."""

    name: str
    op: Op
    inputs: tuple[str, ...] = ()


def outline(nodes: Iterable[Node]) -> dict[str, object]:
    """Return what is equal for two networks that differ only in their weights."""
    return {node.name: (node.op.kind, node.inputs, node.op.settings) for node in nodes}


class Graph:
    """Nodes in running order: the first is the input, and by default the last gives the output.

    It may have extra inputs and outputs, and a temporal graph has state. Nodes that no output depends on,
    in this frame or a later one, are dropped.
    """

    def __init__(self, nodes: Iterable[Node], outputs: tuple[str, ...] = ()) -> None:
        listed = list(nodes)
        if not 2 <= len(listed) <= MAX_NODES:
            raise InputError(f"a graph has 2 to {MAX_NODES} nodes, not {len(listed)}")
        self.shapes: dict[str, Shape] = {}
        self.results: dict[str, tuple[str, ...]] = {}
        """These are the names of each node's tensors."""
        for node in listed:
            shapes = infer(node, self.shapes)
            self.shapes |= shapes
            self.results[node.name] = tuple(shapes)
        if self.is_temporal and len(listed) > _MAX_TEMPORAL_NODES:
            raise InputError(f"a temporal graph has up to {_MAX_TEMPORAL_NODES} nodes, not {len(listed)}")
        for node in listed:
            with error_context(f"layer {node.name!r:.80}"):
                self._check_state(node, listed)
        self.outputs = outputs or (listed[-1].name,)
        self.nodes = _needed(listed, self.results, self.outputs)
        self.state = {node.name: node.op.source for node in self.nodes if isinstance(node.op, Previous)}
        """This maps each tensor of the previous frame to what it is called in its own."""
        self.inputs = tuple(
            node.name for node in self.nodes if not (node.op.arity or node.name in self.state)
        )
        self.optional = {node.name for node in self.nodes if isinstance(node.op, Input) and node.op.optional}
        for node in self.nodes:
            if self.optional.intersection(node.inputs[: 1 if isinstance(node.op, Cnn2Inputs) else None]):
                raise InputError(f"layer {node.name!r:.80} cannot read an optional input")
        self.value_names = tuple(dict.fromkeys(name for node in self.nodes for name in node.op.value_names))
        self.defaults = {
            op.name: op.default
            for node in self.nodes
            if isinstance(op := node.op, Setting) and op.default is not None
        }
        """A frame may leave out these named values."""
        if len(self.value_names) > _MAX_VALUES:
            raise InputError(f"a graph has up to {_MAX_VALUES} named values, not {len(self.value_names)}")
        self.is_local = all(node.op.is_local for node in self.nodes)
        self.axes = tuple(axis for node in self.nodes for axis in self.shapes[node.name].axes)
        """These are the axes of all the tensors that are needed."""
        if self.inputs[:1] != (listed[0].name,) or isinstance(listed[-1].op, Input):
            raise InputError("a graph's output must be computed from its first input")

    def _check_state(self, node: Node, listed: list[Node]) -> None:
        if not isinstance(node.op, Previous):
            return
        source = node.op.source
        if not isinstance(source, str) or self.shapes.get(source) != self.shapes[node.name]:
            raise InputError("its source must be a tensor of the same channels, grid and storage")
        inputs = [each for each in listed if isinstance(each.op, Input) and each is not node]
        taken = [name for each in inputs for name in (each.name, getattr(each.op, "source", None))]
        if source in (node.name, listed[-1].name, *taken) or not self.is_temporal:
            raise InputError(
                "its source must be computed, in a temporal graph, and be no other state or output"
            )

    @cached_property
    def is_temporal(self) -> bool:
        """A temporal graph is made of an upscaler's stages. Its output's size is free."""
        return next(iter(self.shapes.values())).is_temporal

    @property
    def can_tile(self) -> bool:
        """Motion may point anywhere, so a temporal graph runs whole."""
        return not self.is_temporal

    @property
    def steps(self) -> list[Node]:
        """The steps are the nodes that compute."""
        return [node for node in self.nodes if not isinstance(node.op, Input)]

    def readers(self, name: str) -> list[Node]:
        """Return the nodes that read a tensor, in running order and once for each use."""
        return self._readers.get(name, [])

    def only_reader(self, name: str) -> Node | None:
        """Return the node that reads a tensor, if that is its one use."""
        readers = self.readers(name)
        return readers[0] if len(readers) == 1 and name not in self.outputs else None

    @cached_property
    def _readers(self) -> dict[str, list[Node]]:
        readers: dict[str, list[Node]] = {}
        for node in self.nodes:
            for name in node.inputs:
                readers.setdefault(name, []).append(node)
        return readers

    @property
    def input(self) -> str:
        return self.inputs[0]

    @property
    def output(self) -> str:
        return self.outputs[0]

    @property
    def input_channels(self) -> int:
        return self.shapes[self.input].channels

    @property
    def output_channels(self) -> int:
        return self.shapes[self.output].channels

    @property
    def scale(self) -> int:
        """A temporal graph has this scale when no output size is asked for."""
        return 2 if self.is_temporal else self.shapes[self.output].scale

    @property
    def reach(self) -> int:
        return max(axis.reach for axis in self.shapes[self.output].axes)

    @cached_property
    def period(self) -> int:
        """Strides and padding treat a tile as the whole picture only if it starts at a multiple of this."""
        lengths = {axis.length for axis in self.axes}
        own = (
            (node.op.period / length.ratio).numerator
            for node in self.nodes
            for length in self.shapes[node.name].grid
            if node.op.period > 1 and length.ratio
        )
        return math.lcm(*own, *(term for each in lengths for term in (each.ratio.denominator, each.multiple)))

    @property
    def parameters(self) -> int:
        return sum(array.size for node in self.nodes for array in node.op.arrays.values())

    def flops(self, node: Node) -> int:
        """Count the floating-point operations in a node's convolution, for each pixel of the input."""
        return round(node.op.pixel_flops * math.prod(each.ratio for each in self.shapes[node.name].grid))


def infer(node: Node, earlier: Mapping[str, Shape]) -> dict[str, Shape]:
    """Return the shapes of a node's tensors, by their names."""
    with error_context(f"layer {node.name!r:.80}"):
        if len(node.inputs) != node.op.arity:
            raise InputError(f"it takes {node.op.arity} inputs, not {len(node.inputs)}")
        for name in node.inputs:
            if name not in earlier:
                raise InputError(f"no earlier layer is called {name!r:.80}")
        results = node.op.results(*(earlier[name] for name in node.inputs))
        shapes = {f"{node.name}.{name}" if name else node.name: shape for name, shape in results.items()}
        if any(name in earlier for name in shapes):
            raise InputError("another layer has the same name")
        shape, first = results[""], next(iter(earlier.values()), None)
        if first and first.is_temporal != shape.is_temporal:
            raise InputError("a picture network and a temporal graph cannot be mixed")
        if not first and ((shape.scale != 1 and not shape.is_temporal) or getattr(node.op, "optional", None)):
            raise InputError("the first input cannot be optional, or have a scale")
        if (scale := max(each.ratio for each in shape.grid)) > MAX_SCALE:
            raise InputError(f"it enlarges the input {scale} times; the limit is {MAX_SCALE}")
        if any(not each.ratio and each.offset < 1 for each in shape.grid):
            raise InputError("its result would have no pixels")
        return shapes


def _needed(
    nodes: list[Node], results: dict[str, tuple[str, ...]], outputs: Iterable[str]
) -> tuple[Node, ...]:
    maker = {name: node for node in nodes for name in results[node.name]}
    needed, waiting = set(), [maker[name] for name in outputs]
    while waiting:
        node = waiting.pop()
        if node.name not in needed:
            needed.add(node.name)
            reads = [node.op.source] if isinstance(node.op, Previous) else node.inputs
            waiting += [maker[name] for name in reads]
    return tuple(node for node in nodes if node.name in needed)
