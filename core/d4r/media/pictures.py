"""Reads and writes picture files through OpenImageIO."""

from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import OpenImageIO
from numpy.typing import NDArray

from d4r.errors import Error, InputError
from d4r.files import replacing
from d4r.runtime.frames import check_output_size


class _Format(NamedTuple):
    longest_side: int
    has_alpha: bool = True
    compression: str | None = None


_JPEG, _TIFF = _Format(65500, has_alpha=False, compression="jpeg:95"), _Format(1 << 20)
_WRITABLE = {
    ".png": _Format(1_000_000),
    ".jpg": _JPEG,
    ".jpeg": _JPEG,
    ".webp": _Format(16383, compression="lossless:70"),
    ".tif": _TIFF,
    ".tiff": _TIFF,
    ".exr": _Format(1 << 20),
    ".jxl": _Format(1 << 20),
}
_MAX_CHANNELS = 4
_FLOAT_NAMES = {"float16": "half", "float32": "float"}


class Picture(NamedTuple):
    """Upright H×W×C arrays of uint8, uint16 or float32. float16 can be written too."""

    colour: NDArray[Any]
    alpha: NDArray[Any] | None = None


def complaint(source: Any) -> str:
    """Takes the pending error of OpenImageIO or of one of its files. It may quote a damaged file's bytes."""
    try:
        return str(source.geterror())
    except UnicodeDecodeError as error:
        return error.object.decode(errors="replace")


def first_line(message: str) -> str:
    return next(iter(message.strip().splitlines()), "no reason given")


def _unreadable(path: Path, reason: str) -> InputError:
    cause = f"it is damaged or in an unknown format ({first_line(reason)})"
    return InputError(f"cannot read the picture {path}: {cause}")


def _upright(pixels: NDArray[Any], orientation: int) -> NDArray[Any]:
    """Undo an EXIF orientation."""
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(0, 1)
    return pixels[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


def read_picture(path: Path, scale: int = 1) -> Picture:
    """`scale` is how much it will be enlarged, so that a result that is too large is refused unread."""
    if not path.is_file():
        raise InputError(f"cannot read the picture {path}: there is no such file")
    wishes = OpenImageIO.ImageSpec()
    wishes["oiio:UnassociatedAlpha"] = 1
    file = OpenImageIO.ImageInput.open(str(path), wishes)
    if file is None:
        raise _unreadable(path, complaint(OpenImageIO))
    with closing(file):
        spec = file.spec()
        check_output_size(spec.width, spec.height, scale)
        if spec.nchannels > _MAX_CHANNELS or spec.depth > 1 or spec.deep:
            raise InputError(f"cannot read the picture {path}: it is not grey or RGB, with or without alpha")
        sample = str(spec.format)
        pixels = file.read_image(sample if sample in ("uint8", "uint16") else "float")
        # The JPEG reader fills in what a cut-off file lacks, and only complains. Stray bytes lose nothing.
        complaints = [line for line in complaint(file).splitlines() if "extraneous bytes" not in line]
        if pixels is None or complaints:
            raise _unreadable(path, "\n".join(complaints))
    pixels = _upright(pixels, spec.get_int_attribute("Orientation", 1))
    if pixels.shape[2] in (2, 4):
        return Picture(pixels[..., :-1], pixels[..., -1:])
    return Picture(pixels)


def check_writable(path: Path, width: int = 1, height: int = 1, *, alpha: bool = False) -> None:
    """Refuse, before the work, a result that the file's format could not hold."""
    form = _WRITABLE.get(path.suffix.lower())
    if form is None:
        raise InputError(f"cannot write {path}: its name must end in one of {', '.join(_WRITABLE)}")
    if max(width, height) > form.longest_side:
        raise InputError(
            f"{path.suffix} holds at most {form.longest_side} pixels a side; write a .png instead"
        )
    if alpha and not form.has_alpha:
        raise InputError(f"{path.suffix} cannot hold the picture's transparency; write a .png instead")


def write_picture(path: Path, picture: Picture) -> None:
    colour, alpha = picture
    height, width, channels = colour.shape
    check_writable(path, width, height, alpha=alpha is not None)
    if channels not in (1, 3):
        raise InputError(f"cannot write {path}: a picture is grey or RGB, and this has {channels} channels")
    suffix = path.suffix.lower()
    if channels == 1 and suffix == ".webp":
        colour = colour.repeat(3, axis=2)
    pixels = np.ascontiguousarray(colour if alpha is None else np.concatenate([colour, alpha], axis=2))
    stored = "uint16" if pixels.dtype.kind == "f" and suffix == ".png" else pixels.dtype.name
    spec = OpenImageIO.ImageSpec(width, height, pixels.shape[2], _FLOAT_NAMES.get(stored, stored))
    if alpha is not None:
        spec.channelnames = (*("Y" if colour.shape[2] == 1 else "RGB"), "A")
        spec.alpha_channel = colour.shape[2]
        spec["oiio:UnassociatedAlpha"] = 1
    if compression := _WRITABLE[suffix].compression:
        spec["compression"] = compression
    with replacing(path) as temporary:
        file = OpenImageIO.ImageOutput.create(str(temporary))
        if file is None:
            raise Error(f"cannot write {path}: {first_line(complaint(OpenImageIO))}")
        written = file.open(str(temporary), spec) and file.write_image(pixels)
        if not (file.close() and written):
            raise Error(f"cannot write {path}: {first_line(complaint(file))}")


def write_difference(path: Path, errors: NDArray[np.float32]) -> None:
    """H×W errors in grey, scaled so that the largest is white, as is any that is not finite."""
    largest = errors.max(initial=0, where=np.isfinite(errors)) or 1
    write_picture(path, Picture(np.ceil(np.minimum(errors / largest, 1) * 255).astype(np.uint8)[..., None]))
