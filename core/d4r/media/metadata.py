"""What a picture's file says besides its pixels, and how much of that still holds for a result."""

import os
import re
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
PNG_HEAD = 33
"""The signature and the first chunk take this many bytes."""
TIFF_XMP = 700
_PILLOW_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF")


@dataclass(frozen=True)
class Metadata:
    attributes: dict[str, tuple[Any, Any]] = field(default_factory=dict)
    """Types and values, by OpenImageIO's names."""
    profile: bytes | None = None
    """The ICC profile."""
    xmp: bytes | None = None
    png_colour: bytes = b""
    """A PNG's chunks that say what its colours mean."""


@contextmanager
def through_pillow(path: Path) -> Iterator[Any]:
    """Open a file without decoding it. Pillow's limit on pixels is lifted, since we have our own."""
    from PIL import Image

    Image.MAX_IMAGE_PIXELS = None
    with Image.open(path, formats=_PILLOW_FORMATS) as image:
        yield image


def read_metadata(path: Path, spec: Any, form: str, *, is_transposed: bool) -> Metadata:
    """Read the metadata, and adjust it to the upright picture."""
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
    with suppress(Exception):  # OpenImageIO keeps only the XMP that it knows.
        xmp = _XMP_ORIENTATION.sub(rb"\g<1>1", _tiff_xmp(path) if form == "tiff" else _xmp(path))
    chunks = b"".join(_png_colour_chunks(path)) if form == "png" else b""
    return Metadata(attributes, None if profile is None else bytes(profile), xmp or None, chunks)


def _xmp(path: Path) -> bytes:
    with through_pillow(path) as image:
        return bytes(image.info.get("xmp", b""))


def _tiff_xmp(path: Path) -> bytes:
    """Read XMP from the directory alone, since Pillow does not open a TIFF of floats."""
    from PIL.TiffImagePlugin import ImageFileDirectory_v2

    with path.open("rb") as file:
        head = file.read(16)
        directory = ImageFileDirectory_v2(head if b"+" in head[:4] else head[:8])
        file.seek(directory.next)
        directory.load(file)
    found = directory.get(TIFF_XMP, b"")
    return bytes(found[0] if isinstance(found, tuple) else found)


def _png_colour_chunks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        file.seek(PNG_HEAD)
        while len(head := file.read(8)) == 8 and head[4:] != b"IDAT":
            length = int.from_bytes(head[:4]) + 4
            if head[4:] in _PNG_COLOUR and length < 64:
                yield head + file.read(length)
            else:
                file.seek(length, os.SEEK_CUR)


def describe(spec: Any, metadata: Metadata, form: str, channels: int) -> None:
    """Put metadata into the description of a file that is to be written."""
    for name, (kind, value) in metadata.attributes.items():
        spec.attribute(name, kind, value)
    if metadata.profile and metadata.profile[16:20] == _PROFILE_SPACES[channels]:
        spec.attribute(
            "ICCProfile", f"uint8[{len(metadata.profile)}]", np.frombuffer(metadata.profile, np.uint8)
        )
    if form == "png":
        spec["oiio:ColorSpace"] = "unknown"  # Otherwise the file would claim sRGB, even beside a profile.
