"""The random numbers of effects. TensorRT has no operator on bits, so words of 32 bits lie in int64."""

import numpy as np

from d4r.formats.onnx_export.values import Value

_WORD, _DIGIT_BITS = 1 << 32, 6
_DIGIT = 1 << _DIGIT_BITS
_COMMON_BITS = np.bitwise_and.outer(np.arange(_DIGIT), np.arange(_DIGIT)).ravel()


def _xor(a: Value, b: Value, bits: int) -> Value:
    """`b` has only so many bits. The result is the sum, less twice the bits that both have."""
    result = a + b
    for shift in range(0, bits, _DIGIT_BITS):
        own, its = (each // (1 << shift) % _DIGIT for each in (a, b))
        result -= a.net.value(_COMMON_BITS).take(0, own * _DIGIT + its) * (2 << shift)
    return result


def _hash(value: Value) -> Value:
    state = (value % _WORD * 747796405 + 2891336453) % _WORD
    shifted = state // value.net.value(16 << np.arange(16)).take(0, state // (1 << 28))
    word = _xor(state, shifted, 28) * 277803737 % _WORD
    return _xor(word, word // (1 << 22), 10)


def random(x: Value, y: Value, seed: Value, count: int) -> Value:
    """Return `count` channels of numbers from 0 up to 1, for these columns and rows."""
    start = seed.clip(-(2**30), 2**30).apply("Floor").to("int64") + _WORD
    own = _hash(x.to("int64") + _hash(y.to("int64") + _hash(start)))
    return (_hash(own + np.arange(count)[:, None, None]) // (1 << 8)).to("float32") / 2**24
