"""What Pillow passes over in an AVIF file: its depth, and how often an animation plays."""

import re
import struct

_SEARCHED = 1 << 20
_FOR_EVER = (1 << 32) - 1


def is_deep(content: bytes) -> bool:
    found = re.search(rb"av1C\x81.(.)", content[:_SEARCHED], re.DOTALL)
    return bool(found and found[1][0] & 0x40)


def _movie(content: bytes) -> tuple[int, int]:
    """Return the bounds of the box that describes the tracks."""
    at = 0
    while (length := int.from_bytes(content[at : at + 4])) >= 8:
        if content[at + 4 : at + 8] == b"moov":
            return at, at + length
        at += length
    return 0, 0


def plays(content: bytes) -> int:
    """A track lasts as many times as long as its edit as it is played. 0 is for ever."""
    edit, track = (content.find(name, *_movie(content)) for name in (b"elst", b"tkhd"))
    if min(edit, track) < 0:
        return 0
    once = int.from_bytes(content[edit + 12 : edit + 16 + 4 * content[edit + 4]])
    whole = int.from_bytes(
        content[track + 32 : track + 40] if content[track + 4] else content[track + 24 : track + 28]
    )
    if not content[edit + 7] & 1:
        return 1
    return -(-whole // once) if once and whole < _FOR_EVER else 0


def with_plays(content: bytes, count: int) -> bytes | bytearray:
    """Take what libavif wrote, which plays for ever and has times of 64 bits."""
    bounds = _movie(content)
    if not count or (edit := content.find(b"elst\1", *bounds)) < 0:
        return content
    changed, once = bytearray(content), int.from_bytes(content[edit + 12 : edit + 20])
    for found in re.compile(rb"(mvhd|tkhd)\x01").finditer(content, *bounds):
        struct.pack_into(">Q", changed, found.start() + (32 if found[1] == b"tkhd" else 28), once * count)
    return changed
