"""Stills, a TIFF's pages and an EXR's parts, through OpenImageIO."""

import tempfile
from collections.abc import Generator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from d4r.errors import InputError
from d4r.media.pictures import jpeg, jxl, openimageio, pillow, tiff
from d4r.media.pictures.bitmap import Bitmap, Channel, Header, upright
from d4r.media.pictures.decoders.common import (
    CUT_OFF,
    check_size,
    has_inks,
    read_blocks,
    through_profile,
    tiff_pages,
    turned,
)
from d4r.media.pictures.errors import CutOffError, DecodeError
from d4r.media.pictures.openimageio import complaint
from d4r.media.pictures.windows import around

_COLOUR_NAMES = (("r", "g", "b"), ("red", "green", "blue"), ("y",))


@dataclass
class StillDecoder:
    path: Path

    def _parts(self, file: Any) -> list[tuple[int, tiff.Page | None]]:
        """Further pictures in other formats are layers or other sizes of the first."""
        if pages := tiff_pages(self.path):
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
        check_size(self.path, spec.width, spec.height)
        if file.format_name() == "openexr":
            check_size(self.path, *around(*openimageio.windows_of(spec)).size)
        return spec

    def _orientation(self, spec: Any, form: str) -> int:
        blocks = read_blocks(self.path) if form in ("png", "jpeg") else None
        return blocks.orientation if blocks else int(spec.get_int_attribute("Orientation", 1))

    def header(self) -> Header:
        with openimageio.opened(self.path) as file:
            parts, form = self._parts(file), file.format_name()
            spec, page = self._spec(file, parts[0][0]), parts[0][1]
            size = openimageio.windows_of(spec)[form == "openexr"].size
            sample = openimageio.sample_of(spec.channelformat(_roles(spec, form, page)[0][0]))
            is_animated = form == "jpegxl" and jxl.is_animated(self.path.read_bytes())
            unread = ("only the last frame of an animated JPEG XL can be read",) * is_animated
            upright_size = turned(size, self._orientation(spec, form))
            return Header(upright_size, sample, len(parts), has_pages=True, unread=unread)

    def _pixels(self, file: Any, spec: Any) -> NDArray[Any]:
        sample = openimageio.sample_of(spec.format)
        pixels: NDArray[Any] | None = file.read_image(sample if sample.startswith("uint") else "float")
        said = complaint(file)
        # The JPEG reader fills in what a cut-off file lacks, and tells only of its first complaint.
        if file.format_name() == "jpeg":
            if not jpeg.has_end(content := self.path.read_bytes()):
                return _lacking_only_its_end(content, spec)
            if CUT_OFF.search(said):
                raise CutOffError(said)
        if pixels is None or said:
            raise DecodeError(said)
        return pixels

    def frames(self) -> Generator[Bitmap, None, None]:
        with openimageio.opened(self.path) as file:
            for number, page in self._parts(file):
                yield self._part(file, number, page)

    def _part(self, file: Any, number: int, page: tiff.Page | None) -> Bitmap:
        spec, form = self._spec(file, number), file.format_name()
        pixels, orientation = self._pixels(file, spec), self._orientation(spec, form)
        metadata = openimageio.described(spec, page.metadata if page else read_blocks(self.path))
        pixels, is_exr = upright(pixels, orientation), form == "openexr"
        if has_inks(metadata):
            with suppress(DecodeError), pillow.opened(self.path) as inks:
                inks.seek(number if page else inks.tell())
                if (colours := through_profile(inks, metadata.profile)) is not None:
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


def _lacking_only_its_end(content: bytes, spec: Any) -> NDArray[Any]:
    """A JPEG of one scan is whole if it makes no difference what follows it."""
    decoded = []
    with tempfile.TemporaryDirectory() as folder:
        for filling in () if spec.get_int_attribute("jpeg:progressive") else (b"\0", b"\x5a"):
            (mended := Path(folder) / "mended.jpg").write_bytes(content + filling * 256 + jpeg.END)
            with openimageio.opened(mended) as file:
                decoded.append(file.read_image("uint8"))
    if not decoded or decoded[0] is None or not np.array_equal(*decoded):
        raise CutOffError("it is cut off")
    return np.asarray(decoded[0])


def _names(spec: Any) -> list[str]:
    try:
        return list(openimageio.legible(tuple(spec.channelnames)))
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
