"""The expressions in the parameters of effects. Truth is 1 or 0, and any number but 0 is true."""

import math
from collections.abc import Callable, Iterable

from d4r.formats.onnx_export.values import Net, Value
from d4r.graph.signatures import ARITY


def is_finite(x: Value) -> Value:
    return x.apply("Abs") < math.inf


def _is_true(x: Value) -> Value:
    return ~x.apply("Equal", 0)


def _fmod(a: Value, b: Value) -> Value:
    return a.apply("Mod", b, fmod=1)


def modulo(a: Value, b: Value | float) -> Value:
    """The result has the divisor's sign."""
    rest = _fmod(a, divisor := a.net.value(b))
    return (rest * divisor.apply("Sign") < 0).choose(rest + divisor, rest)


def _round(x: Value) -> Value:
    """Halves go away from 0. In f32, adding a half first would also carry what is just below one."""
    below = (size := x.apply("Abs")).apply("Floor")
    return (size - below >= 0.5).choose(below + 1, below) * x.apply("Sign")


_OPERATORS = {"lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual", "eq": "Equal"}
_COMPOSED: dict[str, Callable[..., Value]] = {
    "mod": modulo,
    "fmod": _fmod,
    "pow": lambda base, power: (base.apply("Equal", 0) & (power < 0)).choose(
        math.nan, base.apply("Pow", power)
    ),
    "log": lambda x: (x > 0).choose(x.apply("Log"), math.nan),
    "round": _round,
    "clamp": Value.clip,
    "ne": lambda a, b: ~a.apply("Equal", b),
    "not": lambda x: x.apply("Equal", 0),
    "and": lambda a, b: _is_true(a) & _is_true(b),
    "or": lambda a, b: _is_true(a).apply("Or", _is_true(b)),
    "if": lambda test, then, otherwise: _is_true(test).choose(then, otherwise),
}
"""ONNX has the functions that are in neither table under their own names."""


def expression(net: Net, terms: Iterable[float | str], named: Callable[[str], Value]) -> Value:
    """Return the value of postfix terms."""
    stack: list[Value] = []
    for term in terms:
        if not (isinstance(term, str) and term.endswith("()")):
            stack.append(named(term) if isinstance(term, str) else net.value(float(term)))
            continue
        name = term.removesuffix("()")
        first, *others = stack[-ARITY[name] :]
        if name in _COMPOSED:
            result = _COMPOSED[name](first, *others)
        else:
            result = first.apply(_OPERATORS.get(name, name.title()), *others)
        stack[-ARITY[name] :] = [result.to("float32") if result.element == "bool" else result]
    return stack.pop()
