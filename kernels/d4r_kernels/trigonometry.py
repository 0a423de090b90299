"""Sines from polynomials. Vulkan and WGSL promise only 11 bits of theirs, and only between −π and π."""

import math
from collections.abc import Sequence

from d4r_shaders import Value, clamp, fma, i32, round_even, select, u32

# A least-squares fit of sin(2πx) / x in x², for |x| ≤ ½.
_IN_TURNS = (6.2830541, -41.331121, 81.365468, -74.470789, 32.768526)


def polynomial(x: Value, coefficients: Sequence[Value | float]) -> Value:
    *lower, highest = coefficients
    result = fma(x, highest, lower.pop())
    for coefficient in reversed(lower):
        result = fma(x, result, coefficient)
    return result


def quick_sine(turns: Value, amplitude: Value) -> Value:
    """Return amplitude · sin(2π · turns), to within 1e-5 of the amplitude."""
    rest = turns - round_even(turns)
    return rest * polynomial(rest * rest, [amplitude * each for each in _IN_TURNS])


def sine_and_cosine(angle: Value, quarter: float = math.pi / 2) -> tuple[Value, Value]:
    """Both are right to the last bit or two. `quarter` is a quarter turn; whole ones of 90 are exact."""
    quarters = round_even(angle * (1 / quarter))
    # The quarter is split in two, and the first part has so few bits that its product is exact.
    coarse = round(quarter * 128) / 128
    x = fma(quarters, coarse - quarter, fma(quarters, -coarse, angle)) * (math.pi / 2 / quarter)
    x = clamp(x, -1.0, 1.0)  # Only an angle so large that it has no fraction left gets here.
    sine = x * polynomial(x * x, (1.0, -1 / 6, 1 / 120, -1 / 5040, 1 / 362880))
    cosine = polynomial(x * x, (1.0, -1 / 2, 1 / 24, -1 / 720, 1 / 40320))
    quadrant = clamp(quarters, -(2.0**30), 2.0**30).to(i32).to(u32)
    is_even = (quadrant & 1).equals(0)
    sine, cosine = select(is_even, sine, cosine), select(is_even, cosine, -sine)
    sign = select((quadrant & 2).equals(0), 1.0, -1.0)
    return sine * sign, cosine * sign
