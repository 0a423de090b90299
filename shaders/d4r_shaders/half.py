"""f16 as a storage format on any target: two values in a u32, the first in the low bits."""

from d4r_shaders.tracer import tracer
from d4r_shaders.types import f16, f32, f32x2, u32
from d4r_shaders.values import Value, minimum, round_even, select, typed, vector


def unpack_half(word: Value) -> Value:
    return Value(tracer().pure("unpack_half", f32x2, typed(word, u32).instruction))


def pack_half(low: Value, high: Value) -> Value:
    """Round two floats to the nearest f16, ties to even.

    Vulkan and WGSL allow their own conversions to truncate, a bias that grows through a deep network.
    Unless the target promises better, the rounding is spelt out on the bits.
    """
    if tracer().target.has_f16:
        return vector(low, high).to(f16).bits_as(u32)
    return _half_bits(low) | (_half_bits(high) << 16)


def pack_exact(low: Value, high: Value) -> Value:
    """The same for floats that are f16 values already, which any conversion keeps."""
    if low.type == f16:
        return vector(low, high).bits_as(u32)
    return Value(tracer().pure("pack_exact", u32, vector(low, high).instruction))


def narrow(value: Value) -> Value:
    """Convert to f16 if the target has it. This suits maths that may round to f16 but need not."""
    return value.to(f16) if tracer().target.has_f16 else value


def narrow_pair(word: Value) -> Value:
    """A word's two values, of the type that `narrow` gives."""
    return word.bits_as(f16) if tracer().target.has_f16 else unpack_half(word)


def _half_bits(value: Value) -> Value:
    bits = value.bits_as(u32)
    magnitude = bits & 0x7FFFFFFF
    # Move the exponent's bias from 127 to 15, and add just under half a unit, or half if the unit is odd.
    normal = (magnitude - ((112 << 23) - 0xFFF) + ((magnitude >> 13) & 1)) >> 13
    subnormal = round_even(magnitude.bits_as(f32) * 2.0**24).to(u32)
    code = select(magnitude < (113 << 23), subnormal, minimum(normal, 0x7C00))
    return select(magnitude > 0x7F800000, 0x7E00, code) | ((bits >> 16) & 0x8000)
