"""A model as a file for other runtimes, which works out all its sizes from that of its picture."""

from d4r.errors import InputError
from d4r.formats.onnx_export.converting import Pair, Surroundings, converted
from d4r.formats.onnx_export.values import Net, Value
from d4r.graph import Graph, Length, Shape
from d4r.graph.shapes import Grid
from d4r.model import Model

_INPUT, _OUTPUT = "input", "output"


class _WholePicture(Surroundings):
    is_tile = False

    def __init__(self, graph: Graph) -> None:
        self.net, taken = Net(), {_INPUT, _OUTPUT}

        def free(name: str) -> str:
            """Return the name, or the nearest to it that no other input has."""
            name = name.encode("ascii", "replace").decode().lstrip("/") or _INPUT
            while name in taken:
                name += "_"
            taken.add(name)
            return name

        names = [_INPUT, *map(free, graph.inputs[1:])]
        self.pictures = {
            own: self.net.input(name, "float32", _dimensions(graph.shapes[own]))
            for own, name in zip(graph.inputs, names, strict=True)
        }
        self._named = {name: self.net.input(free(name), "float32", [1]) for name in graph.value_names}
        shape = self.pictures[graph.input].apply("Shape")
        self._size = shape.take(0, 2), shape.take(0, 3)

    def size(self, grid: Grid) -> Pair:
        return list(map(_length_at, grid, self._size))

    def region(self, grid: Grid) -> tuple[tuple[int, int], Pair]:
        return (0, 0), self.size(grid)

    def named(self, name: str) -> Value:
        return self._named[name]


def _length_at(length: Length, side: Value) -> Value:
    """Do in the graph what `Length.at` does."""
    if not length.ratio:
        return side.net.value(length.at(1), "int64")
    raised = side.at_least(length.minimum) if length.minimum > 1 else side
    rounded = (raised + (length.multiple - 1)) // length.multiple * length.multiple
    (times, over), (plus, under) = length.ratio.as_integer_ratio(), length.offset.as_integer_ratio()
    return (rounded * (times * under) + plus * over) // (over * under)


def _dimensions(shape: Shape) -> list[int | str]:
    times = f"{shape.scale}*" * (shape.scale > 1)
    return [1, shape.channels, f"{times}height", f"{times}width"]


def write(model: Model) -> bytes:
    """Return the file. It takes `input` and gives `output`, as [1][channel][y][x] of f32 from 0 to 1.

    Further pictures and named values are inputs of their own names.
    """
    if model.is_temporal:
        raise InputError("ONNX is for models of single pictures, and this one is temporal; use --format c")
    graph = model.graph
    around = _WholePicture(graph)
    result = converted(graph, graph.steps, around.pictures, around)[graph.output]
    metadata = {"name": model.name, "architecture": model.architecture, "scale": str(model.scale)}
    metadata |= {"model_license": model.licence} if model.licence else {}
    metadata |= {f"default {around.named(name).name}": str(value) for name, value in graph.defaults.items()}
    return around.net.file({_OUTPUT: (result, _dimensions(graph.shapes[graph.output]))}, metadata)
