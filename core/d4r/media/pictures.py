"""Reads and writes picture files through OpenImageIO."""

import io
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import OpenImageIO
from numpy.typing import NDArray

from d4r.errors import Error, InputError
from d4r.files import CAN_RELAY, relayed, replacing
from d4r.graph.output_size import MAX_OUTPUT_PIXELS
from d4r.media.amending import amend
from d4r.media.metadata import Metadata, describe, read_metadata, through_pillow


class Format(NamedTuple):
    name: str
    """OpenImageIO's name for the format."""
    longest_side: int = 1 << 20
    samples: tuple[str, ...] = ("uint8", "uint16", "float16", "float32")
    """The sample types that the format holds. The last stands in for any other."""
    has_alpha: bool = True
    lossy: str | None = None
    """The name of the compression that takes a quality."""
    seeks: bool = False
    """True if the format's writer goes back in the file."""


_JPEG = Format("jpeg", 65500, ("uint8",), has_alpha=False, lossy="jpeg")
WRITABLE = {
    ".png": Format("png", 1_000_000, ("uint8", "uint16")),
    ".jpg": _JPEG,
    ".jpeg": _JPEG,
    ".webp": Format("webp", 16383, ("uint8",), lossy="webp"),
    ".tif": Format("tiff", seeks=True),
    ".tiff": Format("tiff", seeks=True),
    ".exr": Format("openexr", samples=("float16", "float32"), seeks=True),
    ".jxl": Format("jpegxl", lossy="jpegxl"),
}
_MAX_CHANNELS = 4
_TYPE_NAMES = {"uint8": "uint8", "uint16": "uint16", "float16": "half", "float32": "float"}
_JPEG_QUALITY = 95
_BAND_PIXELS = 1 << 20
_LARGEST_PLAIN_TIFF = 3 << 30


class Header(NamedTuple):
    size: tuple[int, int]
    """The size of the upright picture."""
    sample: str
    is_animated: bool


class Bitmap(NamedTuple):
    """Upright H×W×C arrays of uint8, uint16 or float32. float16 can be written too."""

    colour: NDArray[Any]
    alpha: NDArray[Any] | None = None
    is_premultiplied: bool = False
    metadata: Metadata = Metadata()


