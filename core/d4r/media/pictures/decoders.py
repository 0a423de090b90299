"""From each library's idea of a picture to ours."""

import io
import re
import tempfile
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from d4r.errors import InputError
from d4r.graph.output_size import MAX_OUTPUT_PIXELS
from d4r.media import heif_brand
from d4r.media.pictures import exif, jpeg, jxl, openimageio, pillow, png, tiff
from d4r.media.pictures.bitmap import Bitmap, Channel, Header, split, upright
from d4r.media.pictures.metadata import Metadata, exif_block
from d4r.media.pictures.openimageio import DecodeError, complaint
from d4r.media.pictures.windows import around

_CUT_OFF = re.compile("premature end|truncated|not enough image data", re.IGNORECASE)
_COLOUR_NAMES = (("r", "g", "b"), ("red", "green", "blue"), ("y",))
_FOR_PILLOW = (b"GIF8", b"BM", b"DDS ", b"\0\0\1\0", b"\0\0\2\0", b"icns", b"qoif")


class CutOffError(DecodeError):
    """No other decoder is asked, since it might make up what is missing."""


class Decoder(Protocol):
    def header(self) -> Header: ...
    def frames(self) -> Generator[Bitmap, None, None]: ...


def decoders_for(path: Path, head: bytes) -> Sequence[Decoder]:
    if brand := heif_brand(head):
        return (_Pillow(path), _Heif(path)) if brand == "avif" else (_Heif(path),)
    if head.startswith(b"GIF8"):
        return (_Pillow(path),)
    if head.startswith(png.SIGNATURE):
        with suppress(DecodeError), pillow.opened(path) as image:
            if image.is_animated:
                return (_Pillow(path),)
    elif head.startswith(b"RIFF"):
        return (_Pillow(path),)
    elif head.startswith(_FOR_PILLOW) or path.suffix.lower() == ".tga":
        return _Pillow(path), _OpenImageIO(path)
    return _OpenImageIO(path), _Pillow(path)


def _check_size(path: Path, width: int, height: int) -> None:
    if not 0 < width * height <= MAX_OUTPUT_PIXELS:
        raise InputError(
            f"cannot read the picture {path}: its header claims {width}×{height}; "
            f"the limit is {MAX_OUTPUT_PIXELS} pixels"
        )


def _blocks(path: Path) -> Metadata | None:
    """Read the metadata of the formats whose blocks no decoder hands over whole."""
    with path.open("rb") as file:
        head = file.read(len(jxl.CONTAINER))
        if head.startswith(png.SIGNATURE):
            return png.read_metadata(file)
        if head.startswith(jpeg.SIGNATURE):
            return jpeg.read_metadata(file)
        if head.startswith((jxl.CODESTREAM, jxl.CONTAINER)):
            return jxl.read_metadata(file)
    if head.startswith(b"8BPS"):
        with suppress(DecodeError), pillow.opened(path) as image:
            return pillow.read_metadata(image, path)
    return None


def _tiff_pages(path: Path) -> list[tiff.Page]:
    with path.open("rb") as file:
        return tiff.read_pages(file) if file.read(4) in tiff.SIGNATURES else []


def _turned(size: tuple[int, int], orientation: int) -> tuple[int, int]:
    return size[::-1] if orientation in (5, 6, 7, 8) else size


def _has_inks(metadata: Metadata) -> bool:
    return (metadata.profile or b"")[16:20] == b"CMYK"


def _through_profile(inks: Any, profile: bytes | None) -> NDArray[Any] | None:
    """Convert CMYK to sRGB, as the inks would look. Without a profile that works, the plain way stands."""
    from PIL import ImageCms

    try:
        inks.load()
        screen = ImageCms.createProfile("sRGB")
        return np.array(ImageCms.profileToProfile(inks, io.BytesIO(profile or b""), screen, outputMode="RGB"))
    except ImageCms.PyCMSError:
        return None


