"""The boxes of ISO's media files, of which AVIF, HEIC and JPEG XL are made."""

import struct
from collections.abc import Iterator
from typing import NamedTuple

_HEADER = struct.Struct(">I4s")


class Box(NamedTuple):
    name: bytes
    start: int
    """Its body starts here."""
    end: int
    """This lies beyond a file that is cut off."""


def boxes_in(content: bytes) -> Iterator[Box]:
    """Yield the outermost. A length of 1 is followed by the true one, and 0 means the rest of the file."""
    at = 0
    while (start := at + _HEADER.size) <= len(content):
        length, name = _HEADER.unpack_from(content, at)
        if length == 1:
            length, start = int.from_bytes(content[start : start + 8]), start + 8
        at = max(at + length, start) if length else len(content)
        yield Box(name, start, at)


def boxed(name: bytes, body: bytes) -> bytes:
    return _HEADER.pack(_HEADER.size + len(body), name) + body
