"""Cuts a picture into overlapping windows. Where it can, their results, cropped, are the whole picture's."""

from collections.abc import Callable
from contextlib import suppress
from itertools import product
from typing import NamedTuple

from d4r.errors import InputError
from d4r.graph import Graph
from d4r.graph.fitting import size_rules
from d4r_kernels.index import ceil_div, round_up

Objection = Callable[[int, int], str | None]
"""Names the limit that a window of this width and height would pass, if any."""

_BLENDED_OVERLAP = 32
"""Input pixels on each side of a tile."""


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

    def widened(self, pixels: int) -> "Span":
        start, stop = (
            max(self.kept.start - pixels, self.window.start),
            min(self.kept.stop + pixels, self.window.stop),
        )
        return Span(self.window, slice(start, stop))


class Tiling(NamedTuple):
    window: tuple[int, int]
    """Width and height. All windows have one size, so that one recording serves them all."""
    tiles: list[tuple[Span, Span]]
    """Rows, then columns."""
    fade: int = 0
    """Tiles that are not exact are blended for so many input pixels on each side of a seam."""


def tile_graph(graph: Graph, width: int, height: int, objection: Objection, tile: int | None) -> Tiling:
    """Exact tiles if the graph has them, and they are not mostly overlap. Otherwise blended ones."""
    reach = max(graph.reach, size_rules(graph).minimum - 1)
    if graph.tiles_exactly:
        if reach <= _BLENDED_OVERLAP:
            return cut(width, height, reach, objection, tile, graph.period)
        with suppress(InputError):
            exact = cut(width, height, reach, objection, tile, graph.period)
            rows, columns = exact.tiles[0]
            if tile or 9 * rows.kept.stop * columns.kept.stop >= exact.window[0] * exact.window[1]:
                return exact
    period = graph.period if graph.period <= _BLENDED_OVERLAP else 1
    blended = cut(width, height, _BLENDED_OVERLAP, objection, tile, period)
    return blended._replace(fade=_BLENDED_OVERLAP // 2) if len(blended.tiles) > 1 else blended


def cut(
    width: int, height: int, reach: int, objection: Objection, tile: int | None = None, period: int = 1
) -> Tiling:
    """Tiles of `tile` pixels before the overlap, or as large as `objection` lets them be.

    Windows start at multiples of the `period`, and end as far past one as the picture does.
    """
    reach = round_up(reach, period)

    def window(length: int, tile: int) -> int:
        return min(length, round_up(tile, period) + 2 * reach + length % period)

    def spans(length: int, tile: int) -> list[Span]:
        size, step = window(length, tile), round_up(tile, period)
        if size == length:
            return [Span(slice(0, length), slice(0, length))]
        # Windows at the edge slide inward, for the network must see the true edge there.
        firsts = {start: min(max(start - reach, 0), length - size) for start in range(0, length, step)}
        return [
            Span(slice(first, first + size), slice(start, min(start + step, length)))
            for start, first in firsts.items()
        ]

    across, down = min(width, tile or width), min(height, tile or height)
    while limit := objection(window(width, across), window(height, down)):
        if across == down == 1:
            raise InputError(f"even the smallest tile of this model would pass {limit}")
        if across >= down:
            across = _smaller(width, across)
        else:
            down = _smaller(height, down)
    tiles = list(product(spans(height, down), spans(width, across)))
    return Tiling((window(width, across), window(height, down)), tiles)


def _smaller(length: int, tile: int) -> int:
    """The next smaller tile that divides `length` evenly, so that no window is mostly wasted."""
    return ceil_div(length, ceil_div(length, tile - 1))
