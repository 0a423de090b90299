"""Puts what OpenImageIO leaves out into a file that it has just written.

Of XMP it writes only the fields that it knows, or none. The source's own packet takes that one's place.
"""

import os
import struct
import zlib
from pathlib import Path
from typing import BinaryIO

from d4r.media.metadata import PNG_HEAD, TIFF_XMP, Metadata

_JPEG_XMP = b"http://ns.adobe.com/xap/1.0/\0"
LONGEST_JPEG_XMP = 0xFFFF - 2 - len(_JPEG_XMP)
_WEBP_HAS_ALPHA, _WEBP_HAS_XMP = 0x10, 0x04
_BLOCK = 1 << 20


def amend(path: Path, metadata: Metadata, form: str, size: tuple[int, int]) -> None:
    xmp = metadata.xmp or b""
    with path.open("r+b") as file:
        if form == "png":
            _splice(file, PNG_HEAD, PNG_HEAD, metadata.png_colour + (xmp and _png_xmp(xmp)))
        elif form == "jpeg" and 0 < len(xmp) <= LONGEST_JPEG_XMP:
            _into_jpeg(file, xmp)
        elif form == "webp" and xmp:
            _into_webp(file, xmp, size)
        elif form == "tiff" and xmp:
            _into_tiff(file, xmp)


def _splice(file: BinaryIO, start: int, stop: int, content: bytes) -> None:
    """Replace a range of bytes with at least as many."""
    growth = len(content) - (stop - start)
    for first in reversed(range(stop, file.seek(0, os.SEEK_END), _BLOCK)) if growth else ():
        file.seek(first)
        block = file.read(_BLOCK)
        file.seek(first + growth)
        file.write(block)
    file.seek(start)
    file.write(content)


def _png_xmp(xmp: bytes) -> bytes:
    body = b"iTXtXML:com.adobe.xmp" + bytes(5) + xmp
    return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))


def _into_jpeg(file: BinaryIO, xmp: bytes) -> None:
    """The packet follows the JFIF and EXIF segments. XML may end in spaces, so it never has to shrink."""
    start, body = 2, _JPEG_XMP + xmp
    while True:
        file.seek(start)
        marker, length = struct.unpack(">HH", file.read(4))
        is_xmp = file.read(len(_JPEG_XMP)) == _JPEG_XMP
        if is_xmp or marker not in (0xFFE0, 0xFFE1):
            break
        start += 2 + length
    body = body.ljust(length - 2) if is_xmp else body
    _splice(file, start, start + (2 + length) * is_xmp, struct.pack(">HH", 0xFFE1, len(body) + 2) + body)


def _riff_chunk(name: bytes, body: bytes) -> bytes:
    return name + struct.pack("<I", len(body)) + body + bytes(len(body) % 2)


def _into_webp(file: BinaryIO, xmp: bytes, size: tuple[int, int]) -> None:
    """Only the extended layout, which starts with a VP8X chunk, can hold XMP."""
    head = file.read(25)
    if head[12:16] == b"VP8X":
        _splice(file, 20, 21, bytes([head[20] | _WEBP_HAS_XMP]))
    else:
        has_alpha = head[12:16] == b"VP8L" and bool(head[24] & 0x10)  # Bit 28 after its signature.
        flags = (_WEBP_HAS_XMP | _WEBP_HAS_ALPHA * has_alpha).to_bytes(4, "little")
        lengths = b"".join((each - 1).to_bytes(3, "little") for each in size)
        _splice(file, 12, 12, _riff_chunk(b"VP8X", flags + lengths))
    file.seek(0, os.SEEK_END)
    file.write(_riff_chunk(b"XMP ", xmp))
    _splice(file, 4, 8, struct.pack("<I", file.tell() - 8))


def _into_tiff(file: BinaryIO, xmp: bytes) -> None:
    """The packet goes at the end, with a new directory that lists it."""
    head = file.read(4)
    order, is_big = "<" if head[:2] == b"II" else ">", b"+" in head
    count, offset = (struct.Struct(order + each) for each in ("QQ" if is_big else "HI"))
    entry = struct.Struct(order + ("HHQ8s" if is_big else "HHI4s"))  # Tag, type, count and value or offset.
    file.seek(offset.size)
    file.seek(*offset.unpack(file.read(offset.size)))
    listed = file.read(count.unpack(file.read(count.size))[0] * entry.size)
    entries = {each[0]: each for each in entry.iter_unpack(listed)}

    xmp = xmp.ljust(offset.size + 1)  # A shorter packet would have to stand in its entry.
    end = file.seek(0, os.SEEK_END)
    entries[TIFF_XMP] = (TIFF_XMP, 1, len(xmp), offset.pack(end + end % 2))
    file.write(bytes(end % 2) + xmp + bytes(len(xmp) % 2))
    directory = file.tell()
    file.write(count.pack(len(entries)))
    file.write(b"".join(entry.pack(*each) for each in sorted(entries.values())) + offset.pack(0))
    _splice(file, offset.size, 2 * offset.size, offset.pack(directory))
