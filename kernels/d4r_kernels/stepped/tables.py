"""Functions of one f16 value, as tables of all 65,536 codes. The host computes them in f64."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from d4r_kernels.rounding import LARGEST_FP8

Doubles = NDArray[np.float64]
Function = Callable[[Doubles], Doubles]


def codes(values: NDArray[Any]) -> bytes:
    return values.astype("<f2").tobytes()


@cache
def table(*functions: Function) -> bytes:
    """Tabulate the functions, one after another. Each result is rounded to f16."""
    with np.errstate(all="ignore"):
        values = _h(np.arange(1 << 16, dtype=np.uint16).view(np.float16))
        for function in functions:
            values = _h(function(values))
    return codes(values)


def _h(values: NDArray[Any]) -> Doubles:
    return values.astype(np.float16).astype(np.float64)


def fp8(x: Doubles) -> Doubles:
    x = x.clip(-LARGEST_FP8, LARGEST_FP8)
    step = np.ldexp(1.0, np.maximum(np.frexp(x)[1] - 4, -9))
    return np.asarray(np.rint(x / step) * step)


def rectified(x: Doubles) -> Doubles:
    return np.maximum(x, 0)


def within_a_turn(x: Doubles) -> Doubles:
    return x.clip(-6.28125, 6.28125)


def reciprocal(x: Doubles) -> Doubles:
    return 1 / x


def raised(squares: Doubles) -> Doubles:
    """Presets M and L keep a token's length above 0."""
    return squares + 2.0**-13


def inverse_root(squares: Doubles) -> Doubles:
    return 1 / np.sqrt(squares)


def inverse_root_or_zero(squares: Doubles) -> Doubles:
    return np.where(squares > 0, inverse_root(squares), 0)


def activation(z: Doubles) -> Doubles:
    c = z.clip(-2, 2)
    return z * _h(0.5 + _h(c * _h(0.412109375 - _h(0.0810546875 * abs(c)))))


def weight(score: Doubles) -> Doubles:
    """Presets M and L take the last ten bits of a cubic for the top of the weight's code."""
    t = _h(score * 0.017181396484375).clip(-0.55615234375, 0.55615234375)
    cubic = (t * _h(0.92724609375 - t * t) + 1.375).astype(np.float16)
    return np.where(np.isnan(score), score, ((cubic.view(np.uint16) & 1023) << 5).view(np.float16))


def wide_weight(score: Doubles) -> Doubles:
    t = score.clip(-21.640625, 21.640625)
    return np.asarray(2 ** _h(t * _h(1 - 0.000711917877197265625 * _h(t * t)) - 5.05078125))
