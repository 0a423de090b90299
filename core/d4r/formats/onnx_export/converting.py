"""What the conversion of an operation is given. Pairs are y, x."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from functools import singledispatch
from typing import NamedTuple

from d4r.errors import InputError
from d4r.formats.onnx_export.values import Net, Value, Whole
from d4r.graph import Graph, Node, Op, Shape
from d4r.graph.shapes import Grid

Pair = Sequence[Value]


class Surroundings(ABC):
    """What a graph knows besides its tensors. It sees a whole picture, or a tile of one."""

    is_tile: bool
    """Only the `cpu` backend runs tiles, so their graphs need suit nothing but onnxruntime."""

    @abstractmethod
    def size(self, grid: Grid) -> Pair:
        """Return the size of the tensors on this grid."""

    @abstractmethod
    def region(self, grid: Grid) -> tuple[Sequence[Whole], Pair]:
        """Return where those start in the whole picture's, and the size of the whole."""

    @abstractmethod
    def named(self, name: str) -> Value:
        """Return a named value, as a vector of one."""


class Call(NamedTuple):
    inputs: Sequence[Value]
    shapes: Sequence[Shape]
    """These are the inputs' shapes."""
    result: Shape
    around: Surroundings

    @property
    def net(self) -> Net:
        return self.inputs[0].net

    def size(self, place: int = 0) -> Pair:
        """Return the size of an input."""
        return self.around.size(self.shapes[place].grid)

    def spread(self, values: Value, channels: int = 1) -> Value:
        """Repeat values along the axes of the result that they lack."""
        return values.apply("Expand", [1, channels, *self.around.size(self.result.grid)])

    def places(self) -> tuple[Value, Value]:
        """Return the result's rows and columns in the whole picture, as floats that broadcast together."""
        origin, _ = self.around.region(self.result.grid)
        y, x = (
            (length.count() + start).to("float32")
            for length, start in zip(self.around.size(self.result.grid), origin, strict=True)
        )
        return y.reshape(1, 1, -1, 1), x.reshape(1, 1, 1, -1)

    def whole_size(self) -> tuple[Value, Value]:
        """Return the size of the whole picture's result, as floats."""
        height, width = self.around.region(self.result.grid)[1]
        return height.to("float32"), width.to("float32")


@singledispatch
def convert(op: Op, call: Call) -> Value:
    raise InputError(f"ONNX has nothing for its operation {op.kind}")


def converted(
    graph: Graph, steps: Iterable[Node], inputs: Mapping[str, Value], around: Surroundings
) -> dict[str, Value]:
    """Add some of a graph's steps, and return all the tensors by their names."""
    tensors = dict(inputs)
    for node in steps:
        shapes = [graph.shapes[name] for name in node.inputs]
        call = Call([tensors[name] for name in node.inputs], shapes, graph.shapes[node.name], around)
        call.net.label = node.name.encode("ascii", "replace").decode().lstrip("/")
        tensors[node.name] = convert(node.op, call)
    return tensors
