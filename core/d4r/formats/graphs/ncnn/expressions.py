"""ncnn's expressions for sizes. `*(0w,2),1h` is twice the first input's width, and the second's height."""

import math
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any

from d4r.errors import InputError

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
    "remainder": operator.mod,
    "max": max,
    "min": min,
}
_UNARY: dict[str, Callable[..., Any]] = {
    "floor": math.floor,
    "ceil": math.ceil,
    "trunc": math.trunc,
    "neg": operator.neg,
}
_MAX_CHARACTERS = 256


def measures(shape: Sequence[int]) -> dict[str, int]:
    """An array's sizes, by ncnn's letters for them."""
    return dict.fromkeys("whdc", 1) | dict(
        zip("whdc" if len(shape) > 3 else "whc", reversed(shape), strict=False)
    )


def evaluate(text: str, shapes: Sequence[Sequence[int]]) -> list[int]:
    """Functions come before their operands, so from the right it needs only a stack."""
    stack: list[float] = []
    for term in reversed(re.findall(r"[^(),]+", text) if len(text) <= _MAX_CHARACTERS else [text]):
        if term in _FUNCTIONS:
            stack.append(_FUNCTIONS[term](stack.pop(), stack.pop()))
        elif term in _UNARY:
            stack.append(_UNARY[term](stack.pop()))
        elif re.fullmatch(r"\d[whdc]", term):
            stack.append(measures(shapes[int(term[0])])[term[1]])
        elif re.fullmatch(r"-?[\d.]{1,20}(e[-+]?\d{1,2})?", term):
            stack.append(float(term))
        else:
            raise InputError(f"d4r does not know {term!r:.40} in an expression for a size")
    return [int(each) for each in reversed(stack)]
