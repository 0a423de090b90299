"""HEIC, and AVIF of more than 8 bits or of several pictures."""

from collections.abc import Generator, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from d4r.media.pictures.bitmap import Bitmap, Header, split
from d4r.media.pictures.decoders.common import check_size, unread_of_heif
from d4r.media.pictures.errors import DecodeError
from d4r.media.pictures.metadata import Metadata, exif_block

_BLOCKS = {"icc_profile": "icc-profile-data", "exif": "exif-data", "xmp": "xmp-data"}


def _header(path: Path, size: tuple[int, int], bits: int, count: int) -> Header:
    sample, unread = "uint16" if bits > 8 else "uint8", unread_of_heif(path.read_bytes())
    return Header(size, sample, count, has_pages=True, unread=unread)


def _page(pixels: NDArray[Any], blocks: Mapping[str, Any], bits: int, count: int) -> Bitmap:
    """libheif has joined the tiles, and turned the picture upright."""
    if bits > 8:
        pixels |= pixels >> bits  # They are only shifted, so white would fall short.
    metadata = Metadata(
        profile=blocks.get("icc_profile") or None,
        exif=exif_block(blocks.get("exif") or b""),
        xmp=blocks.get("xmp") or b"",
        is_lossy=True,
        bits=bits,
        format="tiff" if count > 1 else "",  # Only TIFF can take them all, so it stands for their own format.
    ).with_iptc_from_exif()
    return split(pixels, metadata.made_upright((pixels.shape[1], pixels.shape[0]), metadata.orientation))


@dataclass
class AvifDecoder:
    """libvips keeps the 10 or 12 bits and the further pictures that Pillow would leave out."""

    path: Path

    @contextmanager
    def _opened(self, **options: int) -> Iterator[Any]:
        import pyvips

        pyvips.cache_set_max(0)  # Otherwise it would keep the pixels alive.
        try:
            image = pyvips.Image.heifload_buffer(self.path.read_bytes(), **options)
            check_size(self.path, image.width, image.height)
            yield image
        except pyvips.Error as error:
            raise DecodeError(error.message) from None

    def header(self) -> Header:
        with self._opened() as image:
            size = image.width, image.height
            return _header(self.path, size, image.get("bits-per-sample"), image.get("n-pages"))

    def frames(self) -> Generator[Bitmap, None, None]:
        with self._opened() as image:
            count, primary = image.get("n-pages"), image.get("heif-primary")
        for number in sorted(range(count), key=lambda each: each != primary):
            with self._opened(page=number) as image:
                blocks = {ours: image.get(its) for ours, its in _BLOCKS.items() if image.get_typeof(its)}
                yield _page(np.array(image.numpy()), blocks, image.get("bits-per-sample"), count)


@dataclass
class HeifDecoder:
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
            return _header(self.path, file.size, file.info["bit_depth"], len(file))

    def frames(self) -> Generator[Bitmap, None, None]:
        with self._opened() as file:
            for image in sorted(file, key=lambda each: not each.info["primary"]):
                check_size(self.path, *image.size)
                pixels = np.array(image)[:, : image.size[0]]
                page = _page(pixels, image.info, image.info["bit_depth"], len(file))
                yield page._replace(is_premultiplied="a" in image.mode)
