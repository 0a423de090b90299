"""Writes a picture in any format, whole or not at all."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from d4r.errors import InputError
from d4r.files import replacing
from d4r.media.pictures import dds, deep_avif, jpeg, jxl, openimageio, pillow, png, tiff
from d4r.media.pictures.bitmap import Bitmap
from d4r.media.pictures.formats import Format, writable_format
from d4r.media.pictures.metadata import Metadata

_QUALITIES = {"jpeg": 95, "tiff": 95, "webp": 92, "jpegxl": 92, "avif": 85}
_LOSSLESS = 100
_PROFILE_SPACES = {1: b"GRAY", 3: b"RGB "}


def write_picture(
    path: Path, picture: Bitmap, form: Format | None = None, *, quality: int | None = None, sample: str = ""
) -> None:
    """Write a picture: by default in its suffix's format and its own type, and losslessly if it was."""
    form = form or writable_format(path.suffix, picture.size, path)
    write_frames(path, [picture], form, quality=quality, samples=[sample])


def write_frames(
    path: Path, frames: Sequence[Bitmap], form: Format, *, quality: int | None, samples: Sequence[str]
) -> None:
    """Write an animation or pages. Each has the sample type that is named for it, or else its own."""
    frames = [_fitted(each, form, path) for each in frames]
    wanted = (sample or each.colour.dtype.name for each, sample in zip(frames, samples, strict=True))
    samples = [each if each in form.samples else form.samples[-1] for each in wanted]
    is_lossy = all(_stays_lossy(each.metadata, form.name) for each in frames)
    if is_lossy or form.name in ("jpeg", "avif"):
        quality = quality or _QUALITIES.get(form.name)
    elif form.name == "tiff":
        quality = None
    quality = None if quality == _LOSSLESS else quality
    with replacing(path) as temporary:
        if form.name == "openexr":
            openimageio.write(temporary, frames, samples, form.name, None)
        elif form.name == "jpegxl":
            openimageio.write(temporary, frames, samples, form.name, quality)
            pieces = jxl.contained(temporary.read_bytes(), frames[0].metadata)
            with temporary.open("wb") as file:
                file.writelines(pieces)
        else:
            with temporary.open("w+b") as file:
                _encode(file, frames, samples, form.name, quality)


def _stays_lossy(metadata: Metadata, form: str) -> bool:
    """To name TIFF is to ask for no loss, and only lossless JPEG XL keeps a profile as it is."""
    wants_no_loss = form == "tiff" or (form == "jpegxl" and bool(metadata.profile))
    return metadata.is_lossy and (metadata.format == form or not wants_no_loss)


def _fitted(picture: Bitmap, form: Format, path: Path) -> Bitmap:
    channels, metadata = picture.colour.shape[2], picture.metadata
    if channels not in _PROFILE_SPACES:
        raise InputError(f"cannot write {path}: a picture is grey or RGB, and this has {channels} channels")
    space = _PROFILE_SPACES[3 if form.name in ("webp", "gif") else channels]
    if metadata.profile and metadata.profile[16:20] != space:
        metadata = replace(metadata, profile=None)
    return picture._replace(metadata=metadata, further=picture.further if form.several == "pages" else ())


def _encode(
    file: BinaryIO, frames: Sequence[Bitmap], samples: Sequence[str], form: str, quality: int | None
) -> None:
    if form == "png":
        png.write(file, frames, samples[0])
    elif form == "jpeg":
        jpeg.write(file, frames[0], quality or _LOSSLESS)
    elif form == "tiff":
        tiff.write(file, frames, samples, quality)
    elif form == "dds":
        dds.write(file, frames)
    elif form == "gif":
        pillow.write_gif(file, frames)
    elif form == "avif" and samples == ["uint16"]:
        deep_avif.write(file, frames[0], quality)
    elif form in ("webp", "avif"):
        pillow.write_webp_or_avif(file, frames, form, quality)
    else:
        {"tga": pillow.write_tga, "bmp": pillow.write_bmp}[form](file, frames[0])


def write_difference(path: Path, errors: NDArray[np.float32]) -> None:
    """Write H×W errors in grey, scaled so that the largest is white, as is any that is not finite."""
    largest = errors.max(initial=0, where=np.isfinite(errors)) or 1
    write_picture(path, Bitmap(np.ceil(np.minimum(errors / largest, 1) * 255).astype(np.uint8)[..., None]))
