"""Chooses the decoders for a file, best first."""

from collections.abc import Generator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from d4r.media import EXR_SIGNATURE, heif_brand
from d4r.media.pictures import avif, bmp, dds, pillow, png
from d4r.media.pictures.bitmap import Bitmap, Header
from d4r.media.pictures.decoders.apng import DeepApngDecoder
from d4r.media.pictures.decoders.chroma import ChromaDecoder
from d4r.media.pictures.decoders.frames import PillowDecoder, TextureDecoder
from d4r.media.pictures.decoders.heif import AvifDecoder, HeifDecoder
from d4r.media.pictures.decoders.stills import StillDecoder
from d4r.media.pictures.errors import DecodeError

_FOR_PILLOW = (b"\0\0\1\0", b"\0\0\2\0", b"icns", b"qoif")


class Decoder(Protocol):
    def header(self) -> Header: ...
    def frames(self) -> Generator[Bitmap, None, None]: ...


def decoders_for(path: Path, head: bytes) -> Sequence[Decoder]:
    if brand := heif_brand(head):
        if avif.is_cut_off(path.read_bytes()):  # libheif would make up the tiles that are missing.
            raise DecodeError("it is cut off")
        if brand != "avif":
            return (HeifDecoder(path),)
        with suppress(DecodeError):
            still = None if b"avis" in head else AvifDecoder(path).header()
            if still and (still.sample != "uint8" or still.frames > 1):
                return (AvifDecoder(path),)
        return (PillowDecoder(path),)
    if head.startswith(dds.SIGNATURE):
        return TextureDecoder(path), StillDecoder(path)
    if head.startswith(b"BM"):
        return PillowDecoder(path), PillowDecoder(path, bmp.plain), StillDecoder(path)
    if head.startswith(EXR_SIGNATURE):
        return StillDecoder(path), ChromaDecoder(path)
    if head.startswith((b"GIF8", b"RIFF")):
        return (PillowDecoder(path),)
    if head.startswith(png.SIGNATURE):
        with suppress(DecodeError), pillow.opened(path) as image:
            if image.is_animated:
                return (DeepApngDecoder(path) if png.is_deep(head) else PillowDecoder(path),)
    elif head.startswith(_FOR_PILLOW) or path.suffix.lower() == ".tga":
        return PillowDecoder(path), StillDecoder(path)
    return StillDecoder(path), PillowDecoder(path)
