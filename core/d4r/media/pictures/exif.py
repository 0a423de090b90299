"""TIFF directories, of which an EXIF block is made.

Values stay the bytes that they were, and nothing in a block ever moves: maker notes point into it, and
libraries that rebuild a block break them, drop unknown tags, or recode text.
"""

import struct
from collections.abc import Iterator, Mapping
from contextlib import suppress
from fractions import Fraction
from mmap import mmap
from typing import NamedTuple

ORIENTATION, EXIF, GPS, INTEROP, USER_COMMENT = 274, 34665, 34853, 40965, 37510
X_RESOLUTION, Y_RESOLUTION, RESOLUTION_UNIT = 282, 283, 296
IPTC = 33723
TRANSPOSING = range(5, 9)
"""These orientations swap the width and the height."""
ASCII, SHORT, LONG, RATIONAL, UNDEFINED = 2, 3, 4, 5, 7
_UNITS = dict(enumerate((1, 1, 2, 4, 8, 1, 1, 2, 4, 8, 4, 8, 4), 1)) | {16: 8, 17: 8, 18: 8}
_EMPTY = b"II*\0\x08\0\0\0" + bytes(6)


class Entry(NamedTuple):
    kind: int
    value: bytes
    place: int = 0
    """Where the value lies in the block that it was read from."""

    @property
    def length(self) -> int:
        return len(self.value) // _UNITS[self.kind]


class Layout(NamedTuple):
    """The byte order, as `struct` spells it, and whether offsets have 64 bits."""

    order: str = "<"
    is_big: bool = False

    @staticmethod
    def of(block: bytes | bytearray | mmap) -> "Layout":
        return Layout("<" if block[:2] == b"II" else ">", b"+" in block[2:4])

    @property
    def structs(self) -> tuple[struct.Struct, ...]:
        """A count of entries, an entry up to its value, and an offset."""
        codes = ("Q", "HHQ", "Q") if self.is_big else ("H", "HHI", "I")
        return tuple(struct.Struct(self.order + each) for each in codes)

    def number(self, value: bytes) -> int:
        return int.from_bytes(value, "little" if self.order == "<" else "big")

    def pointer(self, offset: int) -> Entry:
        return Entry(16 if self.is_big else LONG, self.structs[2].pack(offset))

    def rational(self, value: float) -> bytes:
        near = Fraction(min(value, 4e9)).limit_denominator(max(1, min(10_000, int(4e9 / max(value, 1)))))
        return struct.pack(self.order + "2I", near.numerator, near.denominator)

    def packed(self, entries: Mapping[int, Entry], start: int) -> bytes:
        """Return a directory and its values, to lie at an even offset."""
        count, head, offset = self.structs
        table, values = count.pack(len(entries)), b""
        end = start + count.size + len(entries) * (head.size + offset.size) + offset.size
        for tag, entry in sorted(entries.items()):
            table += head.pack(tag, entry.kind, entry.length)
            if len(entry.value) <= offset.size:
                table += entry.value.ljust(offset.size, b"\0")
            elif entry.place:
                table += offset.pack(entry.place)
            else:
                table += offset.pack(end + len(values))
                values += entry.value + bytes(len(entry.value) % 2)
        return table + offset.pack(0) + values


class Directory(NamedTuple):
    entries: dict[int, Entry]
    link: int = 0
    """Where the offset of the next directory lies."""


def directory(block: bytes | bytearray | mmap, start: int) -> Directory:
    """Damaged entries are left out."""
    count, head, offset = Layout.of(block).structs
    entries, at = {}, start + count.size
    with suppress(struct.error, OverflowError):
        for _ in range(count.unpack_from(block, start)[0] if start else 0):
            tag, kind, length = head.unpack_from(block, at)
            size, place = length * _UNITS.get(kind, 0), at + head.size
            place = place if size <= offset.size else offset.unpack_from(block, place)[0]
            if 0 < size <= len(block) - place:
                entries[tag] = Entry(kind, bytes(block[place : place + size]), place)
            at += head.size + offset.size
    return Directory(entries, at)


def chain(block: bytes | bytearray | mmap) -> Iterator[Directory]:
    """Yield a TIFF's pages, or an EXIF block's picture and then its thumbnail."""
    layout, seen = Layout.of(block), {0}
    link = size = layout.structs[2].size
    while (start := layout.number(bytes(block[link : link + size]))) not in seen and start < len(block):
        seen.add(start)
        yield (found := directory(block, start))
        link = found.link


def main_entries(block: bytes | bytearray) -> dict[int, Entry]:
    return next(chain(block), Directory({})).entries


def below(block: bytes | bytearray | mmap, entries: Mapping[int, Entry], tag: int) -> dict[int, Entry]:
    return directory(block, Layout.of(block).number(entries[tag].value)).entries if tag in entries else {}


