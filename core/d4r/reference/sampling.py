"""Reading images at any position. Positions and values are [component][y][x], with x before y."""

import numpy as np
from numpy.typing import NDArray

from d4r.graph.frame import FrameValues, Pair
from d4r.graph.ops import Floats
from d4r.graph.shapes import Size
from d4r.reference.bands import Indices
from d4r.reference.rounding import Doubles, Reals


def pair(values: Pair) -> Doubles:
    return np.array(values, np.float64).reshape(2, 1, 1)


def centres(x: Indices, y: Indices) -> Doubles:
    """Return the centres of the texels in these columns and rows."""
    return np.stack(np.meshgrid(x + 0.5, y + 0.5))


def rescale(positions: Doubles, source: Size, target: Size) -> Doubles:
    """Map one image's texels to another's. Dividing last keeps a position on a texel's edge exact."""
    return positions * pair(target) / pair(source)


def inside(positions: Doubles, size: Size) -> NDArray[np.bool_]:
    """Tell which positions lie in the image. Its edges count as inside."""
    return np.asarray(((positions >= 0) & (positions <= pair(size))).all(axis=0))


def channels_last(values: Reals) -> Reals:
    return np.moveaxis(values, 0, -1)


class Texture:
    """An image whose edge repeats for ever. Texel (x, y) has its centre at (x + ½, y + ½)."""

    def __init__(self, image: Floats) -> None:
        height, width, channels = image.shape
        self.size = (width, height)
        self._planes = np.ascontiguousarray(np.moveaxis(image, -1, 0)).reshape(channels, -1)

    def texel(self, x: Doubles, y: Doubles) -> Doubles:
        """The one that covers each position."""
        return self._read(self._index(x, 0), self._index(y, 1))

    def linear(self, positions: Doubles) -> Doubles:
        (left, right), (top, bottom), (across, down) = self._neighbours(positions, (0, 1))
        upper = self._read(left, top) * (1 - across) + self._read(right, top) * across
        lower = self._read(left, bottom) * (1 - across) + self._read(right, bottom) * across
        return np.asarray(upper * (1 - down) + lower * down)

    def cubic(self, positions: Doubles) -> Doubles:
        """Sample Catmull-Rom over 4×4 texels without the four corners, with weights scaled to sum to 1."""
        columns, rows, part = self._neighbours(positions, (-1, 0, 1, 2))
        rest = 1 - part
        before, after = -0.5 * part * rest**2, -0.5 * part**2 * rest
        own = 1 + part**2 * (1.5 * part - 2.5)
        weights = (before, own, 1 - before - own - after, after)
        colour, total = np.zeros((len(self._planes), *positions.shape[1:])), np.zeros(positions.shape[1:])
        for i, k in np.ndindex(4, 4):
            if i in (1, 2) or k in (1, 2):
                weight = weights[i][0] * weights[k][1]
                colour += weight * self._read(columns[i], rows[k])
                total += weight
        return colour / total

    def motion(self, positions: Reals, frame: FrameValues, target: Size) -> Doubles:
        """Take it for the frame's motion, and give the vectors in the pixels of an image of that size."""
        texels = self.texel(*positions.astype(np.float64))
        vectors = pair(frame.motion_scale) * (texels + pair(frame.motion_offset))
        return rescale(np.where(np.isfinite(vectors), vectors, 0), self.size, target)

    def _neighbours(
        self, positions: Doubles, steps: tuple[int, ...]
    ) -> tuple[list[Indices], list[Indices], Doubles]:
        """Give columns and rows, counted from the last centre before each position, and the way past it."""
        first = np.floor(positions - 0.5)
        columns, rows = ([self._index(first[axis] + step, axis) for step in steps] for axis in (0, 1))
        return columns, rows, positions - 0.5 - first

    def _index(self, coordinate: Doubles, axis: int) -> Indices:
        return coordinate.clip(0, self.size[axis] - 1).astype(np.intp)

    def _read(self, column: Indices, row: Indices) -> Doubles:
        return np.asarray(self._planes.take(row * self.size[0] + column, axis=1), np.float64)
