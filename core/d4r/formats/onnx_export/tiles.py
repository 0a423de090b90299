"""Some of a graph's steps as a file for the `cpu` backend, which tells it where each tile lies."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from d4r.formats.onnx_export.blocked import entering_blocks
from d4r.formats.onnx_export.converting import Pair, Surroundings, converted
from d4r.formats.onnx_export.values import Net, Value
from d4r.graph import FrameValues, Graph, Node
from d4r.graph.shapes import Grid

_Feed = Callable[[FrameValues], NDArray[Any]]


class TileProgram(NamedTuple):
    """One serves tiles of every size. Its tensors are [1][channel][y][x] of f32."""

    file: bytes
    inputs: Mapping[str, str]
    """These are the file's names of the graph's tensors that it reads."""
    numbers: Mapping[str, _Feed]
    """These give the file's other inputs, for a tile."""


class _Tile(Surroundings):
    is_tile = True

    def __init__(self) -> None:
        self.net = Net()
        self.numbers: dict[str, _Feed] = {}
        self._inputs: dict[object, Value] = {}

    def _fed(self, key: object, element: str, length: int, feed: Callable[[FrameValues], object]) -> Value:
        if key not in self._inputs:
            name = f"numbers {len(self.numbers)}"
            self.numbers[name] = lambda frame: np.array(feed(frame), element).reshape(length)
            self._inputs[key] = self.net.input(name, element, [length])
        return self._inputs[key]

    def size(self, grid: Grid) -> Pair:
        size = self._fed(("size", grid), "int64", 2, lambda frame: grid.size(frame.sizes))
        return size.take(0, 1), size.take(0, 0)

    def region(self, grid: Grid) -> tuple[Pair, Pair]:
        both = self._fed(
            ("region", grid), "int64", 4, lambda frame: frame.place.region(grid, with_margin=True)
        )
        x, y, width, height = (both.take(0, at) for at in range(4))
        return (y, x), (height, width)

    def named(self, name: str) -> Value:
        return self._fed(name, "float32", 1, lambda frame: frame.values[name])


def write_steps(graph: Graph, steps: Sequence[Node], wanted: Sequence[str]) -> TileProgram:
    """The file's outputs are the `wanted` tensors, in that order."""
    tile, made = _Tile(), {node.name for node in steps}
    lengths: dict[object, str] = {}

    def dimensions(name: str) -> list[int | str]:
        """Tensors whose lengths have the same names can share memory, and be added without a test."""
        shape = graph.shapes[name]
        return [
            1,
            shape.channels,
            *(lengths.setdefault(each, f"length {len(lengths)}") for each in enumerate(shape.grid)),
        ]

    reads = dict.fromkeys(name for node in steps for name in node.inputs if name not in made)
    names = {name: f"input {number}" for number, name in enumerate(reads)}
    inputs = {name: tile.net.input(own, "float32", dimensions(name)) for name, own in names.items()}
    blocked = {name: entering_blocks(each, graph.shapes[name].channels) for name, each in inputs.items()}
    tensors = converted(graph, steps, blocked, tile)
    outputs = {f"output {number}": (tensors[name], dimensions(name)) for number, name in enumerate(wanted)}
    return TileProgram(tile.net.file(outputs), names, tile.numbers)