def bands(picture: NDArray[Any]) -> Iterator[slice]:
    """Yield runs of rows, so that work on a large picture needs little memory of its own."""
    rows = max(1, _BAND_PIXELS // picture.shape[1] // 32) * 32
    return (slice(first, min(first + rows, len(picture))) for first in range(0, len(picture), rows))


def complaint(source: Any) -> str:
    """Take the pending error of OpenImageIO or of one of its files. It may quote a damaged file's bytes."""
    try:
        return str(source.geterror())
    except UnicodeDecodeError as error:
        return error.object.decode(errors="replace")


def first_line(message: str) -> str:
    return next(iter(message.strip().splitlines()), "no reason given")


@contextmanager
def native_name(path: Path) -> Iterator[str]:
    """OpenImageIO takes only UTF-8, and reads options after a question mark."""
    name = str(path.absolute())
    if "?" not in name and name.encode(errors="ignore").decode() == name:
        yield name
        return
    with tempfile.TemporaryDirectory() as folder:
        link = Path(folder) / f"picture{path.suffix if path.suffix[1:].isalnum() else ''}"
        link.symlink_to(name)
        yield str(link)


def _unreadable(path: Path, reason: str) -> InputError:
    cause = f"it is damaged or in an unknown format ({first_line(reason)})"
    return InputError(f"cannot read the picture {path}: {cause}")


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    if not path.is_file():
        raise InputError(f"cannot read the picture {path}: there is no such file")
    try:
        path.open("rb").close()
    except OSError as error:
        raise InputError(f"cannot read the picture {path}: {error.strerror}") from None
    wishes = OpenImageIO.ImageSpec()
    wishes["oiio:UnassociatedAlpha"] = 1
    with native_name(path) as name:
        file = OpenImageIO.ImageInput.open(name, wishes)
        if file is None:
            raise _unreadable(path, complaint(OpenImageIO))
        with closing(file):
            spec = file.spec()
            if spec.nchannels > _MAX_CHANNELS or spec.depth > 1 or spec.deep:
                raise InputError(
                    f"cannot read the picture {path}: it is not grey or RGB, with or without alpha"
                )
            if not 0 < spec.width * spec.height <= MAX_OUTPUT_PIXELS:
                size = f"{spec.width}×{spec.height}"
                raise InputError(f"{path} is {size}; the limit is {MAX_OUTPUT_PIXELS} pixels")
            yield file


def _orientation(spec: Any) -> int:
    return int(spec.get_int_attribute("Orientation", 1))


def _is_transposed(spec: Any) -> bool:
    return _orientation(spec) in (5, 6, 7, 8)


def _sample(spec: Any) -> str:
    return next((ours for ours, its in _TYPE_NAMES.items() if its == str(spec.format)), "float32")


def read_header(path: Path) -> Header:
    with _opened(path) as file:
        spec = file.spec()
        size = (spec.height, spec.width) if _is_transposed(spec) else (spec.width, spec.height)
        is_animated = file.format_name() in ("gif", "webp", "tiff") and file.seek_subimage(1, 0)
        complaint(file)
        return Header(size, _sample(spec), is_animated)


def read_picture(path: Path) -> Bitmap:
    with _opened(path) as file:
        spec, form = file.spec(), file.format_name()
        pixels = file.read_image(_sample(spec) if _sample(spec).startswith("uint") else "float")
        # The JPEG reader fills in what a cut-off file lacks, and only complains. Stray bytes lose nothing.
        complaints = [line for line in complaint(file).splitlines() if "extraneous bytes" not in line]
        if pixels is None or complaints:
            raise _unreadable(path, "\n".join(complaints))
    metadata = read_metadata(path, spec, form, is_transposed=_is_transposed(spec))
    orientation = _orientation(spec)
    if metadata.profile and metadata.profile[16:20] == b"CMYK":
        with suppress(Exception):  # Without a profile that works, OpenImageIO's plain conversion stands.
            pixels = _through_profile(path, metadata.profile, pixels)
        metadata = replace(metadata, profile=None)
    if _is_transposed(spec):
        pixels = pixels.swapaxes(0, 1)
    pixels = pixels[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]
    if pixels.shape[2] not in (2, 4):
        return Bitmap(pixels, metadata=metadata)
    is_straight = form not in ("openexr", "tiff") or spec.get_int_attribute("oiio:UnassociatedAlpha")
    return Bitmap(pixels[..., :-1], pixels[..., -1:], not is_straight, metadata)


def _through_profile(path: Path, profile: bytes, plain: NDArray[Any]) -> NDArray[Any]:
    """Convert CMYK to sRGB, as the inks would look."""
    from PIL import ImageCms

    with through_pillow(path) as inks:
        getattr(inks, "tag_v2", {}).pop(274, None)  # Otherwise Pillow would turn a TIFF upright itself.
        inks.getexif().pop(274, None)
        colours = ImageCms.profileToProfile(
            inks, io.BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB"
        )
    return np.asarray(colours).reshape(plain.shape)


def writable_format(suffix: str, size: tuple[int, int] = (1, 1), name: object = "the picture") -> Format:
    """Refuse, before the work, a result that the format could not hold."""
    form = WRITABLE.get(suffix.lower())
    if form is None:
        raise InputError(f"cannot write {name}: its name must end in one of {', '.join(WRITABLE)}")
    if max(size) > form.longest_side:
        raise InputError(
            f"{suffix} holds at most {form.longest_side} pixels a side, and the result would be "
            f"{size[0]}×{size[1]}; use another format, such as .png, or a smaller --scale"
        )
    return form


def write_picture(
    path: Path, picture: Bitmap, form: Format | None = None, *, quality: int | None = None, sample: str = ""
) -> None:
    """Write a picture: by default in its suffix's format and its own type, and losslessly if possible."""
    colour, alpha, is_premultiplied, metadata = picture
    height, width, channels = colour.shape
    form = form or writable_format(path.suffix, (width, height), path)
    if channels not in (1, 3):
        raise InputError(f"cannot write {path}: a picture is grey or RGB, and this has {channels} channels")
    if channels == 1 and form.name == "webp":
        colour, channels = np.broadcast_to(colour, (height, width, 3)), 3
    sample = sample or colour.dtype.name
    stored = _TYPE_NAMES[sample if sample in form.samples else form.samples[-1]]
    parts = [colour] if alpha is None else [colour, alpha]
    spec = OpenImageIO.ImageSpec(width, height, channels + len(parts) - 1, stored)
    describe(spec, metadata, form.name, channels)
    if alpha is not None:
        spec.channelnames, spec.alpha_channel = (*("Y" if channels == 1 else "RGB"), "A"), channels
        spec["oiio:UnassociatedAlpha"] = int(not is_premultiplied)
    if form.name == "jpeg":
        quality, spec["jpeg:subsampling"] = quality or _JPEG_QUALITY, "4:4:4"
    if form.lossy and quality:
        spec["compression"] = f"{form.lossy}:{quality}"
    elif form.name == "webp":
        spec["compression"] = "lossless:70"
    if form.name == "tiff" and spec.image_bytes() > _LARGEST_PLAIN_TIFF:
        spec["tiff:bigtiff"] = 1
    is_relayed = not form.seeks and CAN_RELAY
    with replacing(path) as temporary:
        with relayed(temporary) if is_relayed else native_name(temporary) as name:
            file = OpenImageIO.ImageOutput.create(form.name)
            joined = ((rows, np.dstack([each[rows] for each in parts])) for rows in bands(colour))
            try:
                written = file.open(name, spec) and all(
                    file.write_scanlines(rows.start, rows.stop, 0, np.ascontiguousarray(pixels))
                    for rows, pixels in joined
                )
            finally:
                is_closed = file.close()
        if not (is_closed and written and (is_relayed or _reads_back(temporary, colour))):
            reason = first_line(complaint(file) or "it came out damaged")
            raise Error(f"cannot write {path}: {reason}; is the disk full?")
        amend(temporary, metadata, form.name, (width, height))


def _reads_back(path: Path, colour: NDArray[Any]) -> bool:
    """OpenImageIO overlooks a write that fails as it closes the file."""
    try:
        with _opened(path) as file:
            is_whole = all(
                file.read_scanlines(0, 0, rows.start, rows.stop, 0, 0, 1) is not None
                for rows in bands(colour)
            )
            return not complaint(file) and is_whole
    except InputError:
        return False


def write_difference(path: Path, errors: NDArray[np.float32]) -> None:
    """Write H×W errors in grey, scaled so that the largest is white, as is any that is not finite."""
    largest = errors.max(initial=0, where=np.isfinite(errors)) or 1
    write_picture(path, Bitmap(np.ceil(np.minimum(errors / largest, 1) * 255).astype(np.uint8)[..., None]))
