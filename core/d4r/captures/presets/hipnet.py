"""`hipnet.bin`: the layers' raw allocations, with their shifts."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

from d4r.errors import InputError

HIPNET = "hipnet.bin"

_HEADER = struct.Struct("<8sI4x")
"""The header holds the tag and the number of layers."""
_ENTRY = struct.Struct("<32s2iI4x2Q")
"""An entry holds the kernel's name, the shift, the grid divisor, and the payload's position and length."""


class Slot(NamedTuple):
    layer: str
    kernel: str
    divisor: int


class Payload(NamedTuple):
    shift: tuple[int, int]
    raw: bytes


class Hipnet(NamedTuple):
    """The file's form for one preset."""

    tag: str
    slots: Sequence[Slot]

    @property
    def _table_end(self) -> int:
        return _HEADER.size + len(self.slots) * _ENTRY.size

    def write(self, payloads: Sequence[Payload]) -> bytes:
        table, content = _HEADER.pack(self.tag.encode(), len(self.slots)), b""
        for slot, (shift, raw) in zip(self.slots, payloads, strict=True):
            position = self._table_end + len(content)
            table += _ENTRY.pack(slot.kernel.encode(), *shift, slot.divisor, position, len(raw))
            content += raw + bytes(-len(raw) % 64)
        return table + content

    def read(self, content: bytes) -> list[Payload]:
        count = len(self.slots)
        if len(content) < self._table_end or _HEADER.unpack_from(content) != (self.tag.encode(), count):
            raise InputError(f"it does not start with {self.tag} and a table of {count} layers")
        payloads, entries = [], _ENTRY.iter_unpack(content[_HEADER.size : self._table_end])
        for slot, (name, shift_x, shift_y, divisor, position, length) in zip(
            self.slots, entries, strict=True
        ):
            if (name.rstrip(b"\0"), divisor) != (slot.kernel.encode(), slot.divisor):
                raise InputError(f"the entry for layer {slot.layer} is not that of {slot.kernel}")
            if position < self._table_end or position + length > len(content):
                raise InputError(f"the weights of layer {slot.layer} lie outside it")
            payloads.append(Payload((shift_x, shift_y), content[position : position + length]))
        return payloads
