"""Calls into Pillow, for animations, AVIF and the formats of textures and icons."""

import io
import struct
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from d4r.media.pictures import avif, exif, gif
from d4r.media.pictures.bitmap import Bitmap, converted
from d4r.media.pictures.errors import DecodeError
from d4r.media.pictures.metadata import COMMENT, INCHES_A_METRE, Density, Metadata, decoded, exif_block
from d4r.pixels import bands

_FORMATS = "PNG JPEG GIF WEBP AVIF TIFF BMP DIB DDS ICO CUR ICNS PSD JPEG2000 QOI PCX PPM TGA".split()  # noqa: SIM905


class _LiftedLimits:
    """We have limits of our own. Pillow's guard a whole program, so the last reader puts them back."""

    def __init__(self) -> None:
        self._lock, self._readers = threading.RLock(), 0

    def __enter__(self) -> None:
        from PIL import Image, PngImagePlugin

        with self._lock:
            if not self._readers:
                self._before = Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK
                Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK = None, PngImagePlugin.MAX_TEXT_MEMORY
            self._readers += 1

    def __exit__(self, *exception: object) -> None:
        from PIL import Image, PngImagePlugin

        with self._lock:
            self._readers -= 1
            if not self._readers:
                Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK = self._before


_lifted_limits = _LiftedLimits()


@contextmanager
def opened(source: Path | bytes) -> Iterator[Any]:
    """Open a file without decoding it."""
    from PIL import Image

    warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.")
    try:
        with (
            _lifted_limits,
            source.open("rb") if isinstance(source, Path) else io.BytesIO(source) as file,
            Image.open(file, formats=_FORMATS) as image,
        ):
            yield image
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError, LookupError, struct.error) as error:
        raise DecodeError(str(error)) from None


def pixels_of(image: Any, *, has_alpha: bool) -> NDArray[Any]:
    if image.mode.startswith("I"):
        return np.array(image).clip(0, 0xFFFF).astype(np.uint16)
    if image.mode == "F":
        return np.array(image)
    mode = ("L" if image.mode in ("1", "L", "LA") else "RGB") + "A" * has_alpha
    return np.array(image if image.mode == mode else image.convert(mode))


def _is_lossy_webp(content: bytes) -> bool:
    at = 12
    while (name := content[at : at + 4]) not in (b"VP8 ", b"VP8L", b""):
        length = 16 if name == b"ANMF" else int.from_bytes(content[at + 4 : at + 8], "little")
        at += 8 + length + length % 2
    return name == b"VP8 "


def read_metadata(image: Any, path: Path) -> Metadata:
    info, form = image.info, image.format
    dots = tuple(map(float, info.get("dpi", (0, 0))))
    comment, loop = info.get("comment") or info.get("id_section"), info.get("loop")
    plays = avif.plays(path.read_bytes()) if form == "AVIF" else loop or 0
    metadata = Metadata(
        profile=info.get("icc_profile") or None,
        exif=exif_block(info.get("exif") or b""),
        xmp=bytes(info.get("xmp") or b""),
        text={COMMENT: decoded(comment)} if isinstance(comment, bytes) else {},
        comment=comment if isinstance(comment, bytes) else b"",
        density=Density(dots[0], dots[1]) if min(dots) > 0 else None,
        plays=(1 if loop is None else loop and loop + 1) if form == "GIF" else plays,
        is_lossy=form == "AVIF" or (form == "WEBP" and _is_lossy_webp(path.read_bytes())),
    ).with_iptc_from_exif()
    return gif.with_extensions(metadata, path.read_bytes()) if form == "GIF" else metadata


def image_of(picture: Bitmap, *, may_be_grey: bool = False) -> Any:
    from PIL import Image

    is_grey = may_be_grey and picture.colour.shape[2] == 1
    image = Image.new(("L" if is_grey else "RGB") + "A" * (picture.alpha is not None), picture.size)
    for rows in bands(picture.colour):
        band = np.dstack([converted(each[rows], "uint8") for each in picture.planes])
        image.paste(Image.fromarray(band[..., 0] if band.shape[2] == 1 else band), (0, rows.start))
    return image


