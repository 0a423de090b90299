"""JPEG's segments of metadata."""

import hashlib
import io
import os
import struct
from collections.abc import Iterator
from typing import BinaryIO

from d4r.media.pictures import xmp
from d4r.media.pictures.bitmap import Bitmap
from d4r.media.pictures.metadata import COMMENT, Density, Metadata, decoded, exif_block
from d4r.media.pictures.streaming import encode

SIGNATURE = b"\xff\xd8\xff"
END = b"\xff\xd9"
_JFIF, _EXIF, _ICC = (0xE0, b"JFIF\0"), (0xE1, b"Exif\0\0"), (0xE2, b"ICC_PROFILE\0")
_XMP = (0xE1, b"http://ns.adobe.com/xap/1.0/\0")
_EXTENSION = (0xE1, b"http://ns.adobe.com/xmp/extension/\0")
_PHOTOSHOP, _COMMENT = (0xED, b"Photoshop 3.0\0"), (0xFE, b"")
_LONGEST = 0xFFFF - 2
_PIECE = 65_400


def _segments(file: BinaryIO) -> Iterator[tuple[int, bytes]]:
    """Yield what precedes the pixels. Stray bytes between the segments are passed over."""
    file.seek(2)
    while len(marker := file.read(2)) == 2 and marker != b"\xff\xda":
        if marker[0] != 0xFF or marker[1] in (0, 0xFF):
            file.seek(-1, os.SEEK_CUR)
        else:
            yield marker[1], file.read(max(int.from_bytes(file.read(2)) - 2, 0))


def has_end(content: bytes) -> bool:
    """Tell whether the last marker follows the pixels. A thumbnail's does not count."""
    file = io.BytesIO(content)
    list(_segments(file))
    return content.find(END, file.tell()) >= 0


def read_metadata(file: BinaryIO) -> Metadata:
    segments = list(_segments(file))

    def bodies(marker: int, name: bytes) -> list[bytes]:
        return [body[len(name) :] for its, body in segments if its == marker and body.startswith(name)]

    density = None
    for body in bodies(*_JFIF)[:1]:
        unit, x, y = struct.unpack_from(">2xBHH", body.ljust(7, b"\0"))
        if x and y and (unit or x != y):
            inch = 2.54 if unit == 2 else 1
            density = Density(x * inch, y * inch, unit > 0)
    packet = next(iter(bodies(*_XMP)), b"")
    pieces = sorted(each for each in bodies(*_EXTENSION) if each[:32] in packet)
    extension = b"".join(each[40:] for each in pieces)
    if pieces and packet == xmp.pointing_to(pieces[0][:32]):
        packet, extension = extension, b""
    comment = b"\n".join(bodies(*_COMMENT))
    return Metadata(
        profile=b"".join(each[2:] for each in sorted(bodies(*_ICC))) or None,
        exif=exif_block(b"".join(bodies(*_EXIF))),
        xmp=packet,
        xmp_extension=extension,
        text={COMMENT: decoded(comment.rstrip(b"\0"))} if comment else {},
        comment=comment,
        density=density,
        is_lossy=True,
    ).with_resources(b"".join(bodies(*_PHOTOSHOP)))


def _pieces(block: bytes, length: int = _PIECE) -> list[bytes]:
    return [block[at : at + length] for at in range(0, len(block), length)]


def _metadata_segments(metadata: Metadata) -> Iterator[tuple[tuple[int, bytes], bytes]]:
    density = metadata.density or Density(1, 1, is_per_inch=False)
    factor = 1 if density.is_per_inch or density.across == density.down else 1000 / max(density[:2])
    x, y = (min(max(round(each * factor), 1), 0xFFFF) for each in density[:2])
    yield _JFIF, struct.pack(">BB?HH2x", 1, 2, density.is_per_inch, x, y)
    yield from ((_EXIF, each) for each in _pieces(metadata.exif, _LONGEST - len(_EXIF[1])))
    packet, extension = metadata.xmp, metadata.xmp_extension
    is_long = len(packet) > _LONGEST - len(_XMP[1])
    extension = metadata.whole_xmp if is_long else extension
    digest = hashlib.md5(extension, usedforsecurity=False).hexdigest().upper().encode()
    if packet:
        yield _XMP, xmp.pointing_to(digest) if is_long else xmp.renamed_extension(packet, digest)
    for number, piece in enumerate(_pieces(extension)):
        yield _EXTENSION, digest + struct.pack(">II", len(extension), number * _PIECE) + piece
    if len(profile := _pieces(metadata.profile or b"")) < 256:
        yield from ((_ICC, bytes((number, len(profile))) + each) for number, each in enumerate(profile, 1))
    yield from ((_PHOTOSHOP, each) for each in _pieces(metadata.resources))
    yield from ((_COMMENT, each) for each in _pieces(metadata.comment_bytes))


def write(file: BinaryIO, picture: Bitmap, quality: int) -> None:
    file.write(SIGNATURE[:2])
    for (marker, name), body in _metadata_segments(picture.metadata.with_text_folded(keeping=COMMENT)):
        file.write(struct.pack(">BBH", 0xFF, marker, 2 + len(name) + len(body)) + name + body)
    start = file.tell()

    def take(piece: bytes) -> None:
        """The encoder's own first marker and JFIF segment are there already."""
        if file.tell() == start:
            piece = piece[4 + int.from_bytes(piece[4:6]) if piece[3] == _JFIF[0] else 2 :]
        file.write(piece)

    encode(picture, "uint8", "jpegsave", take, Q=quality, subsample_mode="off")