@dataclass
class _OpenImageIO:
    path: Path

    def _parts(self, file: Any) -> list[tuple[int, tiff.Page | None]]:
        """Further pictures in other formats are layers or other sizes of the first."""
        if pages := _tiff_pages(self.path):
            return [(page.number, page) for page in pages]
        count = 1
        while file.format_name() == "openexr" and file.seek_subimage(count, 0):
            count += 1
        complaint(file)
        return [(number, None) for number in range(count)]

    def _spec(self, file: Any, number: int) -> Any:
        if not file.seek_subimage(number, 0):
            raise DecodeError(complaint(file) or f"page {number + 1} is missing")
        spec = file.spec()
        if spec.depth > 1 or spec.deep:
            raise InputError(f"cannot read the picture {self.path}: it is deep or a volume; flatten it first")
        _check_size(self.path, spec.width, spec.height)
        if file.format_name() == "openexr":
            _check_size(self.path, *around(*openimageio.windows_of(spec)).size)
        return spec

    def _orientation(self, spec: Any, form: str) -> int:
        blocks = _blocks(self.path) if form in ("png", "jpeg") else None
        if blocks and exif.ORIENTATION in exif.main_entries(blocks.exif):
            return exif.orientation(blocks.exif)
        return int(spec.get_int_attribute("Orientation", 1))

    def header(self) -> Header:
        with openimageio.opened(self.path) as file:
            parts, form = self._parts(file), file.format_name()
            spec = self._spec(file, parts[0][0])
            size = openimageio.windows_of(spec)[form == "openexr"].size
            sample = openimageio.sample_of(spec.channelformat(_roles(spec, form, parts[0][1])[0][0]))
            return Header(_turned(size, self._orientation(spec, form)), sample, len(parts), has_pages=True)

    def _pixels(self, file: Any, spec: Any) -> NDArray[Any]:
        sample = openimageio.sample_of(spec.format)
        pixels: NDArray[Any] | None = file.read_image(sample if sample.startswith("uint") else "float")
        said = complaint(file)
        # The JPEG reader fills in what a cut-off file lacks, and only complains.
        if file.format_name() == "jpeg" and _CUT_OFF.search(said):
            return self._lacking_only_its_end(spec, said)
        if pixels is None or (said and file.format_name() != "jpeg"):
            raise DecodeError(said)
        return pixels

    def _lacking_only_its_end(self, spec: Any, said: str) -> NDArray[Any]:
        """A JPEG of one scan is whole if it decodes without complaint once it has its last marker."""
        if not spec.get_int_attribute("jpeg:progressive"):
            with tempfile.TemporaryDirectory() as folder:
                (mended := Path(folder) / "mended.jpg").write_bytes(self.path.read_bytes() + b"\xff\xd9")
                with openimageio.opened(mended) as file:
                    pixels: NDArray[Any] | None = file.read_image("uint8")
                    if pixels is not None and not complaint(file):
                        return pixels
        raise CutOffError(said)

    def frames(self) -> Generator[Bitmap, None, None]:
        with openimageio.opened(self.path) as file:
            for number, page in self._parts(file):
                yield self._part(file, number, page)

    def _part(self, file: Any, number: int, page: tiff.Page | None) -> Bitmap:
        spec, form = self._spec(file, number), file.format_name()
        pixels, orientation = self._pixels(file, spec), self._orientation(spec, form)
        metadata = openimageio.described(spec, page.metadata if page else _blocks(self.path))
        pixels, is_exr = upright(pixels, orientation), form == "openexr"
        if _has_inks(metadata):
            with suppress(DecodeError), pillow.opened(self.path) as inks:
                inks.seek(number if page else inks.tell())
                if (colours := _through_profile(inks, metadata.profile)) is not None:
                    colours = colours if page else upright(colours, orientation)  # Pillow turns a TIFF.
                    pixels = colours if colours.shape == pixels.shape else pixels
            metadata = replace(metadata, profile=None)
        colours_at, alpha_at = _roles(spec, form, page)
        own, names = [*colours_at, *alpha_at], _names(spec)
        is_first = colours_at == list(range(len(colours_at)))
        return Bitmap(
            pixels[..., : len(colours_at)] if is_first else pixels[..., colours_at],
            pixels[..., alpha_at[0], None] if alpha_at else None,
            bool(alpha_at) and (is_exr or bool(page and page.is_premultiplied)),
            metadata.made_upright((pixels.shape[1], pixels.shape[0]), orientation),
            tuple(
                Channel(names[at], pixels[..., at, None], str(spec.channelformat(at)))
                for at in range(spec.nchannels)
                if at not in own
            ),
            openimageio.windows_of(spec) if is_exr and orientation == 1 else None,
            tuple(names[at] for at in own) if is_exr else (),
        )


