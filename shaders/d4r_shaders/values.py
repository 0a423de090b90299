"""Scalars and vectors inside a kernel, and the maths on them."""

import math
from collections.abc import Iterator
from typing import TypeAlias

from d4r_shaders.ir import Instruction
from d4r_shaders.tracer import tracer
from d4r_shaders.types import Type, boolean, f32, u32

Operand: TypeAlias = "Value | int | float"

# The right operand with which an integer operation changes nothing.
_NEUTRAL = {"add": 0, "sub": 0, "or": 0, "shl": 0, "shr": 0, "mul": 1, "div": 1}


class Value:
    """A number that only the GPU will know. Python numbers beside it take its type.

    Integers wrap. `//` and `%` are for unsigned values, `/` for f32. f16 has `+`, `-`, `*`, `fma`, `abs`,
    `minimum` and `maximum`: each step rounds, and most cards take a pair of lanes at the cost of one.
    """

    __slots__ = ("instruction",)

    def __init__(self, instruction: Instruction) -> None:
        self.instruction = instruction

    @property
    def type(self) -> Type:
        assert isinstance(self.instruction.type, Type)
        return self.instruction.type

    def to(self, scalar: Type) -> "Value":
        """The same number as another type; floats are cut toward zero."""
        return self._retype("convert", Type(scalar.scalar, self.type.lanes))

    def bits_as(self, scalar: Type) -> "Value":
        """Two f16 lanes make one of 32 bits, the first in the low half."""
        return self._retype("bitcast", Type(scalar.scalar, self.type.bytes // scalar.element.bytes))

    def _retype(self, op: str, type: Type) -> "Value":
        if type.scalar == "f16" and not tracer().target.computes_f16:
            raise TypeError("this target has no f16")
        return self if type == self.type else Value(tracer().pure(op, type, self.instruction))

    def equals(self, other: Operand) -> "Value":
        return _compare("eq", self, other)

    def __getitem__(self, lane: "Value | int") -> "Value":
        return Value(tracer().pure("lane", self.type.element, self.instruction, index_of(lane)))

    def __iter__(self) -> Iterator["Value"]:
        return (self[lane] for lane in range(self.type.lanes))

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is unknown while tracing: use `when` or `select`")

    def __add__(self, other: Operand) -> "Value":
        return _apply("add", self, other)

    def __sub__(self, other: Operand) -> "Value":
        return _apply("sub", self, other)

    def __rsub__(self, other: Operand) -> "Value":
        return _apply("sub", other, self)

    def __mul__(self, other: Operand) -> "Value":
        return _apply("mul", self, other)

    def __truediv__(self, other: Operand) -> "Value":
        return _apply("div", self._require("f32"), other)

    def __rtruediv__(self, other: Operand) -> "Value":
        return _apply("div", other, self._require("f32"))

    def __floordiv__(self, other: Operand) -> "Value":
        return _apply("div", self._require("u32"), other)

    def __mod__(self, other: Operand) -> "Value":
        return _apply("mod", self._require("u32"), other)

    def __neg__(self) -> "Value":
        return _apply("neg", self._require("f32", "f16"))

    def __abs__(self) -> "Value":
        return _apply("abs", self._require("f32", "f16"))

    def __and__(self, other: Operand) -> "Value":
        return _apply("and", self, other)

    def __or__(self, other: Operand) -> "Value":
        return _apply("or", self, other)

    def __invert__(self) -> "Value":
        return select(self, 0, 1).equals(1)

    def __xor__(self, other: Operand) -> "Value":
        return _apply("xor", self._require("u32"), other)

    def __lshift__(self, other: Operand) -> "Value":
        return _apply("shl", self._require("u32"), other)

    def __rshift__(self, other: Operand) -> "Value":
        return _apply("shr", self._require("u32"), other)

    def __lt__(self, other: Operand) -> "Value":
        return _compare("lt", self, other)

    def __le__(self, other: Operand) -> "Value":
        return _compare("le", self, other)

    def __gt__(self, other: Operand) -> "Value":
        return _compare("lt", other, self)

    def __ge__(self, other: Operand) -> "Value":
        return _compare("le", other, self)

    __radd__ = __add__
    __rmul__ = __mul__

    def _require(self, *scalars: str) -> "Value":
        if self.type.scalar not in scalars:
            raise TypeError(f"this operation takes {' or '.join(scalars)}, not {self.type}")
        return self


def typed(operand: Operand, type: Type) -> Value:
    """A Python number or a scalar as a value of `type`, repeated in every lane."""
    if not isinstance(operand, Value):
        if not math.isfinite(operand) or (type.is_integer and not isinstance(operand, int)):
            raise TypeError(f"{operand!r} is no {type.scalar} constant")
        number = float(operand) if type.is_float else operand
        operand = Value(tracer().constant(type.element, number))
    if operand.type == type:
        return operand
    if operand.type != type.element:
        raise TypeError(f"expected {type}, got {operand.type}")
    return vector(*[operand] * type.lanes)


def index_of(index: Value | int) -> Instruction:
    return typed(index, u32).instruction


def _unify(*operands: Operand) -> list[Instruction]:
    types = [each.type for each in operands if isinstance(each, Value)]
    plain = f32 if any(isinstance(each, float) for each in operands) else u32
    widest = max(types, key=lambda type: type.lanes, default=plain)
    return [typed(each, widest).instruction for each in operands]


def _apply(op: str, *operands: Operand) -> Value:
    first, *rest = _unify(*operands)
    value = Value(first)
    if value.type.is_integer and rest and rest[0].op == "constant" and rest[0].detail == _NEUTRAL.get(op):
        return value
    return Value(tracer().pure(op, value.type, first, *rest))


def _compare(op: str, left: Operand, right: Operand) -> Value:
    operands = _unify(left, right)
    if Value(operands[0]).type.lanes != 1:
        raise TypeError("only scalars can be compared")
    return Value(tracer().pure(op, boolean, *operands))


def vector(*lanes: Operand) -> Value:
    operands = _unify(*lanes)
    return Value(tracer().pure("vector", Type(Value(operands[0]).type.scalar, len(lanes)), *operands))


def select(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    choices = _unify(if_true, if_false)
    test = typed(condition, boolean).instruction
    return Value(tracer().pure("select", Value(choices[0]).type, test, *choices))


def minimum(a: Operand, b: Operand) -> Value:
    return _apply("min", a, b)


def maximum(a: Operand, b: Operand) -> Value:
    return _apply("max", a, b)


def clamp(value: Value, low: Operand, high: Operand) -> Value:
    return minimum(maximum(value, low), high)


def fma(a: Operand, b: Operand, c: Operand) -> Value:
    """Return a · b + c."""
    return _apply("fma", a, b, c)


def floor(value: Value) -> Value:
    return _apply("floor", value)


def round_even(value: Value) -> Value:
    return _apply("round", value)


def exp2(value: Value) -> Value:
    return _apply("exp2", value)


def log2(value: Value) -> Value:
    return _apply("log2", value)


def sqrt(value: Value) -> Value:
    return _apply("sqrt", value)


def inverse_sqrt(value: Value) -> Value:
    return _apply("rsqrt", value)
