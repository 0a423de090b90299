"""Chooses the decoders for a file, best first."""

from collections.abc import Generator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from d4r.media import heif_brand
from d4r.media.pictures import avif, bmp, dds, pillow, png
from d4r.media.pictures.bitmap import Bitmap, Header
from d4r.media.pictures.decoders.chroma import ChromaDecoder
from d4r.media.pictures.decoders.frames import PillowDecoder, TextureDecoder
from d4r.media.pictures.decoders.heif import DeepAvifDecoder, HeifDecoder
from d4r.media.pictures.decoders.stills import StillDecoder
from d4r.media.pictures.openimageio import DecodeError

_FOR_PILLOW = (b"GIF8", b"\0\0\1\0", b"\0\0\2\0", b"icns", b"qoif")


class Decoder(Protocol):
    def header(self) -> Header: ...
    def frames(self) -> Generator[Bitmap, None, None]: ...


def decoders_for(path: Path, head: bytes) -> Sequence[Decoder]:
    if brand := heif_brand(head):
        if brand != "avif":
            return (HeifDecoder(path),)
        is_deep = b"avis" not in head and avif.is_deep(path.read_bytes())
        return (DeepAvifDecoder(path), PillowDecoder(path)) if is_deep else (PillowDecoder(path),)
    if head.startswith(dds.SIGNATURE):
        return TextureDecoder(path), StillDecoder(path)
    if head.startswith(b"BM"):
        return PillowDecoder(path), PillowDecoder(path, bmp.plain), StillDecoder(path)
    if head.startswith(b"v/1\x01"):
        return StillDecoder(path), ChromaDecoder(path)
    if head.startswith(b"GIF8"):
        return (PillowDecoder(path),)
    if head.startswith(png.SIGNATURE):
        with suppress(DecodeError), pillow.opened(path) as image:
            if image.is_animated:
                return (PillowDecoder(path),)
    elif head.startswith(b"RIFF"):
        return (PillowDecoder(path),)
    elif head.startswith(_FOR_PILLOW) or path.suffix.lower() == ".tga":
        return PillowDecoder(path), StillDecoder(path)
    return StillDecoder(path), PillowDecoder(path)
