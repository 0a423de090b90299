"""The network's stand-ins for an exponential and for GELU. True ones give different tokens."""

from d4r_shaders import Value, clamp, exp2, f16, f32, fma, maximum, u32

MERGE_LIMIT = 6.28125
"""This is 2π as f16."""
NORM_EPSILON = 2.0**-13


def attention_weight(score: Value) -> Value:
    """Give 2⁻¹⁴ to 2⁸. A cubic lies between 1 and 2, and its mantissa, five bits up, is the result's bits."""
    t = clamp(score * 0.017181396484375, -0.55615234375, 0.55615234375)
    cubic = fma(t, fma(-t, t, 0.92724609375), 1.375)
    if cubic.type.element == f16:
        return ((cubic.bits_as(u32) << 5) & 0x7FE07FE0).bits_as(f16)
    return (cubic.bits_as(u32) * 32 + ((112 << 23) - (127 << 28)) % (1 << 32)).bits_as(f32)


def wide_attention_weight(score: Value) -> Value:
    """Give about 2⁻²⁰ to 2⁹, from f32. The exponent levels off where it is clamped."""
    t = clamp(score, -21.640625, 21.640625)
    return exp2(fma(t, fma(t * t, -0.000711917877197265625, 1.0), -5.05078125))


def activation(z: Value) -> Value:
    """The result is never below −0.2. In f16, each step rounds as the network's does."""
    # The maximum and the clamp give exactly what clamping z to ±2 would, and cards clamp to 0..1 at no cost.
    slope = maximum(0.412109375 - abs(z * 0.0810546875), 0.25)
    return z * clamp(0.5 + z * slope, 0.0, 1.0)
