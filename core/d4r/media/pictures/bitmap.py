"""A picture in memory: a still, a frame of an animation, or a page."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from d4r.media.pictures.exif import TRANSPOSING
from d4r.media.pictures.metadata import Metadata
from d4r.pixels import bands
from d4r.reference import from_unit, to_unit


class Header(NamedTuple):
    size: tuple[int, int]
    """The size of the upright picture, or of its first page."""
    sample: str
    frames: int = 1
    has_pages: bool = False
    """True if the frames are pages or parts, which have no times and may differ in size."""
    is_cube: bool = False
    unread: tuple[str, ...] = ()
    """Each of these tells the user of something in the file that its decoder leaves out."""


class Channel(NamedTuple):
    """An H×W×1 plane that is neither colour nor alpha."""

    name: str
    values: NDArray[Any]
    stored: str = ""
    """OpenImageIO's name for the type that it had in its file."""


class Window(NamedTuple):
    left: int
    top: int
    width: int
    height: int

    @property
    def size(self) -> tuple[int, int]:
        return self.width, self.height

    def shared(self, other: "Window") -> tuple[slice, slice]:
        """The rows and columns of this window that the other has too."""
        left, top = other.left - self.left, other.top - self.top
        return (
            slice(max(top, 0), max(top + other.height, 0)),
            slice(max(left, 0), max(left + other.width, 0)),
        )


class Bitmap(NamedTuple):
    """Upright H×W×C arrays of uint8, uint16 or float32. float16 can be written too."""

    colour: NDArray[Any]
    alpha: NDArray[Any] | None = None
    is_premultiplied: bool = False
    metadata: Metadata = Metadata()
    further: tuple[Channel, ...] = ()
    windows: tuple[Window, Window] | None = None
    """Where an EXR's pixels lie, and what it displays."""
    names: tuple[str, ...] = ()
    """An EXR's names for the channels of colour and alpha."""
    milliseconds: float | None = None
    """How long a frame of an animation is shown."""

    @property
    def size(self) -> tuple[int, int]:
        return self.colour.shape[1], self.colour.shape[0]

    @property
    def planes(self) -> list[NDArray[Any]]:
        return [self.colour] if self.alpha is None else [self.colour, self.alpha]


def converted(pixels: NDArray[Any], sample: str) -> NDArray[Any]:
    if pixels.dtype == sample:
        return pixels
    result = np.empty(pixels.shape, sample)
    for rows in bands(pixels):
        values = to_unit(pixels[rows])
        result[rows] = from_unit(np.nan_to_num(values) if result.dtype.kind == "u" else values, sample)
    return result


def upright(pixels: NDArray[Any], orientation: int) -> NDArray[Any]:
    pixels = pixels.swapaxes(0, 1) if orientation in TRANSPOSING else pixels
    return pixels[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


def split(pixels: NDArray[Any], metadata: Metadata) -> Bitmap:
    """Take grey or RGB, with or without straight alpha."""
    pixels = np.atleast_3d(pixels)
    if pixels.shape[2] in (2, 4):
        return Bitmap(pixels[..., :-1], pixels[..., -1:], metadata=metadata)
    return Bitmap(pixels, metadata=metadata)
