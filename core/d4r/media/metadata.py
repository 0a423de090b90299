"""What a picture's file says besides its pixels, and how much of that still holds for a result."""

import os
import re
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

_OF_THE_FILE = re.compile(
    r"(oiio|tiff|jpeg|jpegxl|png|openexr|webp|bmp|gif|targa|dpx|pnm|hdr|ICCProfile):.*|thumbnail.*|"
    r"compression|planarconfig|textureformat|wrapmodes|FramesPerSecond|Orientation|CICP|"
    r"(Exif:)?(Image(Width|Length|Height)|Pixel.Dimension|YCbCr.*|Subject(Area|Location))",
    re.IGNORECASE,
)
"""OpenImageIO's attributes for how the pixels were stored, or for where things lay among them."""
_XMP_ORIENTATION = re.compile(rb"""(tiff:Orientation\s*(?:=\s*["']|>)\s*)[2-8]""")
_PROFILE_SPACES = {1: b"GRAY", 3: b"RGB "}
_PNG_COLOUR = (b"gAMA", b"cHRM", b"sRGB", b"cICP", b"mDCV", b"cLLI")
_PNG_HEAD = 33
"""Bytes of the signature and the first chunk."""
_BLOCK = 1 << 20
_PILLOW_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF")


@dataclass(frozen=True)
class Metadata:
    attributes: dict[str, tuple[Any, Any]] = field(default_factory=dict)
    """Types and values, by OpenImageIO's names."""
    profile: bytes | None = None
    """ICC."""
    xmp: bytes | None = None
    png_colour: bytes = b""
    """A PNG's chunks that say what its colours mean."""


@contextmanager
def through_pillow(path: Path) -> Iterator[Any]:
    """Its pixels are not decoded until they are asked for. We have our own limit on their number."""
    from PIL import Image

    Image.MAX_IMAGE_PIXELS = None
    with Image.open(path, formats=_PILLOW_FORMATS) as image:
        yield image


def read_metadata(path: Path, spec: Any, form: str, *, is_transposed: bool) -> Metadata:
    """For the upright picture."""
    attributes = {}
    for each in spec.extra_attribs:
        with suppress(UnicodeDecodeError):
            if not _OF_THE_FILE.fullmatch(each.name) and each.value is not None:
                attributes[each.name] = (each.type, each.value)
    if is_transposed and {"XResolution", "YResolution"} <= attributes.keys():
        attributes |= {"XResolution": attributes["YResolution"], "YResolution": attributes["XResolution"]}
        attributes.pop("PixelAspectRatio", None)
    _, profile = attributes.pop("ICCProfile", (None, None))
    xmp = None
    with suppress(Exception), through_pillow(path) as image:  # OpenImageIO keeps only the XMP that it knows.
        xmp = _XMP_ORIENTATION.sub(rb"\g<1>1", image.info.get("xmp") or b"")
    chunks = b"".join(_png_colour_chunks(path)) if form == "png" else b""
    return Metadata(attributes, None if profile is None else bytes(profile), xmp or None, chunks)


def _png_colour_chunks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        file.seek(_PNG_HEAD)
        while len(head := file.read(8)) == 8 and head[4:] != b"IDAT":
            length = int.from_bytes(head[:4]) + 4
            if head[4:] in _PNG_COLOUR and length < 64:
                yield head + file.read(length)
            else:
                file.seek(length, os.SEEK_CUR)


def describe(spec: Any, metadata: Metadata, form: str, channels: int) -> None:
    """Put it into the description of a file that is to be written."""
    for name, (kind, value) in metadata.attributes.items():
        spec.attribute(name, kind, value)
    if metadata.profile and metadata.profile[16:20] == _PROFILE_SPACES[channels]:
        spec.attribute(
            "ICCProfile", f"uint8[{len(metadata.profile)}]", np.frombuffer(metadata.profile, np.uint8)
        )
    if form == "png":
        spec["oiio:ColorSpace"] = "unknown"  # Or it would claim sRGB, even beside a profile.


def add_the_rest(path: Path, metadata: Metadata, form: str) -> None:
    """Put what OpenImageIO leaves out into the file that it wrote."""
    if form == "webp" and metadata.xmp:
        _append_to_webp(path, metadata.xmp)
    if form == "png" and (chunks := metadata.png_colour + _png_xmp(metadata.xmp)):
        _insert(path, _PNG_HEAD, chunks)


def _png_xmp(xmp: bytes | None) -> bytes:
    body = b"iTXtXML:com.adobe.xmp" + bytes(5) + (xmp or b"")
    return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body)) if xmp else b""


def _insert(path: Path, place: int, content: bytes) -> None:
    with path.open("r+b") as file:
        for start in reversed(range(place, path.stat().st_size, _BLOCK)):
            file.seek(start)
            block = file.read(_BLOCK)
            file.seek(start + len(content))
            file.write(block)
        file.seek(place)
        file.write(content)


def _append_to_webp(path: Path, xmp: bytes) -> None:
    """Only the extended layout, which any EXIF or profile brings about, can hold it."""
    with path.open("r+b") as file:
        head = bytearray(file.read(21))
        if head[12:16] == b"VP8X":
            file.seek(0, os.SEEK_END)
            file.write(b"XMP " + struct.pack("<I", len(xmp)) + xmp + bytes(len(xmp) % 2))
            head[4:8], head[20] = struct.pack("<I", file.tell() - 8), head[20] | 0x04
            file.seek(0)
            file.write(head)
