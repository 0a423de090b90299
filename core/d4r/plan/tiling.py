"""Cuts a picture into overlapping windows whose results, cropped, are exactly the whole picture's."""

from collections.abc import Callable
from itertools import product
from typing import NamedTuple

from d4r.errors import InputError
from d4r_kernels.index import ceil_div

Objection = Callable[[int, int], str | None]
"""Names the limit that a window of this width and height would pass, if any."""


class Span(NamedTuple):
    """One tile along one axis, in input pixels: the window that is run, and the part that is kept."""

    window: slice
    kept: slice

    def source(self, scale: int) -> slice:
        """The window within an input that is `scale` times as large."""
        return slice(self.window.start * scale, self.window.stop * scale)

    def crop(self, scale: int) -> slice:
        """The kept part within the window's result."""
        first = self.window.start
        return slice((self.kept.start - first) * scale, (self.kept.stop - first) * scale)

    def destination(self, scale: int) -> slice:
        return slice(self.kept.start * scale, self.kept.stop * scale)


class Tiling(NamedTuple):
    window: tuple[int, int]
    """Width and height. All windows have one size, so that one recording serves them all."""
    tiles: list[tuple[Span, Span]]
    """Rows, then columns."""


def _window(length: int, tile: int, reach: int) -> int:
    return min(length, tile + 2 * reach)


def _spans(length: int, tile: int, reach: int) -> list[Span]:
    window = _window(length, tile, reach)
    if window == length:
        return [Span(slice(0, length), slice(0, length))]
    spans = []
    for start in range(0, length, tile):
        # Windows at the edge slide inward, for the network must see the true edge there.
        first = min(max(start - reach, 0), length - window)
        spans.append(Span(slice(first, first + window), slice(start, min(start + tile, length))))
    return spans


def cut(width: int, height: int, reach: int, objection: Objection, tile: int | None = None) -> Tiling:
    """Tiles of `tile` pixels before the overlap, or as large as `objection` lets them be."""
    across, down = min(width, tile or width), min(height, tile or height)
    while limit := objection(_window(width, across, reach), _window(height, down, reach)):
        if across == down == 1:
            raise InputError(f"even the smallest tile of this model would pass {limit}")
        if across >= down:
            across = _smaller(width, across)
        else:
            down = _smaller(height, down)
    window = (_window(width, across, reach), _window(height, down, reach))
    return Tiling(window, list(product(_spans(height, down, reach), _spans(width, across, reach))))


def _smaller(length: int, tile: int) -> int:
    """The next smaller tile that divides `length` evenly, so that no window is mostly wasted."""
    return ceil_div(length, ceil_div(length, tile - 1))
