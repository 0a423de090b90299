"""Animated PNG of 16 bits, which Pillow would cut to 8."""

import struct
from collections.abc import Generator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from d4r.media.pictures import pillow, png
from d4r.media.pictures.bitmap import Bitmap, Header, split, upright
from d4r.media.pictures.decoders.frames import PillowDecoder
from d4r.media.pictures.errors import DecodeError
from d4r.reference import from_unit, to_unit

_CONTROL = struct.Struct(">4x4I2H2B")
_CLEARS, _RESTORES = 1, 2


def _pixels(still: bytes) -> NDArray[Any]:
    import pyvips

    try:
        return np.atleast_3d(pyvips.Image.pngload_buffer(still, fail_on="error", unlimited=True).numpy())
    except pyvips.Error as error:
        raise DecodeError(error.message) from None


def _over(upper: NDArray[Any], lower: NDArray[Any]) -> NDArray[Any]:
    """Both have straight alpha as their last channel."""
    top, bottom = to_unit(upper), to_unit(lower)
    own, behind = top[..., -1:], bottom[..., -1:] * (1 - top[..., -1:])
    alpha = own + behind
    colour = (top[..., :-1] * own + bottom[..., :-1] * behind) / np.where(alpha > 0, alpha, 1)
    return np.where(own > 0, from_unit(np.dstack([colour, alpha]), upper.dtype), lower)


@dataclass
class DeepApngDecoder:
    path: Path

    def header(self) -> Header:
        return PillowDecoder(self.path).header()._replace(sample="uint16")

    def frames(self) -> Generator[Bitmap, None, None]:
        header = self.header()
        with pillow.opened(self.path) as image, self.path.open("rb") as file:
            metadata = replace(png.read_metadata(file), plays=image.info["loop"])
            shape, stills = image.size[::-1], png.stills(file)
        if len(stills) < header.frames:
            raise DecodeError("it is cut off")
        orientation, canvas = metadata.orientation, None
        metadata = metadata.made_upright(header.size, orientation)
        for control, still in stills[: header.frames]:
            pixels = _pixels(still)
            width, height, left, top, count, rate, disposal, blends = _CONTROL.unpack(control)
            canvas = np.zeros((*shape, pixels.shape[2]), np.uint16) if canvas is None else canvas
            region = canvas[top : top + height, left : left + width]
            if region.shape != pixels.shape:
                raise DecodeError("a frame lies outside the picture")
            before = region.copy()
            region[:] = _over(pixels, before) if blends and pixels.shape[2] in (2, 4) else pixels
            frame = split(upright(canvas.copy(), orientation), metadata)
            yield frame._replace(milliseconds=1000 * count / (rate or 100))
            if disposal in (_CLEARS, _RESTORES):
                region[:] = before if disposal == _RESTORES else 0
