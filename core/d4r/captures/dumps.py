"""The files of `dump/`: images and allocations as a launch left them. Their names say what they hold."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from d4r.errors import InputError
from d4r.graph.ops import Floats

RGB10A2 = 80
RGBA8 = 194


class PixelFormat(NamedTuple):
    name: str
    element: str
    channels: int | None = None
    """The number of elements in a pixel, where the format fixes it."""
    normalised: bool = False


FORMATS = {
    **{1 + step: PixelFormat(f"uint{8 << step}", f"<u{1 << step}") for step in range(3)},
    **{8 + step: PixelFormat(f"int{8 << step}", f"<i{1 << step}") for step in range(3)},
    16: PixelFormat("f16", "<f2"),
    32: PixelFormat("f32", "<f4"),
    RGB10A2: PixelFormat("rgb10a2", "<u4", 1),
    **{
        first + step: PixelFormat(name, element, 1 << step, normalised=True)
        for first, name, element in (
            (192, "unorm8", "<u1"),
            (195, "unorm16", "<u2"),
            (198, "snorm8", "<i1"),
            (201, "snorm16", "<i2"),
        )
        for step in range(3)
    },
}
"""The keys are CUDA's array format numbers."""

_NAME = re.compile(
    r"launch-(?P<launch>[0-9]+)-(?P<kernel>.+)-arg(?P<offset>[0-9]+)-(?:"
    r"(?:texture|surface)-(?P<width>[0-9]+)x(?P<height>[0-9]+)x(?P<channels>[0-9]+)-fmt(?P<format>-?[0-9]+)"
    r"|buffer-base0x(?P<base>[0-9a-fA-F]+)\+0x(?P<delta>[0-9a-fA-F]+)-fmt-1)\.bin"
)


def check_length(path: Path, expected: int, because: str) -> None:
    if not path.is_file():
        raise InputError(f"{path} is missing; copy the capture again")
    if (size := path.stat().st_size) != expected:
        fault = "is truncated" if size < expected else "is too long"
        raise InputError(f"{path} {fault}: it has {size} bytes, and {because} {expected}; copy it again")


def unpack_unorm(words: NDArray[np.uint32], *bits: int) -> Floats:
    """Unpack H×W words to H×W×C values in 0..1, from fields of these widths, the lowest first."""
    shifts, limits = np.cumsum((0, *bits[:-1]), dtype=np.uint32), (1 << np.array(bits, np.uint32)) - 1
    values: Floats = (words[..., None] >> shifts & limits).astype(np.float32) / limits.astype(np.float32)
    return values


@dataclass(frozen=True)
class Dump:
    path: Path
    launch: int
    kernel: str
    offset: int
    """The argument's offset, in bytes."""


@dataclass(frozen=True)
class BufferDump(Dump):
    """A whole allocation, under the first argument that points into it."""

    base: int
    delta: int


@dataclass(frozen=True)
class ImageDump(Dump):
    width: int
    height: int
    channels: int
    format: int

    def check(self) -> PixelFormat:
        if self.format not in FORMATS:
            raise InputError(f"{self.path} has the unknown pixel format {self.format}")
        form = FORMATS[self.format]
        if not (self.width and self.height and 1 <= self.channels <= 4):
            raise InputError(f"{self.path} is no image: it needs some pixels, of 1 to 4 channels")
        pixel = np.dtype(form.element).itemsize * (form.channels or self.channels)
        shape = f"{self.width}×{self.height} pixels of {form.name} take"
        check_length(self.path, self.width * self.height * pixel, shape)
        return form

    def read(self) -> Floats:
        """Read an H×W×C array, as a kernel would sample it."""
        form = self.check()
        stored = np.fromfile(self.path, form.element).reshape(self.height, self.width, -1)
        if self.format == RGB10A2:
            return unpack_unorm(stored[..., 0], 10, 10, 10, 2)
        values = stored.astype(np.float32)
        return np.maximum(values / np.iinfo(stored.dtype).max, -1) if form.normalised else values


def parse_dump(path: Path) -> Dump | None:
    """Parse a dump's file name, or return None for any other name."""
    if not (name := _NAME.fullmatch(path.name)):
        return None
    owner = (path, int(name["launch"]), name["kernel"], int(name["offset"]))
    if name["base"]:
        return BufferDump(*owner, int(name["base"], 16), int(name["delta"], 16))
    return ImageDump(*owner, *(int(name[key]) for key in ("width", "height", "channels", "format")))