def moved(
    block: bytes | mmap, entries: Mapping[int, Entry], layout: Layout, start: int
) -> tuple[dict[int, Entry], bytes]:
    """Copy the directories below these entries to an offset. Return the new entries, and the copies."""
    kept, content = {tag: each._replace(place=0) for tag, each in entries.items()}, b""
    for tag in sorted(kept.keys() & {EXIF, GPS, INTEROP}):
        allowed = {INTEROP} if tag == EXIF else set()
        inner = below(block, entries, tag)
        inner = {key: inner[key] for key in inner.keys() - ({EXIF, GPS, INTEROP} - allowed)}
        inner, copies = moved(block, inner, layout, start + len(content))
        content += copies
        kept[tag] = layout.pointer(start + len(content))
        content += layout.packed(inner, start + len(content))
    return kept, content


def block_of(file: mmap, entries: Mapping[int, Entry]) -> bytes:
    """Make an EXIF block of some entries of a TIFF's page."""
    layout = Layout(Layout.of(file).order)
    kept, content = moved(file, entries, layout, 8)
    head = (b"II*\0" if layout.order == "<" else b"MM\0*") + layout.pointer(8 + len(content)).value
    return head + content + layout.packed(kept, 8 + len(content))


def with_entries(block: bytes, main: Mapping[int, Entry], inner: Mapping[int, Entry] = {}) -> bytes:
    """Set entries of the main and the EXIF directory, by appending new directories."""
    if not (main or inner):
        return block
    block = (block or _EMPTY) + bytes(len(block) % 2)
    layout, entries = Layout.of(block), main_entries(block)
    if inner:
        pointer = layout.pointer(len(block))
        block += layout.packed(below(block, entries, EXIF) | dict(inner), len(block))
        entries[EXIF] = pointer
    entries |= main
    return block[:4] + layout.pointer(len(block)).value + block[8:] + layout.packed(entries, len(block))


def without(block: bytes, tag: int) -> bytes:
    """Take an entry out of the main directory, which shrinks where it lies."""
    layout, content = Layout.of(block), bytearray(block)
    start = layout.number(block[4:8])
    count = layout.number(block[start : start + 2])
    for at in range(start + 2, start + 2 + 12 * count, 12) if tag in main_entries(block) else ():
        if layout.number(block[at : at + 2]) == tag:
            rest = block[at + 12 : start + 6 + 12 * count]
            content[at : at + len(rest)] = rest
            struct.pack_into(layout.order + "H", content, start, count - 1)
            break
    return bytes(content)


def orientation(block: bytes) -> int:
    found = main_entries(block).get(ORIENTATION)
    return Layout.of(block).number(found.value) if found else 1


def resolution(block: bytes) -> tuple[float, float, int] | None:
    """Return the pixels in a unit across and down, and the unit's code."""
    layout, entries = Layout.of(block), main_entries(block)
    with suppress(KeyError, ZeroDivisionError):
        across, down = (entries[tag].value for tag in (X_RESOLUTION, Y_RESOLUTION))
        x, y = (layout.number(each[:4]) / layout.number(each[4:8]) for each in (across, down))
        return x, y, layout.number(entries[RESOLUTION_UNIT].value) if RESOLUTION_UNIT in entries else 2
    return None


def rewritten(block: bytes, size: tuple[int, int], density: tuple[float, float] | None) -> bytes:
    """Describe an upright picture of this size, with no thumbnail. `density` is in the block's own unit."""
    layout, content, pages = Layout.of(block), bytearray(block), list(chain(block))
    if not pages:
        return b""
    main = pages[0].entries
    inner = below(block, main, EXIF)
    for entries, numbers in (
        (main, {ORIENTATION: 1, 256: size[0], 257: size[1]}),
        (inner, {40962: size[0], 40963: size[1]}),
    ):
        for tag in numbers.keys() & entries.keys():
            if (entry := entries[tag]).kind in (SHORT, LONG) and entry.length == 1:
                kind, code = (LONG, "I") if numbers[tag] > 0xFFFF or entry.kind == LONG else (SHORT, "H2x")
                struct.pack_into(f"{layout.order}HI{code}", content, entry.place - 6, kind, 1, numbers[tag])
    for tag, value in zip((X_RESOLUTION, Y_RESOLUTION), density or (), strict=False):
        if main[tag].kind == RATIONAL:
            content[main[tag].place : main[tag].place + 8] = layout.rational(value)
    if pages[1:]:
        content[pages[0].link : pages[0].link + 4] = bytes(4)
        if {513, 514} <= (thumbnail := pages[1].entries).keys():
            start, length = (layout.number(thumbnail[tag].value) for tag in (513, 514))
            if content[start : start + 2] == b"\xff\xd8":
                content[start : start + length] = bytes(length if start + length + 1 < len(content) else 0)
    return bytes(content)
