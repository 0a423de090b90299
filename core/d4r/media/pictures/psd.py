"""A PSD's blocks of metadata, which lie among its resources at any depth."""

import os
import struct
from typing import BinaryIO

from d4r.media.pictures.metadata import Density, Metadata, Resource, exif_block, resources_in

SIGNATURE = b"8BPS"
_HEADER = 26


def read_metadata(file: BinaryIO) -> Metadata:
    file.seek(_HEADER)
    file.seek(int.from_bytes(file.read(4)), os.SEEK_CUR)  # The palette comes first.
    blocks = {kind: body for kind, body, _ in resources_in(file.read(int.from_bytes(file.read(4))))}
    # These are dots an inch, with 16 bits of fraction.
    x, y = struct.unpack_from(">I4xI", blocks.get(Resource.RESOLUTION, b"").ljust(12, b"\0"))
    return Metadata(
        profile=blocks.get(Resource.ICC) or None,
        exif=exif_block(blocks.get(Resource.EXIF, b"")),
        xmp=blocks.get(Resource.XMP, b""),
        iptc=blocks.get(Resource.IPTC, b""),
        density=Density(x / 0x10000, y / 0x10000) if x and y else None,
    )
