"""The network's stand-ins for an exponential and for GELU. True ones give different tokens."""

from d4r_shaders import Value, clamp, f32, fma, u32

MERGE_LIMIT = 6.28125
"""2π as f16."""
NORM_EPSILON = 2.0**-13


def attention_weight(score: Value) -> Value:
    """From 2⁻¹⁴ to 2⁸. A cubic lies between 1 and 2, and its mantissa, five bits up, is the result's bits."""
    t = clamp(score * 0.017181396484375, -0.55615234375, 0.55615234375)
    cubic = fma(t, fma(-t, t, 0.92724609375), 1.375)
    return (cubic.bits_as(u32) * 32 + ((112 << 23) - (127 << 28)) % (1 << 32)).bits_as(f32)


def activation(z: Value) -> Value:
    """Never below −0.2."""
    c = clamp(z, -2.0, 2.0)
    return z * fma(c, fma(abs(c), -0.0810546875, 0.412109375), 0.5)
