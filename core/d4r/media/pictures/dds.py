"""DDS textures: Pillow codes one surface, and a file may have mipmaps and the six faces of a cube."""

import io
import struct
from collections.abc import Sequence
from dataclasses import replace
from typing import BinaryIO

from d4r.media.pictures.bitmap import Bitmap
from d4r.media.pictures.metadata import Metadata
from d4r.media.pictures.pillow import image_of

SIGNATURE = b"DDS "
_FLAGS, _LEVELS, _CAPS, _CUBE_CAPS = 8, 28, 108, 112
_CUBE, _FACES = 0xFE00, 6
_SAME = {"BC1": "DXT1", "BC2": "DXT3", "BC3": "DXT5"}
_WRITTEN_AS = {"": "", "DXT1": "DXT1", "BC4": "DXT1", "BC5": "BC5", "DXT3": "DXT3"}


def written_as(packing: str) -> str:
    """Return the nearest block compression that Pillow can write."""
    return _WRITTEN_AS.get(packing, "DXT5")


def _word(content: bytes | memoryview, at: int) -> int:
    return int.from_bytes(content[at : at + 4], "little")


def _header_length(content: bytes | memoryview) -> int:
    return 148 if bytes(content[84:88]) == b"DX10" else 128


def faces(content: bytes) -> list[bytes]:
    """Return a file for each face of a cube, or the file itself."""
    if _word(content, _CUBE_CAPS) & _CUBE != _CUBE:
        return [content]
    start = _header_length(content)
    length = (len(content) - start) // _FACES
    return [content[:start] + content[start + at * length :][:length] for at in range(_FACES)]


def described(metadata: Metadata, content: bytes, packing: str | None) -> Metadata:
    return replace(
        metadata,
        texture_format=_SAME.get(packing, packing) if packing else "",
        is_lossy=bool(packing),
        has_mipmaps=_word(content, _LEVELS) > 1,
    )


def write(file: BinaryIO, sides: Sequence[Bitmap]) -> None:
    """A texture that had mipmaps gets new ones. Each channel is reduced alone, as alpha may be a mask."""
    from PIL import Image

    packing = written_as(sides[0].metadata.texture_format)
    levels = max(sides[0].size).bit_length() if sides[0].metadata.has_mipmaps else 1
    marks = [(_FLAGS, 0x20000), (_CAPS, 0x400008), (_LEVELS, levels)] * (levels > 1)
    marks += [(_CAPS, 0x8), (_CUBE_CAPS, _CUBE)] * (len(sides) == _FACES)
    for side in sides:
        image = image_of(side._replace(alpha=None) if packing == "BC5" else side, may_be_grey=not packing)
        for level in range(levels):
            if level:
                size = (max(image.width // 2, 1), max(image.height // 2, 1))
                image = Image.merge(
                    image.mode, [each.resize(size, Image.Resampling.BOX) for each in image.split()]
                )
            image.save(encoded := io.BytesIO(), "DDS", pixel_format=packing or None)
            content = encoded.getbuffer()
            for at, bits in marks:
                struct.pack_into("<I", content, at, _word(content, at) | bits)
            file.write(content[_header_length(content) if file.tell() else 0 :])
