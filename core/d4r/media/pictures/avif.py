"""What the libraries pass over in an AVIF file: its depth, its colour tags, its plays, and EXIF as it is."""

import re
import struct

from d4r.media.pictures.boxes import boxed, boxes_in

_SEARCHED = 1 << 20
_FOR_EVER = (1 << 32) - 1


def is_deep(content: bytes) -> bool:
    found = re.search(rb"av1C\x81.(.)", content[:_SEARCHED], re.DOTALL)
    return bool(found and found[1][0] & 0x40)


def has_unusual_colour(content: bytes) -> bool:
    """Tell whether tags alone, with no profile, say that it is HDR or wide in gamut. A HEIC has the same."""
    head = content[:_SEARCHED]
    is_tagged = re.search(rb"colrnclx(\0[\x09\x0b\x0c]|..\0[\x10\x12])", head, re.DOTALL)
    return bool(is_tagged) and b"colrprof" not in head


def with_exif(content: bytes, block: bytes) -> bytearray:
    """Take what libheif wrote, whose items have one extent each, and point its EXIF item at this block."""
    item = re.search(rb"infe\x02...(..)\0\0Exif", content, re.DOTALL)
    assert item
    table, changed = content.index(b"iloc") + 4, bytearray(content)
    (offset, length), base = divmod(content[table + 4], 16), content[table + 5] >> 4
    head = 6 if content[table] else 4
    size = head + base + 2 + offset + length
    entries = range(table + 8, table + 8 + size * int.from_bytes(content[table + 6 : table + 8]), size)
    at = next(each for each in entries if content[each : each + 2] == item[1])
    body = bytes(4) + block
    extent = b"\0\1" + (len(content) + 8).to_bytes(offset) + len(body).to_bytes(length)
    changed[at + head : at + size] = bytes(base) + extent
    return changed + boxed(b"mdat", body)


def is_cut_off(content: bytes) -> bool:
    """Tell whether a box of pixels ends beyond the file. A HEIC has the same boxes."""
    return any(box.name == b"mdat" and box.end > len(content) for box in boxes_in(content))


def _movie(content: bytes) -> tuple[int, int]:
    """Return the bounds of the box that describes the tracks."""
    return next(((box.start, box.end) for box in boxes_in(content) if box.name == b"moov"), (0, 0))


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
