"""Rounding to narrow floats within a wider type, and tests that survive compilers that assume no NaN."""

from d4r_shaders import Value, clamp, f16, f32, fma, maximum, select, u32, vector

LARGEST_FP8 = 448.0
LARGEST_F16 = 65504.0


def _nearest(value: Value, mantissa_bits: int, least_exponent: int) -> Value:
    """Round with ties to even: adding a number whose last place is the wanted step makes the adder do it."""
    power = maximum((value.bits_as(u32) & 0x7F800000).bits_as(f32), 2.0**least_exponent)
    shift = 23 - mantissa_bits
    # The same number is added as a product and taken away as bits, so that no compiler cancels the two.
    large = (power.bits_as(u32) + (shift << 23 | 1 << 22)).bits_as(f32)
    return fma(power, 1.5 * 2.0**shift, value) - large


def nearest_fp8(value: Value) -> Value:
    """Round to E4M3 values that are known to lie within ±448."""
    if value.type.element != f16:
        return _nearest(value, 3, -6)
    power = maximum((value.bits_as(u32) & 0x7C007C00).bits_as(f16), 2.0**-6)
    return fma(power, -1.5 * 2.0**7, fma(power, 1.5 * 2.0**7, value))


def to_fp8(value: Value) -> Value:
    return nearest_fp8(clamp(value, -LARGEST_FP8, LARGEST_FP8))


def nearest_f16(value: Value) -> Value:
    """Round values that are known to lie within f16's range."""
    return value if value.type.element == f16 else _nearest(value, 10, -14)


def near_f16(value: Value) -> Value:
    """Round to f16's precision in two steps, with ties away from zero and no regard for its range."""
    if value.type.element == f16:
        return value
    return ((value.bits_as(u32) + 0x1000) & 0xFFFFE000).bits_as(f32)


def cut_f16(value: Value) -> Value:
    """Round f32 toward zero to f16's precision, with no regard for its range."""
    return (value.bits_as(u32) & 0xFFFFE000).bits_as(f32)


def is_finite(value: Value) -> Value:
    """Tell whether all of a value's lanes are finite."""
    largest, *others = ((lane.bits_as(u32) & 0x7FFFFFFF) for lane in lanes(value))
    for other in others:
        largest = maximum(largest, other)
    return largest < 0x7F800000


def is_beyond(value: Value) -> Value:
    """Tell whether a value is infinite or NaN."""
    return (value.bits_as(u32) & 0x7FFFFFFF) >= 0x7F800000


def is_nan(value: Value) -> Value:
    return (value.bits_as(u32) & 0x7FFFFFFF) > 0x7F800000


def finite_or_zero(values: Value) -> Value:
    first, *others = (select(is_finite(lane), lane, 0.0) for lane in lanes(values))
    return vector(first, *others) if others else first


def lanes(value: Value) -> list[Value]:
    return [value] if value.type.lanes == 1 else list(value)
