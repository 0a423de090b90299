"""Nodes that do not see the picture's values are worked out while loading, by ONNX's own reference."""

import math
import warnings
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
import onnx
from onnx import helper, numpy_helper

from d4r.errors import InputError
from d4r.formats.graphs.infer_lengths import Trial
from d4r.formats.graphs.views import Array

FOLDED = {
    *("Add", "Sub", "Mul", "Div", "Mod", "Pow", "Min", "Max", "Sum", "MatMul", "Clip"),
    *("Abs", "Neg", "Sign", "Ceil", "Floor", "Round", "Reciprocal", "Sqrt", "Exp", "Log", "Sigmoid", "Tanh"),
    *("Gemm", "LayerNormalization", "Relu", "LeakyRelu", "Gelu", "Erf", "Softplus", "Sin", "Cos", "ReduceL2"),
    *("And", "Or", "Not", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Where"),
    *("ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum", "Softmax"),
    *("Identity", "Cast", "CastLike", "ConstantOfShape", "Range", "Size"),
    *("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile", "Pad"),
    *("Concat", "Split", "Slice", "Gather", "ScatterND"),
}

_MOVES = {"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile"}
_MOVES |= {"Concat", "Split", "Slice", "Gather"}
"""These only move the elements of their first input, or for Concat of all."""

_SMALL = 64
"""Shapes and lists of axes have no more elements than this."""
_MOST_SIZED = 1 << 16
_MAX_DEPTH = 100
_SPARE_BYTES = 64 << 20


class Sized:
    """A small array that depends on the picture's size."""

    def __init__(
        self, at: Callable[[Trial], Array], varies: Array | None, tensors: frozenset[str], depth: int = 0
    ) -> None:
        if depth > _MAX_DEPTH:
            raise InputError(f"its arithmetic on sizes is more than {_MAX_DEPTH} steps long")
        self.at, self.depth = cache(at), depth
        self.varies = varies
        """This marks the elements that follow from a length. It is None if the array's own shape may."""
        self.tensors = tensors
        """The lengths are those of these tensors."""

    def simplest(self, typical: Trial) -> "Array | Sized":
        """Return a constant if no length goes into it, as for a rank or a count of channels."""
        return self if self.varies is None or self.varies.any() else self.at(typical)


def at_size(value: Array | Sized, trial: Trial) -> Array:
    return value.at(trial) if isinstance(value, Sized) else value


def _has_fixed_shape(node: onnx.NodeProto, inputs: Sequence[Array | Sized | None]) -> bool:
    """Tell whether a node's results have the same shapes for every picture."""
    shaping: Sequence[object] = ()
    if node.op_type in ("ConstantOfShape", "Range"):
        shaping = inputs
    elif node.op_type in {*_MOVES, "Pad"} - {"Concat", "Gather"} or node.op_type.startswith("Reduce"):
        shaping = inputs[1:]
    return not any(isinstance(each, Sized) for each in shaping) and not any(
        isinstance(each, Sized) and each.varies is None for each in inputs
    )


class ConstantFolder:
    """Evaluates constant nodes. Their results may be a few times as large as the file."""

    def __init__(self, opset: int, file_bytes: Callable[[], int]) -> None:
        self._opset, self._file_bytes, self._made = opset, file_bytes, 0

    def fold(
        self, node: onnx.NodeProto, inputs: Sequence[Array | Sized | None], typical: Trial
    ) -> list[Array | Sized]:
        given = {name: value for name, value in zip(node.input, inputs, strict=True) if value is not None}
        sized = [value for value in given.values() if isinstance(value, Sized)]

        @cache
        def results(trial: Trial) -> list[Array]:
            return self._evaluate(
                node, {name: at_size(value, trial) for name, value in given.items()}, bool(sized)
            )

        if not sized:
            return [*results((0, 0))]
        marks: Sequence[Array | None]
        if not _has_fixed_shape(node, inputs):
            marks = [None] * len(node.output)
        elif node.op_type in _MOVES and not (node.op_type == "Gather" and isinstance(inputs[1], Sized)):
            marks = self._moved_marks(node, given)
        elif node.op_type == "Cast":
            marks = [sized[0].varies]
        else:
            marks = [np.full(each.shape, node.op_type != "Size") for each in results(typical)]
        tensors = frozenset[str]().union(*(each.tensors for each in sized))
        depth = max(each.depth for each in sized) + 1

        def result(place: int) -> Array | Sized:
            return Sized(lambda trial: results(trial)[place], marks[place], tensors, depth).simplest(typical)

        return [result(place) for place in range(len(marks))]

    def _moved_marks(self, node: onnx.NodeProto, given: dict[str, Array | Sized]) -> list[Array]:
        moved = node.input if node.op_type == "Concat" else node.input[:1]
        marks = {
            name: np.asarray(value.varies, np.float32)
            if isinstance(value, Sized)
            else (np.zeros(value.shape, np.float32) if name in moved else value)
            for name, value in given.items()
        }
        return [each != 0 for each in self._evaluate(node, marks, True)]

    def _evaluate(self, node: onnx.NodeProto, given: dict[str, Array], is_sized: bool) -> list[Array]:
        from onnx.reference import ReferenceEvaluator

        if node.op_type == "Identity":
            return list(given.values())
        try:
            count = self._count(node, given)
            if is_sized and count > _MOST_SIZED:
                raise InputError("it makes a constant as large as the picture, which d4r does not do")
            self._made += 8 * count * (count > _SMALL)
            if self._made > 16 * self._file_bytes() + _SPARE_BYTES:
                raise InputError("it makes constants that are far larger than the file")
            with warnings.catch_warnings(action="ignore"):
                # Only within a graph does the node get its opset's meaning.
                ends = [[onnx.ValueInfoProto(name=name) for name in names] for names in (given, node.output)]
                graph = helper.make_graph([node], "folded", *ends)
                found = ReferenceEvaluator(graph, opsets={"": self._opset}).run(None, given)
            return [np.asarray(each) for each in found]
        except (InputError, MemoryError):
            raise
        except Exception as error:  # The library has no one type for bad input.
            raise InputError(f"its {node.op_type} of constants fails ({str(error).strip():.120})") from None

    def _count(self, node: onnx.NodeProto, given: dict[str, Array]) -> int:
        """Count the elements that a node will make, before it makes them."""
        types = {
            name: helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in given.items()
        }
        data = {name: numpy_helper.from_array(array) for name, array in given.items() if array.size <= _SMALL}
        opsets = [helper.make_opsetid("", self._opset)]
        schema = onnx.defs.get_schema(node.op_type, self._opset)
        inferred = onnx.shape_inference.infer_node_outputs(schema, node, types, data, opset_imports=opsets)
        shapes = [
            each.tensor_type.shape.dim if each.tensor_type.HasField("shape") else None
            for each in inferred.values()
        ]
        if shapes and all(
            dims is not None and all(each.HasField("dim_value") for each in dims) for dims in shapes
        ):
            return sum(math.prod(abs(each.dim_value) for each in dims or ()) for dims in shapes)
        if node.op_type in ("ConstantOfShape", "Expand", "Pad", "Range", "Tile"):
            raise InputError(f"the size of its {node.op_type} cannot be told")
        return math.prod(max(array.size, 1) for array in given.values())
