"""Writes a sequence's results, one numbered file a frame."""

from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from d4r.errors import InputError
from d4r.files import check_destination, check_folder, remove_unfinished, replacing
from d4r.media import FrameFormat
from d4r.media.pictures import Bitmap, write_picture
from d4r.media.srgb import srgb_of

_MIN_DIGITS = 4


def result_paths(folder: Path, count: int, form: FrameFormat) -> list[Path]:
    digits = max(_MIN_DIGITS, len(str(count - 1)))
    return [folder / f"frame_{number:0{digits}}.{form}" for number in range(count)]


def _identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino


def check_results(paths: list[Path], *, overwrite: bool, sources: Iterable[Path]) -> None:
    """The results' folder may be absent, or hold other files."""
    folder = paths[0].parent
    if folder.suffix.lower() in (".exr", ".png") and not folder.is_dir():
        raise InputError(f"each frame gets a file of its own, so give a folder's name, not {folder}")
    check_folder(folder, overwrite=True)
    inputs = {_identity(source): (source,) for source in sources}
    for path in filter(Path.exists, paths):
        check_destination(path, overwrite=overwrite, sources=inputs.get(_identity(path), ()))
    remove_unfinished(paths)


@cache
def _png_codes(*, hdr: bool) -> NDArray[np.uint16]:
    """The 16-bit code for each f16 bit pattern. HDR goes through Reinhard's curve, and then sRGB's."""
    with np.errstate(invalid="ignore"):  # Some of the patterns are signalling NaNs.
        values = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float64)
        values = np.nan_to_num(values).clip(0, None if hdr else 1)
    if hdr:
        values = srgb_of(values / (1 + values))
    codes: NDArray[np.uint16] = np.rint(values * 65535).astype(np.uint16)
    return codes


def write_result(path: Path, result: NDArray[Any], form: FrameFormat, *, hdr: bool) -> None:
    """`result` is the engine's: H×W words for rgb10a2, or else H×W×3 or ×4 values that f16 holds exactly."""
    if form == "rgb10a2":
        with replacing(path) as temporary:
            temporary.write_bytes(np.ascontiguousarray(result, "<u4").data)
        return
    halves = result.astype(np.float16, copy=False)
    colour: NDArray[Any] = halves[..., :3]
    alpha: NDArray[Any] = halves[..., 3:]
    if form == "png":
        colour = _png_codes(hdr=hdr)[colour.view(np.uint16)]
        alpha = _png_codes(hdr=False)[alpha.view(np.uint16)]
    write_picture(path, Bitmap(colour, alpha if alpha.size else None))
