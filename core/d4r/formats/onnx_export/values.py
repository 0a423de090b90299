"""An ONNX graph in the making, whose values take Python's operators."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from d4r.errors import InputError
from d4r.formats.onnx_export import messages
from d4r.formats.onnx_export.messages import Attribute

END = 2**31 - 1
"""A slice that stops here runs to the end."""
_LARGEST_FILE = 2**31 - 1
_SHARED_VALUES = 4096
"""Equal constants of up to so many values are stored once."""
_RESULTS = {
    **dict.fromkeys(("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"), "bool"),
    "Shape": "int64",
}
"""Other operators give the element type of their first operand."""


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor. Pictures are [1][channel][y][x] of f32, and lengths are whole numbers with no axis."""

    net: "Net"
    name: str
    element: str

    def apply(self, operator: str, *operands: "Operand | None", **attributes: Attribute) -> "Value":
        """Add a node that takes it first. A plain number gets its type, and None leaves an input out."""
        others = [None if each is None else self.net.value(each, self.element) for each in operands]
        return self.net.add(operator, [self, *others], _RESULTS.get(operator, self.element), attributes)

    def to(self, element: str) -> "Value":
        return self.net.add("Cast", [self], element, {"to": messages.ELEMENTS[element]})

    def choose(self, then: "Operand", otherwise: "Operand") -> "Value":
        """Take it as a condition. Two plain numbers give floats."""
        element = next((each.element for each in (then, otherwise) if isinstance(each, Value)), "float32")
        branches = (self.net.value(each, element) for each in (then, otherwise))
        return self.net.add("Where", [self, *branches], element, {})

    def at_least(self, low: "Operand") -> "Value":
        return self.apply("Max", low)

    def at_most(self, high: "Operand") -> "Value":
        return self.apply("Min", high)

    def clip(self, low: "Operand", high: "Operand") -> "Value":
        """TensorRT's Clip takes no whole numbers."""
        return self.at_least(low).at_most(high)

    def reshape(self, *shape: "Whole") -> "Value":
        return self.apply("Reshape", shape)

    def transpose(self, *order: int) -> "Value":
        return self.apply("Transpose", perm=order)

    def cut(self, axis: int, start: "Whole", stop: "Whole", step: int = 1) -> "Value":
        return self.apply("Slice", [start], [stop], [axis], [step])

    def take(self, axis: int, indices: "Operand") -> "Value":
        return self.apply("Gather", self.net.value(indices, "int64"), axis=axis)

    def join(self, *others: "Value", axis: int = 1) -> "Value":
        return self.apply("Concat", *others, axis=axis) if others else self

    def count(self) -> "Value":
        """Return the whole numbers from 0 up to it."""
        return self.net.value(0, "int64").apply("Range", self, 1)

    def _unless(self, neutral: int, operator: str, other: "Operand") -> "Value":
        return self if isinstance(other, int | float) and other == neutral else self.apply(operator, other)

    def __add__(self, other: "Operand") -> "Value":
        return self._unless(0, "Add", other)

    def __sub__(self, other: "Operand") -> "Value":
        return self._unless(0, "Sub", other)

    def __mul__(self, other: "Operand") -> "Value":
        return self._unless(1, "Mul", other)

    def __truediv__(self, other: "Operand") -> "Value":
        return self._unless(1, "Div", other)

    __radd__, __rmul__ = __add__, __mul__
    __floordiv__ = __truediv__
    """ONNX rounds the quotient of whole numbers towards 0, so neither may be negative."""

    def __rsub__(self, other: float) -> "Value":
        return self.net.value(other, self.element) - self

    def __mod__(self, other: "Whole") -> "Value":
        return self.apply("Mod", other)

    def __neg__(self) -> "Value":
        return self.apply("Neg")

    def __lt__(self, other: "Operand") -> "Value":
        return self.apply("Less", other)

    def __le__(self, other: "Operand") -> "Value":
        return self.apply("LessOrEqual", other)

    def __gt__(self, other: "Operand") -> "Value":
        return self.apply("Greater", other)

    def __ge__(self, other: "Operand") -> "Value":
        return self.apply("GreaterOrEqual", other)

    def __and__(self, other: "Value") -> "Value":
        return self.apply("And", other)

    def __invert__(self) -> "Value":
        return self.apply("Not")


Whole = Value | int
Operand = Value | float | NDArray[Any] | Sequence[Whole]
"""A sequence is a vector of whole numbers, such as a shape."""


class _Node(NamedTuple):
    operator: str
    inputs: tuple[str, ...]
    attributes: Mapping[str, Attribute]


class Net:
    """It makes each node only once, and leaves out of the file those that no output needs."""

    def __init__(self) -> None:
        self.label = ""
        """The next values are named after this."""
        self._inputs: dict[str, bytes] = {}
        self._nodes: dict[str, _Node] = {}
        self._constants: dict[str, NDArray[Any]] = {}
        self._known: dict[object, Value] = {}

    def input(self, name: str, element: str, shape: Sequence[int | str]) -> Value:
        """The name must not begin with a slash, as those of the other values do."""
        self._inputs[name] = messages.value_info(name, element, shape)
        return Value(self, name, element)

    def _new(self, element: str) -> Value:
        return Value(self, f"/{self.label}/{len(self._nodes) + len(self._constants)}", element)

    def value(self, operand: Operand, element: str = "float32") -> Value:
        """Only a plain number takes the `element` type. An array has its own, as f32 or as int64."""
        if isinstance(operand, Value):
            return operand
        if isinstance(operand, Sequence):
            if not any(isinstance(each, Value) for each in operand):
                return self.value(np.array(operand, np.int64))
            first, *others = (
                each.apply("Unsqueeze", [0]) if isinstance(each, Value) else self.value([each])
                for each in operand
            )
            return first.join(*others, axis=0)
        if isinstance(operand, np.ndarray):
            element = "float32" if operand.dtype.kind == "f" else "int64"
        with np.errstate(over="ignore"):
            array = np.asarray(operand, element)
        key = (element, array.shape, array.tobytes()) if array.size <= _SHARED_VALUES else object()
        if key not in self._known:
            self._known[key] = self._new(element)
            self._constants[self._known[key].name] = array
        return self._known[key]

    def add(
        self, operator: str, inputs: Sequence[Value | None], element: str, attributes: Mapping[str, Attribute]
    ) -> Value:
        names = tuple(each.name if each else "" for each in inputs)
        if (key := (operator, names, repr(attributes))) not in self._known:
            self._known[key] = self._new(element)
            self._nodes[self._known[key].name] = _Node(operator, names, attributes)
        return self._known[key]

    def file(
        self, outputs: Mapping[str, tuple[Value, Sequence[int | str]]], metadata: Mapping[str, str] = {}
    ) -> bytes:
        """Return the file that gives these values, each with its shape, under these names."""
        ends = {name: _Node("Identity", (value.name,), {}) for name, (value, _) in outputs.items()}
        needed, nodes = set(ends), []
        for name, node in reversed((self._nodes | ends).items()):
            if name in needed:
                needed.update(node.inputs)
                nodes.append(messages.node(node.operator, node.inputs, name, node.attributes))
        graph = messages.graph(
            reversed(nodes),
            (messages.tensor(name, array) for name, array in self._constants.items() if name in needed),
            self._inputs.values(),
            (messages.value_info(name, value.element, shape) for name, (value, shape) in outputs.items()),
        )
        if len(content := messages.model(graph, metadata)) > _LARGEST_FILE:
            raise InputError(
                "its weights pass the 2 GiB that ONNX allows; use a GPU, or the reference backend"
            )
        return content
