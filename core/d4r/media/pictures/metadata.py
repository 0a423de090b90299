"""What a picture's file says besides its pixels, as blocks, and how much of that still holds for a result."""

import re
import struct
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any, NamedTuple

from d4r.media.pictures import exif, xmp
from d4r.media.pictures.errors import TooLargeError

COMMENT = "Comment"
_PROMPT = "parameters"
_TEXT_TAGS = {"Description": 270, "Make": 271, "Model": 272, "Software": 305, "Author": 315}
_TEXT_TAGS |= {"ImageDescription": 270, "DateTime": 306, "Artist": 315, "Copyright": 33432}
_LONGEST_TAG = 16_000
"""A longer text goes into XMP, since a JPEG's EXIF must fit into 64 kB."""
_MOST_UNPACKED = 256 << 20
INCHES_A_METRE = 1 / 0.0254


class Resource(IntEnum):
    """Photoshop's resources that describe the pixels, or hold what other files have as blocks."""

    RESOLUTION, IPTC, OLD_THUMBNAIL, THUMBNAIL = 1005, 1028, 1033, 1036
    ICC, EXIF, MORE_EXIF, XMP = 1039, 1058, 1059, 1060


class Density(NamedTuple):
    across: float
    down: float
    is_per_inch: bool = True
    """Otherwise only the ratio means anything."""


@dataclass(frozen=True)
class Metadata:
    profile: bytes | None = None
    """The ICC profile."""
    exif: bytes = b""
    xmp: bytes = b""
    xmp_extension: bytes = b""
    """The second packet of a JPEG's long XMP."""
    iptc: bytes = b""
    photoshop: bytes = b""
    """Photoshop's resources besides IPTC, such as clipping paths."""
    text: Mapping[str, str] = field(default_factory=dict)
    comment: bytes = b""
    """A JPEG's or GIF's comment in its own encoding. `text` has it too."""
    density: Density | None = None
    png_chunks: tuple[tuple[bytes, bytes], ...] = ()
    """A PNG's own chunks of text and of colour, and any others that are safe to copy."""
    attributes: Mapping[str, tuple[Any, Any]] = field(default_factory=dict)
    """Types and values for an EXR, by OpenImageIO's names."""
    plays: int = 0
    """How often an animation is played; 0 is for ever."""
    is_lossy: bool = False
    bits: int = 0
    """The depth of a HEIC or an AVIF, whose samples are spread over 16 bits if it is above 8."""
    format: str = ""
    """The format that it came from, where that bears on a result's compression."""
    texture_format: str = ""
    """A DDS file's block compression, by Pillow's name."""
    has_mipmaps: bool = False

    def resized(self, before: tuple[int, int], after: tuple[int, int]) -> "Metadata":
        """The picture keeps its size in print."""
        return self._rewritten(after, (after[0] / before[0], after[1] / before[1]), is_transposed=False)

    def made_upright(self, size: tuple[int, int], orientation: int) -> "Metadata":
        """`size` is the upright picture's."""
        return self._rewritten(size, (1, 1), is_transposed=orientation in exif.TRANSPOSING)

    def _rewritten(
        self, size: tuple[int, int], ratios: tuple[float, float], *, is_transposed: bool
    ) -> "Metadata":
        def scaled(x: float, y: float, has_unit: bool) -> tuple[float, float]:
            x, y = (y, x) if is_transposed else (x, y)
            common = 1 if has_unit else min(ratios)
            return x * ratios[0] / common, y * ratios[1] / common

        own, density = exif.resolution(self.exif), self.density
        if own and min(own[:2]) > 0 and not (density and density.is_per_inch):
            inch = 2.54 if own[2] == 3 else 1
            density = Density(own[0] * inch, own[1] * inch, own[2] != 1)
        density = density and Density(*scaled(*density), density.is_per_inch)
        dots = density[:2] if density and density.is_per_inch else None
        return replace(
            self,
            exif=exif.rewritten(self.exif, size, own and scaled(own[0], own[1], own[2] != 1)),
            xmp=xmp.rewritten(self.xmp, size, dots),
            density=density,
        )

    @property
    def orientation(self) -> int:
        """XMP's counts only where EXIF has none."""
        has_own = exif.ORIENTATION in exif.main_entries(self.exif)
        return exif.orientation(self.exif) if has_own else xmp.orientation(self.xmp)

    @property
    def comment_bytes(self) -> bytes:
        return self.comment or self.text.get(COMMENT, "").encode()

    @property
    def whole_xmp(self) -> bytes:
        return xmp.merged(self.xmp, self.xmp_extension)

    @property
    def resources(self) -> bytes:
        """All of Photoshop's resources, with IPTC among them."""
        record = struct.pack(">4sH2xI", b"8BIM", Resource.IPTC, len(self.iptc)) + self.iptc
        return (record + bytes(len(record) % 2) if self.iptc else b"") + self.photoshop

    def with_resources(self, content: bytes) -> "Metadata":
        iptc, others = self.iptc, b""
        for kind, body, record in resources_in(content):
            if kind == Resource.IPTC:
                iptc = body
            elif kind not in list(Resource):
                others += record
        return replace(self, iptc=iptc, photoshop=others)

    def with_text_folded(self, keeping: str = "") -> "Metadata":
        """Move text to where formats other than PNG hold it: EXIF's own tags if they are free, else XMP."""
        entries = exif.main_entries(self.exif)
        main, inner, rest = dict[int, exif.Entry](), dict[int, exif.Entry](), {}
        has_comment = exif.USER_COMMENT in exif.below(self.exif, entries, exif.EXIF)
        for key, value in self.text.items():
            tag, is_short = _TEXT_TAGS.get(key), len(value) <= _LONGEST_TAG
            if tag and is_short and tag not in entries | main:
                main[tag] = exif.Entry(exif.ASCII, value.encode() + b"\0")
            elif key == _PROMPT and is_short and not has_comment:
                code = "utf-16-be" if self.exif.startswith(b"MM") else "utf-16-le"
                head, code = (b"ASCII\0\0\0", "ascii") if value.isascii() else (b"UNICODE\0", code)
                inner[exif.USER_COMMENT] = exif.Entry(exif.UNDEFINED, head + value.encode(code))
            elif key != keeping:
                rest[key] = value
        block = exif.with_entries(self.exif, main, inner)
        return replace(self, exif=block, xmp=xmp.with_text(self.xmp, rest))

    def in_exif_and_xmp(self) -> "Metadata":
        """This is for formats that have only those two blocks. IPTC goes under the tag that TIFF gives it."""
        folded = self._with_density_in_exif().with_text_folded()
        entries = {exif.IPTC: exif.Entry(exif.UNDEFINED, self.iptc)} if self.iptc else {}
        return replace(folded, exif=exif.with_entries(folded.exif, entries))

    def with_iptc_from_exif(self) -> "Metadata":
        found = exif.main_entries(self.exif).get(exif.IPTC)
        if self.iptc or not found:
            return self
        return replace(self, iptc=found.value, exif=exif.without(self.exif, exif.IPTC))

    def _with_density_in_exif(self) -> "Metadata":
        if not self.density or exif.resolution(self.exif):
            return self
        layout = exif.Layout.of(self.exif or b"II")
        unit = struct.pack(layout.order + "H", 1 + self.density.is_per_inch)
        entries = {
            exif.X_RESOLUTION: exif.Entry(exif.RATIONAL, layout.rational(self.density.across)),
            exif.Y_RESOLUTION: exif.Entry(exif.RATIONAL, layout.rational(self.density.down)),
            exif.RESOLUTION_UNIT: exif.Entry(exif.SHORT, unit),
        }
        return replace(self, exif=exif.with_entries(self.exif, entries))


