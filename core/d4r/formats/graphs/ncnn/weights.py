"""ncnn's .bin: the layers' arrays, one after another, with nothing to say whose they are."""

import math

import numpy as np

from d4r.errors import InputError
from d4r.formats.elements import as_floats, element_type
from d4r.formats.graphs.views import Array
from d4r.graph.ops import Floats

_TAGS = {0: "float32", 0x0002C056: "float32", 0x01306B47: "float16", 0x01348B83: "bfloat16"}
_INT8 = 0x000D4B38
_LONGEST_TRAILER = 1024
MISMATCH = "the two files do not belong together, or one is damaged"


class WeightReader:
    def __init__(self, content: bytes) -> None:
        self._content, self._at = content, 0

    @property
    def bytes_left(self) -> int:
        return len(self._content) - self._at

    def check_rest(self) -> None:
        """ncnn ignores what is left. Padding or a trailer is harmless, but more is another network's."""
        if len(self._content[self._at :].rstrip(b"\0")) > _LONGEST_TRAILER:
            raise InputError(f"{self.bytes_left} bytes of the .bin are left over; {MISMATCH}")

    def _take(self, kind: str, count: int) -> Array:
        size = count * element_type(kind).itemsize
        if not 0 < size <= self.bytes_left:
            raise InputError(f"the .bin does not hold its {count} weights; {MISMATCH}")
        values = np.frombuffer(self._content, element_type(kind), count, self._at)
        self._at += size + -size % 4
        return values

    def plain(self, *shape: int) -> Floats:
        return as_floats(self._take("float32", math.prod(shape))).reshape(shape)

    def tagged(self, count: int) -> Floats:
        """Read weights after a tag that gives their type. An unknown tag means a table of 256 values."""
        tag = int(self._take("uint32", 1)[0])
        if tag == _INT8:
            raise InputError("its weights are quantised to int8; use the model's f16 or f32 form")
        if tag in _TAGS:
            return as_floats(self._take(_TAGS[tag], count))
        return as_floats(self.plain(256)[self._take("uint8", count)])
