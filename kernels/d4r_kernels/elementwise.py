"""The element-wise functions, by their names in the graph."""

import math
from collections.abc import Callable

from d4r_kernels.trigonometry import polynomial, sine_and_cosine
from d4r_shaders import Value, exp2, floor, fma, log2, maximum, minimum, select, sqrt

LOG2_E = math.log2(math.e)


def _exp(x: Value, factor: float = 1.0) -> Value:
    # The cap keeps the power finite: WGSL and Vulkan promise nothing about infinities.
    return exp2(minimum(x * (factor * LOG2_E), 120.0))


def sigmoid(x: Value, steepness: float = 1.0) -> Value:
    return 1.0 / (1.0 + _exp(x, -steepness))


def _erfc(size: Value) -> Value:
    """This is Abramowitz and Stegun's 7.1.26, which is within 1.5e-7 for sizes from 0 on."""
    t = 1.0 / fma(size, 0.3275911, 1.0)
    series = polynomial(t, (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429))
    return series * t * exp2(size * size * -LOG2_E)


def _gelu(x: Value) -> Value:
    """The polynomial fits the logarithm of the normal distribution's tail, and leaves GELU within 5e-7."""
    terms = (-1.00002447, -1.1508638, -0.459848549, -0.0519446967, 0.00712695367, -0.000478852662)
    return fma(-abs(x), exp2(polynomial(minimum(abs(x), 12.0), terms)), maximum(x, 0.0))


def _mish(x: Value) -> Value:
    power = _exp(minimum(x, 20.0))
    lifted = power * (power + 2.0)
    return x * (lifted / (lifted + 2.0))


def _power(base: Value, exponent: Value) -> Value:
    size = exp2(exponent * log2(abs(base)))
    parity = exponent - 2.0 * floor(exponent * 0.5)
    signed = select(parity.equals(1.0), -size, size)
    return select(exponent.equals(0.0), 1.0, select(base < 0.0, signed, size))


FUNCTIONS: dict[str, Callable[..., Value]] = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "div": lambda a, b: a / b,
    "min": lambda a, b: minimum(a, b),
    "max": lambda a, b: maximum(a, b),
    "pow": _power,
    "prelu": lambda x, slope: select(x < 0.0, x * slope, x),
    "bend": lambda x, excess: fma(minimum(x, 0.0), excess, x),  # This is PReLU, given its slope less 1.
    "elu": lambda x, depth: select(x < 0.0, (_exp(x) - 1.0) * depth, x),
    "relu": lambda x: fma(abs(x), 0.5, x * 0.5),
    "sigmoid": sigmoid,
    "silu": lambda x: x * sigmoid(x),
    "tanh": lambda x: fma(sigmoid(x, 2.0), 2.0, -1.0),
    "gelu": _gelu,
    "gelu_tanh": lambda x: x * sigmoid(x * fma(x * x, 0.044715, 1.0), math.sqrt(8 / math.pi)),
    "softplus": lambda x: fma(log2(1.0 + _exp(abs(x), -1.0)), math.log(2), maximum(x, 0.0)),
    "mish": _mish,
    "abs": abs,
    "reciprocal": lambda x: 1.0 / x,
    "sqrt": sqrt,
    "exp": _exp,
    "log": lambda x: log2(x) * math.log(2),
    "erf": lambda x: select(x < 0.0, -1.0, 1.0) * (1.0 - _erfc(abs(x))),
    "sin": lambda x: sine_and_cosine(x)[0],
    "cos": lambda x: sine_and_cosine(x)[1],
}

PASS_OVERFLOW = {"add", "sub", "mul", "prelu", "bend", "relu", "silu", "gelu", "gelu_tanh", "mish", "abs"}
"""These give a value that is not finite for any operand that is not. The others could hide an overflow."""

PARTIAL = {"div", "pow", "reciprocal", "sqrt", "log"}
"""These are not finite everywhere, so they must be kept from a tensor's padding."""