class Unpacking:
    """Counts a file's compressed blocks as they are unpacked, since a few bytes can stand for gigabytes."""

    def __init__(self) -> None:
        self._room = _MOST_UNPACKED

    def __call__(self, unpack: Callable[[int], bytes]) -> bytes:
        """`unpack` may stop once it has so many bytes."""
        block = unpack(self._room + 1)
        self._room -= len(block)
        if self._room < 0:
            raise TooLargeError(
                f"its metadata unpacks to more than {_MOST_UNPACKED >> 20} MiB; save it again without that"
            )
        return block


def resources_in(content: bytes) -> Iterator[tuple[int, bytes, bytes]]:
    """Yield the number, the body and the whole record of each of Photoshop's resources."""
    at = 0
    while content[at : at + 4] == b"8BIM" and at + 12 <= len(content):
        kind, start = int.from_bytes(content[at + 4 : at + 6]), at + 12 + content[at + 6] // 2 * 2
        length = int.from_bytes(content[start - 4 : start])
        yield kind, content[start : start + length], content[at : start + length] + bytes(length % 2)
        at = start + length + length % 2


def exif_block(found: bytes) -> bytes:
    """Containers put up to ten bytes of their own in front of the block."""
    start = re.search(rb"II\*\0|MM\0\*", found[:20])
    return found[start.start() :] if start else b""


def decoded(text: bytes) -> str:
    """Files seldom say how their text is encoded. Latin-1 loses no byte."""
    try:
        return text.decode()
    except UnicodeDecodeError:
        return text.decode("latin-1")
