"""JPEG XL's boxes of metadata."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import BinaryIO, NamedTuple

from d4r.media.pictures.boxes import boxed, boxes_in
from d4r.media.pictures.metadata import Metadata, Unpacking, exif_block

CODESTREAM, CONTAINER = b"\xff\x0a", b"\0\0\0\x0cJXL \r\n\x87\n"
_BRANDS = b"jxl \0\0\0\0jxl "


def _boxes(content: bytes) -> Iterator[tuple[bytes, bytes]]:
    """A bare codestream has none."""
    for name, start, end in boxes_in(content) if content.startswith(CONTAINER) else ():
        yield name, content[start:end]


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
        is_small = self.take()
        for is_width in (False, True):
            if not (is_width and self.take(3)):
                self._skip_side(is_small)

    def _skip_side(self, is_small: int) -> None:
        if is_small:
            self.take(5)
        else:
            self.choice((1, 9), (1, 13), (1, 18), (1, 30))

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
    content, boxes, unpacking = file.read(), dict[bytes, bytes](), Unpacking()
    for name, body in _boxes(content):
        if name != b"brob":
            boxes.setdefault(name, body)
            continue
        with suppress(brotli.error):
            reader = brotli.Decompressor()
            block = unpacking(partial(reader.process, body[4:]))
            if reader.is_finished():
                boxes.setdefault(body[:4], block)
    return Metadata(
        exif=exif_block(boxes.get(b"Exif", b"")),
        xmp=boxes.get(b"xml ", b""),
        format="jpegxl",
        is_lossy=b"jbrd" in boxes or _traits(content).is_lossy,
    ).with_iptc_from_exif()


def padded(encoded: bytes, length: int) -> bytes:
    """Return a file that is longer by an empty box."""
    wrapped = CONTAINER + boxed(b"ftyp", _BRANDS) + boxed(b"jxlc", encoded)
    return (encoded if encoded.startswith(CONTAINER) else wrapped) + boxed(b"free", bytes(length))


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
            yield boxed(name, body)