def _names(spec: Any) -> list[str]:
    try:
        return list(spec.channelnames)
    except UnicodeDecodeError:
        return [f"channel{at}" for at in range(spec.nchannels)]


def _roles(spec: Any, form: str, page: tiff.Page | None) -> tuple[list[int], list[int]]:
    """Return the places of the colour, and of alpha if the format calls a channel so."""
    if form != "openexr":
        count = 1 if spec.nchannels < 3 or (page and page.is_grey) else 3
        is_declared = page.has_alpha if page else spec.alpha_channel >= 0 or spec.nchannels == count + 1
        is_declared &= form != "psd" or spec.alpha_channel >= 0
        return list(range(count)), [count] * (is_declared and spec.nchannels > count)
    places = {tuple(name.lower().rpartition(".")[::2]): at for at, name in enumerate(_names(spec))}
    layers = sorted(
        dict.fromkeys(layer for layer, _ in places), key=lambda each: (each != "", "combined" not in each)
    )
    for layer in layers:
        for spelling in _COLOUR_NAMES:
            is_vector = spelling == ("y",) and (layer, "x") in places
            if all((layer, each) in places for each in spelling) and not is_vector:
                alpha = [places[layer, each] for each in ("a", "alpha") if (layer, each) in places]
                return [places[layer, each] for each in spelling], alpha[:1]
    return [0], []


@dataclass
class _Pillow:
    path: Path

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        try:
            with pillow.opened(self.path) as image:
                _check_size(self.path, *image.size)
                yield image
        except DecodeError as error:
            if _CUT_OFF.search(str(error)):
                raise CutOffError(str(error)) from None
            raise

    def _numbers(self, image: Any) -> Sequence[int]:
        """An animated PNG may start with a picture that is no frame."""
        if image.format == "TIFF":
            return [page.number for page in _tiff_pages(self.path)] or [0]
        count = image.n_frames if image.format in ("GIF", "PNG", "WEBP", "AVIF") else 1
        return range(count > 1 and bool(image.info.get("default_image")), count)

    def _metadata(self, image: Any) -> Metadata:
        own = pillow.read_metadata(image, self.path)
        return replace(_blocks(self.path) or own, plays=own.plays)

    def header(self) -> Header:
        with self._opened() as image:
            sample = {"I": "uint16", "F": "float32"}.get(image.mode[0], "uint8")
            size = _turned(image.size, exif.orientation(self._metadata(image).exif))
            return Header(size, sample, len(self._numbers(image)), has_pages=image.format == "TIFF")

    def frames(self) -> Generator[Bitmap, None, None]:
        with self._opened() as image:
            numbers, metadata = self._numbers(image), self._metadata(image)
            pages = {page.number: page.metadata for page in _tiff_pages(self.path)}
            is_animated = len(numbers) > 1 and not pages
            for number in numbers:
                image.seek(number) if number else None
                _check_size(self.path, *image.size)
                image.load()
                metadata, pixels = pages.get(number, metadata), None
                if _has_inks(metadata):
                    pixels = _through_profile(image, metadata.profile)
                    metadata = replace(metadata, profile=None)
                if pixels is None:
                    pixels = pillow.pixels_of(image, has_alpha=image.has_transparency_data)
                orientation = exif.orientation(metadata.exif)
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
class _Heif:
    """libheif joins the tiles, and turns the picture upright."""

    path: Path

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        import pi_heif

        try:
            file = pi_heif.open_heif(self.path, convert_hdr_to_8bit=False)
            _check_size(self.path, *file.size)
            yield file
        except (ValueError, EOFError, SyntaxError, RuntimeError) as error:
            raise DecodeError(str(error)) from None

    def header(self) -> Header:
        with self._opened() as file:
            return Header(file.size, "uint16" if "16" in file.mode else "uint8", len(file), has_pages=True)

    def frames(self) -> Generator[Bitmap, None, None]:
        with self._opened() as file:
            for image in sorted(file, key=lambda each: not each.info["primary"]):
                _check_size(self.path, *image.size)
                pixels, info = np.array(image)[:, : image.size[0]], image.info
                metadata = Metadata(
                    profile=info.get("icc_profile") or None,
                    exif=exif_block(info.get("exif") or b""),
                    xmp=info.get("xmp") or b"",
                    is_lossy=True,
                )
                frame = split(pixels, metadata.made_upright(image.size, exif.orientation(metadata.exif)))
                yield frame._replace(is_premultiplied="a" in image.mode)
