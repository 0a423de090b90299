"""Arithmetic on f16 codes, each in the low half of a u32, that no driver can change.

Floats appear only where they are normal and finite, and where any rounding of f32 gives the same code.
Kernels that use this are traced for a target without f16, so that `pack_half` rounds on the bits.
"""

from d4r_shaders import (
    Array,
    Value,
    Variable,
    f32,
    maximum,
    minimum,
    pack_half,
    select,
    typed,
    u32,
)

ONE = 0x3C00
_SIGN, _MAGNITUDE, _INFINITY, _NAN = 0x8000, 0x7FFF, 0x7C00, 0x7E00
_LIMBS, _LIMB_BITS = 4, 23
_LIMB_MASK = (1 << _LIMB_BITS) - 1


def code_at(words: Array, place: Value) -> Value:
    """Read one of the codes that lie two to a word."""
    return words[place >> 1] >> (place & 1) * 16 & 0xFFFF


def _parts(code: Value) -> tuple[Value, Value]:
    """Return m and e of the magnitude, which is m · 2^(e − 24)."""
    exponent = maximum((code & _MAGNITUDE) >> 10, 1) - 1
    return (code & _MAGNITUDE) - (exponent << 10), exponent


def _float(code: Value) -> Value:
    mantissa, exponent = _parts(code)
    return mantissa.to(f32) * ((code & _SIGN) << 16 | (exponent + (127 - 24)) << 23).bits_as(f32)


def _infinities(a: Value, b: Value | int = ONE) -> Value:
    """Bit 0 is set if a · b is +∞, and bit 1 if it is −∞. Both mean NaN, so a sum has its terms' bits."""
    sizes = a & _MAGNITUDE, typed(b, u32) & _MAGNITUDE
    is_nan = (maximum(*sizes) > _INFINITY) | minimum(*sizes).equals(0)
    return select(maximum(*sizes) < _INFINITY, 0, select(is_nan, 3, ((a ^ b) >> 15) + 1))


def _code(value: Value, infinities: Value) -> Value:
    beyond = select(infinities.equals(3), _NAN, (infinities - 1) << 15 | _INFINITY)
    return select(infinities.equals(0), pack_half(value, typed(0.0, f32)), beyond)


def multiply(a: Value, b: Value) -> Value:
    """The product has 22 bits, so f32 holds it."""
    return _code(_float(a) * _float(b), _infinities(a, b))


def add(a: Value, b: Value) -> Value:
    """Where f32 cannot hold the sum, the smaller term is too small to change the larger."""
    return _code(_float(a) + _float(b), _infinities(a) | _infinities(b))


def _carried(limbs: list[Value]) -> list[Value]:
    """Leave the sign to the last of these signed limbs."""
    carried = limbs[:1]
    for limb in limbs[1:]:
        carry = ((carried[-1] ^ 1 << 31) >> _LIMB_BITS) - (1 << 31 - _LIMB_BITS)
        carried[-1:] = carried[-1] & _LIMB_MASK, limb + carry
    return carried


class ExactSum:
    """A sum of up to 255 products, as a whole number of 2⁻⁴⁸ in signed limbs of 23 bits."""

    def __init__(self) -> None:
        self._limbs = [Variable(typed(0, u32)) for _ in range(_LIMBS)]
        self._infinities = Variable(typed(0, u32))

    def add(self, a: Value, b: Value | int = ONE) -> None:
        """Add a · b, which lies across two limbs at most."""
        (left, left_exponent), (right, right_exponent) = _parts(a), _parts(typed(b, u32))
        product, exponent, sign = left * right, left_exponent + right_exponent, 1 - ((a ^ b) >> 15) * 2
        first = exponent // _LIMB_BITS
        shift = exponent - first * _LIMB_BITS
        low, high = (product << shift & _LIMB_MASK) * sign, (product >> _LIMB_BITS - shift) * sign
        for at, limb in enumerate(self._limbs):
            from_below = select(first.equals(at - 1), high, 0) if at else 0
            limb.value += select(first.equals(at), low, from_below) if at < _LIMBS - 1 else from_below
        self._infinities.value |= _infinities(a, b)

    def rounded(self) -> Value:
        limbs = [each.value for each in self._limbs]
        sign = _carried(limbs)[-1] >> 31
        tiny, low, high, huge = _carried([each * (1 - sign * 2) for each in limbs])
        # Take 13 to 24 of the leading bits, with the last one set if any that follow it are.
        is_large, is_small = high >= 1 << 12, high.equals(0)
        leading = select(is_large, high << 1, select(is_small, low << 1, high << 12 | low >> 11))
        rest = tiny | select(is_large, low, select(is_small, 0, low & 0x7FF))
        unit = select(huge > 0, 2.0**17, select(is_large, 2.0**-3, select(is_small, 2.0**-26, 2.0**-14)))
        magnitude = (leading | minimum(rest | huge, 1)).to(f32) * unit
        return _code((magnitude.bits_as(u32) | sign << 31).bits_as(f32), self._infinities.value)
