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
    *("And", "Or", "Not", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Where"),
    *("ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum", "Softmax"),
    *("Identity", "Cast", "CastLike", "ConstantOfShape", "Range", "Size"),
    *("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile", "Pad"),
    *("Concat", "Split", "Slice", "Gather", "ScatterND"),
}

_SMALL = 64
"""Shapes and lists of axes have no more elements than this."""
_MOST_SIZED = 1 << 16
_MAX_DEPTH = 100
_SPARE_BYTES = 64 << 20


class Sized:
    """A small array that depends on the picture's size."""

    def __init__(self, at: Callable[[Trial], Array], depth: int = 0) -> None:
        if depth > _MAX_DEPTH:
            raise InputError(f"its arithmetic on sizes is more than {_MAX_DEPTH} steps long")
        self.at, self.depth = cache(at), depth


def at_size(value: Array | Sized, trial: Trial) -> Array:
    return value.at(trial) if isinstance(value, Sized) else value


class ConstantFolder:
    """Evaluates constant nodes. Their results may be a few times as large as the file."""

    def __init__(self, opset: int, file_bytes: Callable[[], int]) -> None:
        self._opset, self._file_bytes, self._made = opset, file_bytes, 0

    def fold(self, node: onnx.NodeProto, inputs: Sequence[Array | Sized | None]) -> list[Array] | list[Sized]:
        given = {name: value for name, value in zip(node.input, inputs, strict=True) if value is not None}
        depths = [value.depth for value in given.values() if isinstance(value, Sized)]

        @cache
        def results(trial: Trial) -> list[Array]:
            return self._evaluate(
                node, {name: at_size(value, trial) for name, value in given.items()}, bool(depths)
            )

        if not depths:
            return results((0, 0))
        return [
            Sized(lambda trial, place=place: results(trial)[place], max(depths) + 1)  # type: ignore[misc]
            for place in range(len(node.output))
        ]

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
