"""The network's scalar functions. Each rounds its argument to f16, and gives an f16 value."""

import numpy as np

from d4r.reference.rounding import Doubles, of_f16, round_f16

# All these are exact in f16.
_GELU_SLOPE, _GELU_BEND = 0.412109375, 0.0810546875
_SCORE_SCALE, _SCORE_LIMIT, _SCORE_SLOPE = 0.017181396484375, 0.55615234375, 0.92724609375
_WIDE_LIMIT, _WIDE_BEND, _WIDE_OFFSET = 21.640625, 0.000711917877197265625, 5.05078125


@of_f16
def activation(values: Doubles) -> Doubles:
    """A polynomial that stands in for GELU."""
    near = values.clip(-2, 2)
    slope = round_f16(_GELU_SLOPE - round_f16(_GELU_BEND * np.abs(near)))
    return round_f16(values * round_f16(0.5 + round_f16(near * slope)))


@of_f16
def attention_weight(scores: Doubles) -> Doubles:
    """Stands in for an exponential: a cubic gives the exponent and top mantissa bits of 2⁻¹⁴ to 2⁸."""
    scaled = round_f16(scores * _SCORE_SCALE).clip(-_SCORE_LIMIT, _SCORE_LIMIT)
    cubic = round_f16(scaled * round_f16(_SCORE_SLOPE - scaled**2) + 1.375)
    octave, step = np.divmod(1024 * (cubic - 1), 32)
    return np.asarray(np.exp2(octave - 15) * (1 + step / 32))


@of_f16
def wide_attention_weight(scores: Doubles) -> Doubles:
    """Preset K's stand-in for an exponential. It is in base 2, and levels off at its clamp."""
    t = scores.clip(-_WIDE_LIMIT, _WIDE_LIMIT)
    return round_f16(np.exp2(round_f16(t * round_f16(1 - _WIDE_BEND * round_f16(t**2)) - _WIDE_OFFSET)))


@of_f16
def sigmoid(values: Doubles) -> Doubles:
    return round_f16(1 / (1 + np.exp(-values)))


@of_f16
def blend_gate(values: Doubles) -> Doubles:
    """A sigmoid too, with the roundings of preset M's feature blend."""
    return round_f16(round_f16(0.5 * round_f16(np.tanh(values / 2))) + 0.5)
