"""PNG's chunks of metadata, and its animations."""

import os
import re
import struct
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from fractions import Fraction
from typing import BinaryIO

from d4r.media.pictures.bitmap import Bitmap
from d4r.media.pictures.metadata import INCHES_A_METRE, Density, Metadata, Unpacking, decoded, exif_block
from d4r.media.pictures.streaming import encode

SIGNATURE = b"\x89PNG\r\n\x1a\n"
_COLOUR = (b"gAMA", b"cHRM", b"sRGB", b"cICP", b"mDCV", b"cLLI")
_TEXT = (b"tEXt", b"zTXt", b"iTXt")
_XMP = "XML:com.adobe.xmp"
_RAW = "Raw profile type "
"""ImageMagick and ExifTool keep other formats' blocks under such keys, in hexadecimal."""


def _chunks(file: BinaryIO, *, with_pixels: bool = False) -> Iterator[tuple[bytes, bytes]]:
    """Metadata may follow the pixels."""
    end, at = file.seek(0, os.SEEK_END), len(SIGNATURE)
    while at + 12 <= end:
        file.seek(at)
        length, name = struct.unpack(">I4s", file.read(8))
        at += 12 + length
        if name == b"IEND" or at > end:
            return
        if with_pixels or name not in (b"IDAT", b"fdAT"):
            yield name, file.read(length)


def _inflated(body: bytes, unpacking: Unpacking) -> bytes:
    return unpacking(lambda most: zlib.decompressobj().decompress(body, most))


def _text(name: bytes, body: bytes, unpacking: Unpacking) -> tuple[str, bytes]:
    key, _, value = body.partition(b"\0")
    is_packed = name == b"zTXt" or (name == b"iTXt" and value[:1] != b"\0")
    value = value[2:].split(b"\0", 2)[-1] if name == b"iTXt" else value[is_packed:]
    return key.decode("latin-1"), _inflated(value, unpacking) if is_packed else value


def read_metadata(file: BinaryIO) -> Metadata:
    text, kept, blocks, density = dict[str, str](), [], dict[str, bytes](), None
    unpacking = Unpacking()
    for name, body in _chunks(file):
        with suppress(zlib.error, struct.error, ValueError):  # Viewers pass over a damaged chunk too.
            key, value = _text(name, body, unpacking) if name in _TEXT else ("", b"")
            if key == _XMP:
                blocks["xmp"] = value
            elif re.fullmatch(f"{_RAW}(exif|APP1|iptc|8bim|xmp)", key):
                blocks.setdefault(key[len(_RAW) :], bytes.fromhex(value.split(None, 2)[-1].decode()))
            elif name == b"eXIf":
                blocks["exif"] = body
            elif name == b"iCCP":
                blocks["icc"] = _inflated(body.partition(b"\0")[2][1:], unpacking)
            elif name == b"pHYs":
                x, y, has_unit = struct.unpack(">II?", body)
                inches = INCHES_A_METRE if has_unit else 1
                density = Density(_dots(x, inches), _dots(y, inches), has_unit) if x and y else None
            elif name in _COLOUR or (name.isalpha() and name[:1].islower() and name[3:].islower()):
                kept.append((name, body))
                text |= {key: decoded(value)} if key else {}
    iptc = blocks.get("iptc", b"")
    return Metadata(
        profile=blocks.get("icc"),
        exif=exif_block(blocks.get("exif") or blocks.get("APP1", b"")),
        xmp=blocks.get("xmp", b""),
        iptc=b"" if iptc.startswith(b"8BIM") else iptc,
        text=text,
        density=density,
        png_chunks=tuple(kept),
    ).with_resources(blocks.get("8bim") or iptc)


def _dots(count: int, inches: float) -> float:
    """A whole number of dots an inch is stored rounded to dots a metre."""
    whole = round(count / inches)
    return whole if round(whole * inches) == count else count / inches


def _chunk(name: bytes, body: bytes) -> bytes:
    return struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))


def is_deep(head: bytes) -> bool:
    return head[24:25] == b"\x10"


