"""HEIC, and AVIF of more than 8 bits."""

from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from d4r.media.pictures import exif, pillow
from d4r.media.pictures.bitmap import Bitmap, Header, split
from d4r.media.pictures.decoders.common import check_size
from d4r.media.pictures.decoders.frames import PillowDecoder
from d4r.media.pictures.metadata import Metadata, exif_block
from d4r.media.pictures.openimageio import DecodeError


@dataclass
class DeepAvifDecoder:
    """libvips keeps the 10 or 12 bits that Pillow would cut to 8."""

    path: Path

    def header(self) -> Header:
        return PillowDecoder(self.path).header()._replace(sample="uint16")

    def frames(self) -> Generator[Bitmap, None, None]:
        import pyvips

        size = self.header().size
        with pillow.opened(self.path) as image:
            metadata = pillow.read_metadata(image, self.path)
        try:
            decoded = pyvips.Image.heifload_buffer(self.path.read_bytes())
            pixels = np.array(decoded.numpy())
        except pyvips.Error as error:
            raise DecodeError(error.message) from None
        pixels |= pixels >> decoded.get("bits-per-sample")  # It only shifts them, so white would fall short.
        yield split(pixels, metadata.made_upright(size, exif.orientation(metadata.exif)))


@dataclass
class HeifDecoder:
    """libheif joins the tiles, and turns the picture upright."""

    path: Path

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        import pi_heif

        try:
            file = pi_heif.open_heif(self.path, convert_hdr_to_8bit=False)
            check_size(self.path, *file.size)
            yield file
        except (ValueError, EOFError, SyntaxError, RuntimeError) as error:
            raise DecodeError(str(error)) from None

    def header(self) -> Header:
        with self._opened() as file:
            sample = "uint16" if "16" in file.mode else "uint8"
            return Header(file.size, sample, len(file), has_pages=True, lossy_suffix=".avif")

    def frames(self) -> Generator[Bitmap, None, None]:
        with self._opened() as file:
            for image in sorted(file, key=lambda each: not each.info["primary"]):
                check_size(self.path, *image.size)
                pixels, info = np.array(image)[:, : image.size[0]], image.info
                metadata = Metadata(
                    profile=info.get("icc_profile") or None,
                    exif=exif_block(info.get("exif") or b""),
                    xmp=info.get("xmp") or b"",
                    is_lossy=True,
                )
                frame = split(pixels, metadata.made_upright(image.size, exif.orientation(metadata.exif)))
                yield frame._replace(is_premultiplied="a" in image.mode)
