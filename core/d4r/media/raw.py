"""Images with no header and no padding: rows from the top, channels last, little-endian."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from d4r.errors import InputError
from d4r.graph.shapes import Size


@dataclass(frozen=True)
class RawImage:
    path: Path
    channels: int
    bits: int

    def length(self, size: Size) -> int:
        """Return the file's length in bytes for a size."""
        return size[0] * size[1] * self.channels * self.bits // 8

    def covers(self, size: Size) -> bool:
        return self.path.stat().st_size == self.length(size)

    def read(self, size: Size) -> NDArray[Any]:
        """Read an H×W×C array."""
        pixels = np.empty((size[1], size[0], self.channels), f"<f{self.bits // 8}")
        with self.path.open("rb") as file:
            if file.readinto(pixels.data) != pixels.nbytes or file.read(1):
                raise InputError(f"{self.path} changed while the frames were running")
        return pixels
