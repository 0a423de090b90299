"""What several decoders need."""

import io
import re
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from d4r.errors import InputError
from d4r.graph.output_size import MAX_OUTPUT_PIXELS
from d4r.media.pictures import avif, exif, jpeg, jxl, png, psd, tiff
from d4r.media.pictures.metadata import Metadata

CUT_OFF = re.compile("premature end|truncated|not enough image data", re.IGNORECASE)


def check_size(path: Path, width: int, height: int) -> None:
    if not 0 < width * height <= MAX_OUTPUT_PIXELS:
        raise InputError(
            f"cannot read the picture {path}: its header claims {width}×{height}; "
            f"the limit is {MAX_OUTPUT_PIXELS} pixels"
        )


def read_blocks(path: Path) -> Metadata | None:
    """Read the metadata of the formats whose blocks no decoder hands over whole."""
    with path.open("rb") as file:
        head = file.read(len(jxl.CONTAINER))
        if head.startswith(png.SIGNATURE):
            return png.read_metadata(file)
        if head.startswith(jpeg.SIGNATURE):
            return jpeg.read_metadata(file)
        if head.startswith((jxl.CODESTREAM, jxl.CONTAINER)):
            return jxl.read_metadata(file)
        if head.startswith(psd.SIGNATURE):
            return psd.read_metadata(file)
    return None


def tiff_pages(path: Path) -> list[tiff.Page]:
    with path.open("rb") as file:
        return tiff.read_pages(file) if file.read(4) in tiff.SIGNATURES else []


def unread_of_heif(content: bytes) -> tuple[str, ...]:
    note = "its tags for HDR or a wide gamut are not carried over, so viewers will show the result duller"
    return (note,) * avif.has_unusual_colour(content)


def turned(size: tuple[int, int], orientation: int) -> tuple[int, int]:
    return size[::-1] if orientation in exif.TRANSPOSING else size


def has_inks(metadata: Metadata) -> bool:
    return (metadata.profile or b"")[16:20] == b"CMYK"


def through_profile(inks: Any, profile: bytes | None) -> NDArray[Any] | None:
    """Convert CMYK to sRGB, as the inks would look. Without a profile that works, the plain way stands."""
    from PIL import ImageCms

    try:
        inks.load()
        screen = ImageCms.createProfile("sRGB")
        return np.array(ImageCms.profileToProfile(inks, io.BytesIO(profile or b""), screen, outputMode="RGB"))
    except ImageCms.PyCMSError:
        return None