def stills(file: BinaryIO) -> list[tuple[bytes, bytes]]:
    """Return each frame's control chunk, and a PNG of that frame alone. The animation has no palette."""
    header, key, frames = b"", b"", list[tuple[bytes, list[bytes]]]()
    for name, body in _chunks(file, with_pixels=True):
        if name == b"IHDR":
            header = body
        elif name == b"tRNS":
            key = _chunk(name, body)
        elif name == b"fcTL":
            frames.append((body[:26].ljust(26, b"\0"), []))
        elif name in (b"IDAT", b"fdAT") and frames:
            frames[-1][1].append(_chunk(b"IDAT", body[4 * (name == b"fdAT") :]))
    end = _chunk(b"IEND", b"")
    return [
        (control, b"".join([SIGNATURE, _chunk(b"IHDR", control[4:12] + header[8:]), key, *pixels, end]))
        for control, pixels in frames
    ]


def _metadata_chunks(metadata: Metadata) -> Iterator[tuple[bytes, bytes]]:
    from PIL.PngImagePlugin import PngInfo

    if metadata.profile:
        yield b"iCCP", b"ICC profile\0\0" + zlib.compress(metadata.profile)
    if metadata.exif:
        yield b"eXIf", metadata.exif
    if density := metadata.density:
        factor = INCHES_A_METRE if density.is_per_inch else 1000
        x, y = (min(round(each * factor), (1 << 31) - 1) for each in density[:2])
        yield b"pHYs", struct.pack(">II?", x, y, density.is_per_inch)
    if packet := metadata.whole_xmp:
        yield b"iTXt", _XMP.encode() + bytes(5) + packet
    yield from metadata.png_chunks
    text = PngInfo()
    if resources := metadata.resources:
        text.add_text(f"{_RAW}iptc", f"\niptc\n{len(resources):8}\n{resources.hex(chr(10), -36)}\n", zip=True)
    for key, value in () if metadata.png_chunks else metadata.text.items():
        text.add_text(key.encode("latin-1", "replace")[:79], value)
    yield from (each[:2] for each in text.chunks)


class _Stream:
    """Takes the encoder's file for each frame, and writes their pixels as one PNG."""

    def __init__(self, file: BinaryIO, chunks: bytes) -> None:
        self._file, self._chunks, self._pending, self._number = file, chunks, bytearray(), 0
        self._is_first, self._control = True, b""

    def add(self, frame: Bitmap, sample: str, control: bytes) -> None:
        self._control = control
        encode(frame, sample, "pngsave", self._take, bitdepth=8 if sample == "uint8" else 16, filter="up")
        self._is_first = False

    def _numbered(self, name: bytes, body: bytes) -> None:
        self._file.write(_chunk(name, self._number.to_bytes(4) + body))
        self._number += 1

    def _take(self, piece: bytes) -> None:
        pending = self._pending
        pending += piece
        if pending.startswith(SIGNATURE):
            del pending[: len(SIGNATURE)]
        while len(pending) >= (end := 12 + int.from_bytes(pending[:4])):
            name = bytes(pending[4:8])
            if name == b"IHDR" and self._is_first:
                self._file.write(SIGNATURE + pending[:end] + self._chunks)
            if name == b"IHDR" and self._control:
                self._numbered(b"fcTL", self._control)
            if name == b"IDAT" and self._is_first:
                self._file.write(pending[:end])
            elif name == b"IDAT":
                self._numbered(b"fdAT", bytes(pending[8 : end - 4]))
            del pending[:end]


def write(file: BinaryIO, frames: Sequence[Bitmap], sample: str) -> None:
    metadata, is_animated = frames[0].metadata, len(frames) > 1
    chunks = b"".join(_chunk(*each) for each in _metadata_chunks(metadata))
    stream = _Stream(
        file, chunks + _chunk(b"acTL", struct.pack(">II", len(frames), metadata.plays)) * is_animated
    )
    for frame in frames:
        seconds = min((frame.milliseconds or 0) / 1000, 0xFFFF)
        delay = Fraction(seconds).limit_denominator(int(0xFFFF / max(seconds, 1)))
        control = struct.pack(">II8xHH2x", *frame.size, delay.numerator, delay.denominator)
        stream.add(frame, sample, control * is_animated)
    file.write(_chunk(b"IEND", b""))
