"""The functions that a parameter's expression can call. Truth is 1 or 0, and any other number is true too."""

import math
from collections.abc import Callable

from d4r_kernels.elementwise import LOG2_E
from d4r_kernels.frame import FRAME
from d4r_kernels.rounding import is_finite
from d4r_kernels.trigonometry import sine_and_cosine
from d4r_shaders import Value, clamp, exp2, f32, floor, fma, log2, maximum, minimum, select, sqrt, typed


def _number(truth: Value) -> Value:
    return select(truth, 1.0, 0.0)


def _not_a_number() -> Value:
    """Make a NaN from a value that no compiler knows, since WGSL refuses the constant."""
    bits: Value = FRAME.render[0] | 0x7FC00000
    return bits.bits_as(f32)


def _quotient(a: Value, b: Value) -> Value:
    """A GPU's division may be two bits off, and 6 / 3 must not floor to 1."""
    rough = a / b
    better = fma(fma(-rough, b, a), 1.0 / b, rough)
    return select(is_finite(better), better, rough)


def _modulo(a: Value, b: Value) -> Value:
    """The result has the sign of b."""
    return a - b * floor(_quotient(a, b))


def _remainder(a: Value, b: Value) -> Value:
    """The result has the sign of a, as in C."""
    return select(a < 0.0, -1.0, 1.0) * _modulo(abs(a), abs(b))


def _power(base: Value, exponent: Value) -> Value:
    size = exp2(exponent * log2(abs(base)))
    parity = _modulo(exponent, typed(2.0, f32))
    negative = select(parity.equals(0.0), size, select(parity.equals(1.0), -size, _not_a_number()))
    of_zero = select(exponent > 0.0, 0.0, _not_a_number())
    return select(exponent.equals(0.0), 1.0, select(base < 0.0, negative, select(base > 0.0, size, of_zero)))


FUNCTIONS: dict[str, Callable[..., Value]] = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "div": _quotient,
    "mod": _modulo,
    "fmod": _remainder,
    "pow": _power,
    "neg": lambda x: -x,
    "abs": lambda x: abs(x),
    "sqrt": lambda x: select(x < 0.0, _not_a_number(), sqrt(x)),
    "exp": lambda x: exp2(x * LOG2_E),
    "log": lambda x: select(x > 0.0, log2(x) * math.log(2), _not_a_number()),
    "sin": lambda x: sine_and_cosine(x)[0],
    "cos": lambda x: sine_and_cosine(x)[1],
    "tan": lambda x: _quotient(*sine_and_cosine(x)),
    "floor": lambda x: floor(x),
    "ceil": lambda x: -floor(-x),
    "round": lambda x: select(x < 0.0, -1.0, 1.0) * floor(abs(x) + 0.5),
    "min": lambda a, b: minimum(a, b),
    "max": lambda a, b: maximum(a, b),
    "clamp": lambda x, low, high: clamp(x, low, high),
    "lt": lambda a, b: _number(a < b),
    "le": lambda a, b: _number(a <= b),
    "gt": lambda a, b: _number(a > b),
    "ge": lambda a, b: _number(a >= b),
    "eq": lambda a, b: _number(a.equals(b)),
    "ne": lambda a, b: select(a.equals(b), 0.0, 1.0),
    "not": lambda x: _number(x.equals(0.0)),
    "and": lambda a, b: select(a.equals(0.0) | b.equals(0.0), 0.0, 1.0),
    "or": lambda a, b: select(a.equals(0.0) & b.equals(0.0), 0.0, 1.0),
    "if": lambda test, then, otherwise: select(test.equals(0.0), otherwise, then),
}
ARITY = {name: function.__code__.co_argcount for name, function in FUNCTIONS.items()}