def _indexed(image: Any) -> Any:
    """A GIF's pixel is either clear or opaque. The last index stands for clear."""
    if image.mode != "RGBA":
        return image.quantize(256)
    indexed = image.convert("RGB").quantize(255)
    indexed.putpalette(bytes(indexed.getpalette()).ljust(768, b"\0"))
    indexed.paste(255, mask=image.getchannel("A").point(lambda alpha: 255 * (alpha < 128)))
    indexed.info["transparency"] = 255
    return indexed


def write_gif(file: BinaryIO, frames: Sequence[Bitmap]) -> None:
    """Frames are written one by one, since `save` would merge those that are equal."""
    from PIL import GifImagePlugin

    metadata = frames[0].metadata
    options: dict[str, Any] = {"comment": metadata.comment_bytes, "duration": 1}
    if frames[1:] and metadata.plays != 1:
        options["loop"] = min(max(metadata.plays - 1, 0), 0xFFFF)
    for number, frame in enumerate(frames):
        image = _indexed(image_of(frame))
        if not number:
            file.writelines(GifImagePlugin.getheader(image.copy(), info=options)[0])
            file.write(gif.extensions(metadata))
        clearing: dict[str, Any] = {"transparency": 255, "disposal": 2} if frame.alpha is not None else {}
        time = min(round(frame.milliseconds or 0, -1), 655_350)
        file.writelines(GifImagePlugin.getdata(image, duration=time, include_color_table=True, **clearing))
    file.write(b";")


def write_webp_or_avif(file: BinaryIO, frames: Sequence[Bitmap], form: str, quality: int | None) -> None:
    metadata = frames[0].metadata.in_exif_and_xmp()
    first, *rest = (image_of(each, may_be_grey=form == "avif" and each.alpha is None) for each in frames)
    ends = np.rint(np.cumsum([0, *(each.milliseconds or 0 for each in frames)]))
    times = np.diff(ends).astype(int).tolist()
    options: dict[str, Any] = (
        {
            "quality": quality or 70,
            "lossless": not quality,
            "exact": True,
            "loop": min(metadata.plays, 0xFFFF),
        }
        if form == "webp"
        else {"quality": quality or 100, "subsampling": "4:0:0" if first.mode == "L" else "4:4:4", "speed": 8}
    )
    options |= {"save_all": True, "append_images": rest, "duration": times} if rest else {}
    # Pillow rebuilds an AVIF's EXIF if it finds an orientation there.
    block = exif.without(metadata.exif, exif.ORIENTATION) if form == "avif" else metadata.exif
    blocks = {"exif": block, "xmp": metadata.whole_xmp, "icc_profile": metadata.profile}
    first.save(
        encoded := io.BytesIO(), form, **options, **{name: each for name, each in blocks.items() if each}
    )
    file.write(avif.with_plays(encoded.getvalue(), metadata.plays) if form == "avif" else encoded.getbuffer())


def _save(file: BinaryIO, image: Any, form: str, **options: Any) -> None:
    """Given the file itself, Pillow would overlook a write that falls short."""
    image.save(encoded := io.BytesIO(), form, **options)
    file.write(encoded.getbuffer())


def write_tga(file: BinaryIO, picture: Bitmap) -> None:
    comment = picture.metadata.comment_bytes[:255]
    _save(file, image_of(picture, may_be_grey=True), "TGA", id_section=comment)


def write_bmp(file: BinaryIO, picture: Bitmap) -> None:
    """Only the fourth version of the header can declare alpha, and Pillow writes the first."""
    density = picture.metadata.density
    dots = tuple(min(each, 1e7) for each in density[:2]) if density and density.is_per_inch else (0, 0)
    if picture.alpha is None:
        _save(file, image_of(picture, may_be_grey=True), "BMP", dpi=dots)
        return
    length, metres = 4 * picture.alpha.size, (round(each * INCHES_A_METRE) for each in dots)
    file.write(struct.pack("<2sI4xI", b"BM", 122 + length, 122))
    file.write(struct.pack("<IiiHHIIii8x", 108, *picture.size, 1, 32, 3, length, *metres))
    file.write(struct.pack("<4I4s48x", 0xFF0000, 0xFF00, 0xFF, 0xFF000000, b"BGRs"))
    file.write(image_of(picture).tobytes("raw", "BGRA", 0, -1))
