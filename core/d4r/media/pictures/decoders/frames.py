"""Animations, icons, textures and what OpenImageIO refuses, through Pillow."""

import struct
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from d4r.media.pictures import avif, dds, exif, pillow
from d4r.media.pictures.bitmap import Bitmap, Header, split, upright
from d4r.media.pictures.decoders.common import (
    CUT_OFF,
    check_size,
    has_inks,
    read_blocks,
    through_profile,
    tiff_pages,
    turned,
    unread_of_heif,
)
from d4r.media.pictures.errors import CutOffError, DecodeError
from d4r.media.pictures.metadata import Metadata


def _orientation(image: Any, metadata: Metadata) -> int:
    """An AVIF's own boxes decide, which Pillow gives as EXIF."""
    return exif.orientation(metadata.exif) if image.format == "AVIF" else metadata.orientation


def _unread_of_avif(content: bytes) -> tuple[str, ...]:
    return unread_of_heif(content) + ("only 8 of its bits can be read",) * avif.is_deep(content)


@dataclass
class PillowDecoder:
    path: Path
    mend: Callable[[bytes], bytes] | None = None

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        try:
            with pillow.opened(self.mend(self.path.read_bytes()) if self.mend else self.path) as image:
                check_size(self.path, *image.size)
                yield image
        except (struct.error, ValueError):
            raise DecodeError("its header promises more than it holds") from None
        except DecodeError as error:
            if CUT_OFF.search(str(error)):
                raise CutOffError(str(error)) from None
            raise

    def _numbers(self, image: Any) -> Sequence[int]:
        """An animated PNG may start with a picture that is no frame."""
        if image.format == "TIFF":
            return [page.number for page in tiff_pages(self.path)] or [0]
        count = image.n_frames if image.format in ("GIF", "PNG", "WEBP", "AVIF") else 1
        return range(count > 1 and bool(image.info.get("default_image")), count)

    def _metadata(self, image: Any) -> Metadata:
        own = pillow.read_metadata(image, self.path)
        return replace(read_blocks(self.path) or own, plays=own.plays)

    def header(self) -> Header:
        with self._opened() as image:
            sample = {"I": "uint16", "F": "float32"}.get(image.mode[0], "uint8")
            return Header(
                turned(image.size, _orientation(image, self._metadata(image))),
                sample,
                len(self._numbers(image)),
                has_pages=image.format == "TIFF",
                unread=_unread_of_avif(self.path.read_bytes()) if image.format == "AVIF" else (),
            )

    def frames(self) -> Generator[Bitmap, None, None]:
        with self._opened() as image:
            numbers, metadata = self._numbers(image), self._metadata(image)
            pages = {page.number: page.metadata for page in tiff_pages(self.path)}
            is_animated = len(numbers) > 1 and not pages
            for number in numbers:
                if number:
                    image.seek(number)
                check_size(self.path, *image.size)
                image.load()
                metadata, pixels = pages.get(number, metadata), None
                if has_inks(metadata):
                    pixels = through_profile(image, metadata.profile)
                    metadata = replace(metadata, profile=None)
                if pixels is None:
                    pixels = pillow.pixels_of(image, has_alpha=image.has_transparency_data)
                orientation = _orientation(image, metadata)
                pixels = pixels if pages else upright(pixels, orientation)
                frame = split(pixels, metadata.made_upright((pixels.shape[1], pixels.shape[0]), orientation))
                if image.format == "TGA" and frame.alpha is not None and self._is_padding(frame.alpha):
                    frame = frame._replace(alpha=None)
                yield frame._replace(milliseconds=image.info.get("duration", 0) if is_animated else None)

    def _is_padding(self, alpha: NDArray[Any]) -> bool:
        """A TGA's header counts its bits of alpha, though some programs that store alpha leave that at 0."""
        with self.path.open("rb") as file:
            return not (file.read(18)[17] & 0xF or alpha.any())


@dataclass
class TextureDecoder:
    path: Path

    def header(self) -> Header:
        faces = dds.faces(self.path.read_bytes())
        with pillow.opened(faces[0]) as image:
            check_size(self.path, *image.size)
            if getattr(image, "pixel_format", "") in ("BC6H", "BC6HS") and not faces[1:]:
                raise DecodeError("Pillow would cut its floats to 8 bits")
            return Header(image.size, "uint8", len(faces), has_pages=True, is_cube=len(faces) > 1)

    def frames(self) -> Generator[Bitmap, None, None]:
        self.header()
        for face in dds.faces(self.path.read_bytes()):
            with pillow.opened(face) as image:
                metadata = dds.described(Metadata(), face, getattr(image, "pixel_format", None))
                yield split(pillow.pixels_of(image, has_alpha=image.has_transparency_data), metadata)
