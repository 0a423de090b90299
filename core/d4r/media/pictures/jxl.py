"""JPEG XL's boxes of metadata."""

import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import BinaryIO, NamedTuple

from d4r.media.pictures.metadata import Metadata, exif_block

CODESTREAM, CONTAINER = b"\xff\x0a", b"\0\0\0\x0cJXL \r\n\x87\n"
_BRANDS = b"jxl \0\0\0\0jxl "


def _boxes(content: bytes) -> Iterator[tuple[bytes, bytes]]:
    at = 0
    while content.startswith(CONTAINER) and at + 8 <= len(content):
        (length, name), start = struct.unpack_from(">I4s", content, at), at + 8
        if length == 1:
            length, start = int.from_bytes(content[start : start + 8]), start + 8
        at = max(at + length, start) if length else len(content)
        yield name, content[start:at]


class _Bits:
    def __init__(self, content: bytes) -> None:
        self._rest = int.from_bytes(content, "little")

    def take(self, count: int = 1) -> int:
        self._rest, value = divmod(self._rest, 1 << count)
        return value

    def choice(self, *options: tuple[int, int]) -> int:
        """Two bits choose an offset, and how many further bits are added to it."""
        offset, count = options[self.take(2)]
        return offset + self.take(count)

    def skip_size(self) -> None:
        is_small, sides = self.take(), ((1, 9), (1, 13), (1, 18), (1, 30))
        for is_width in (False, True):
            if not (is_width and self.take(3)):
                self.take(5) if is_small else self.choice(*sides)

    def skip_depth(self) -> None:
        is_float = self.take()
        self.choice((0, 0), (0, 0), (0, 0), (0, 6))
        self.take(4 * is_float)


class _Traits(NamedTuple):
    is_lossy: bool = True
    is_animated: bool = False


def _traits(content: bytes) -> _Traits:
    """Lossy files are those in the XYB colour space. One with a preview is taken to be a lossy still."""
    parts = (body[4 * (name == b"jxlp") :] for name, body in _boxes(content) if name in (b"jxlc", b"jxlp"))
    codestream, is_animated = next(parts, content), False
    bits = _Bits(codestream[2:4096])
    bits.skip_size()
    if bits.take():
        return _Traits()
    if bits.take():
        bits.take(3)
        if bits.take():
            bits.skip_size()
        if bits.take():
            return _Traits()
        if is_animated := bool(bits.take()):  # The rate as a fraction, the plays, and a flag follow.
            bits.choice((0, 0), (0, 0), (0, 10), (0, 30))
            bits.choice((0, 0), (0, 0), (0, 8), (0, 10))
            bits.choice((0, 0), (0, 3), (0, 16), (0, 32))
            bits.take()
    bits.skip_depth()
    bits.take()
    for _ in range(bits.choice((0, 0), (1, 0), (2, 4), (1, 12))):
        if not bits.take():
            kind = bits.choice((0, 0), (1, 0), (2, 4), (18, 6))
            bits.skip_depth()
            bits.choice((0, 0), (3, 0), (4, 0), (1, 3))
            bits.take(8 * bits.choice((0, 0), (0, 4), (16, 5), (48, 10)))
            bits.take({0: 1, 2: 64}.get(kind, 0))
    return _Traits(bool(bits.take()), is_animated)


def is_animated(content: bytes) -> bool:
    return _traits(content).is_animated


def read_metadata(file: BinaryIO) -> Metadata:
    import brotli

    file.seek(0)
    content, boxes = file.read(), dict[bytes, bytes]()
    for name, body in _boxes(content):
        with suppress(brotli.error):
            name, body = (body[:4], brotli.decompress(body[4:])) if name == b"brob" else (name, body)
            boxes.setdefault(name, body)
    return Metadata(
        exif=exif_block(boxes.get(b"Exif", b"")),
        xmp=boxes.get(b"xml ", b""),
        format="jpegxl",
        is_lossy=b"jbrd" in boxes or _traits(content).is_lossy,
    ).with_iptc_from_exif()


def padded(encoded: bytes, length: int) -> bytes:
    """Return a file that is longer by an empty box."""
    boxed = CONTAINER + _box(b"ftyp", _BRANDS) + _box(b"jxlc", encoded)
    return (encoded if encoded.startswith(CONTAINER) else boxed) + _box(b"free", bytes(length))


def _box(name: bytes, body: bytes) -> bytes:
    return struct.pack(">I4s", 8 + len(body), name) + body


def contained(encoded: bytes, metadata: Metadata) -> Iterator[bytes]:
    """Yield the pieces of a file that has the metadata before the pixels."""
    metadata = metadata.in_exif_and_xmp()
    blocks = [(b"Exif", metadata.exif and bytes(4) + metadata.exif), (b"xml ", metadata.whole_xmp)]
    if not any(body for _, body in blocks):
        yield encoded
        return
    own = list(_boxes(encoded)) or [(b"jxlc", encoded)]
    levels = [each for each in own if each[0] == b"jxll"]
    pixels = [each for each in own if each[0] in (b"jxlc", b"jxlp")]
    yield CONTAINER
    for name, body in ((b"ftyp", _BRANDS), *levels, *blocks, *pixels):
        if body:
            yield _box(name, body)
