"""Cuts a picture into overlapping windows. Where it can, their results, cropped, are the whole picture's."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from fractions import Fraction
from math import ceil, inf, lcm, prod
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
    """One tile along one axis: the window that is run, and the part that is kept."""

    window: slice
    kept: slice

    @property
    def length(self) -> int:
        return int(self.window.stop - self.window.start)

    @property
    def keeps_any(self) -> bool:
        return bool(self.kept.stop > self.kept.start)

    @property
    def crop(self) -> slice:
        """The kept part within the window."""
        return slice(self.kept.start - self.window.start, self.kept.stop - self.window.start)

    def times(self, ratio: Fraction | int) -> "Span":
        """In a picture that is so many times as long, rounded up."""
        top, bottom = ratio.as_integer_ratio()
        return Span(*(slice(part.start * top // bottom, ceil_div(part.stop * top, bottom)) for part in self))

    def widened(self, pixels: int, length: int) -> "Span":
        start = max(self.kept.start - pixels, self.window.start, 0)
        return Span(self.window, slice(start, min(self.kept.stop + pixels, self.window.stop, length)))


class Tiling(NamedTuple):
    """In input pixels. All windows have one size, so that one recording serves them all."""

    rows: list[Span]
    columns: list[Span]
    fade: int = 0
    """Tiles that are not exact are blended for so many pixels on each side of a seam."""

    @property
    def window(self) -> tuple[int, int]:
        return self.columns[0].length, self.rows[0].length


class Demands(NamedTuple):
    """What tiles must allow for besides the network."""

    reach: int = 0
    period: int = 1
    wraps: bool = False
    """Whether windows reach beyond the picture, where it repeats."""
    pixels: int | None = None
    """A window should have no more, unless that makes tiles inexact or mostly overlap."""


_NO_DEMANDS = Demands()


def tile_graph(
    graph: Graph,
    width: int,
    height: int,
    objection: Objection,
    tile: int | None,
    demands: Demands = _NO_DEMANDS,
) -> Tiling:
    """Exact tiles if the graph has them, and they are not mostly overlap. Otherwise blended ones."""
    reach = max(graph.reach, size_rules(graph).minimum - 1)
    period = lcm(graph.period, demands.period)
    if graph.tiles_exactly:
        wide = reach + demands.reach
        most = max(demands.pixels, (8 * (wide + period)) ** 2) if demands.pixels else inf

        def or_large(across: int, down: int) -> str | None:
            return "its size" if across * down > most else objection(across, down)

        if reach <= _BLENDED_OVERLAP:
            return cut(width, height, wide, or_large, tile, period, demands.wraps)
        with suppress(InputError):
            exact = cut(width, height, wide, or_large, tile, period, demands.wraps)
            if (
                tile
                or demands.wraps
                or 9 * exact.rows[0].kept.stop * exact.columns[0].kept.stop >= prod(exact.window)
            ):
                return exact
    period = period if period <= _BLENDED_OVERLAP else demands.period
    blended = cut(width, height, _BLENDED_OVERLAP + demands.reach, objection, tile, period, demands.wraps)
    return (
        blended._replace(fade=_BLENDED_OVERLAP // 2) if blended.rows[1:] or blended.columns[1:] else blended
    )


def _spans_at(kept: Sequence[slice], reach: int, size: int, length: int) -> list[Span]:
    """Windows at the edge slide inward, for a network must see the true edge there."""
    firsts = (min(max(part.start - reach, 0), length - size) for part in kept)
    return [Span(slice(first, first + size), part) for first, part in zip(firsts, kept, strict=True)]


def rescaling_reach(old: int, new: int, scale: int) -> int:
    """In input pixels: the filter's radius, and the pixels that `rescaled_spans` may add to a tile."""
    return ceil(2 * max(1 / scale, old / new) + 5 * old / new) + 1


def rescaled_spans(spans: Sequence[Span], old: int, new: int) -> list[Span]:
    """In a result of another length. They start on even pixels, and overlap by two, for chroma's sake."""

    def moved(place: int) -> int:
        return new if place == old else place * new // old // 2 * 2

    kept = [slice(moved(span.kept.start), moved(span.kept.stop)) for span in spans]
    size = min(new, round_up(max(part.stop - part.start for part in kept), 2) + 2 + new % 2)
    return _spans_at(kept, 2, size, new)


def cut(
    width: int,
    height: int,
    reach: int,
    objection: Objection,
    tile: int | None = None,
    period: int = 1,
    wraps: bool = False,
) -> Tiling:
    """Tiles of `tile` pixels before the overlap, or as large as `objection` lets them be.

    Windows start at multiples of the `period`, and end as far past one as the picture does.
    """
    reach = round_up(reach, period)

    def window(length: int, tile: int) -> int:
        size = round_up(tile, period) + 2 * reach
        return size if wraps else min(length, size + length % period)

    def spans(length: int, tile: int) -> list[Span]:
        size = window(length, tile)
        step = length if size == length and not wraps else round_up(tile, period)
        kept = [slice(start, min(start + step, length)) for start in range(0, length, step)]
        if wraps:
            return [Span(slice(part.start - reach, part.start - reach + size), part) for part in kept]
        return _spans_at(kept, reach, size, length)

    across, down = min(width, tile or width), min(height, tile or height)
    while limit := objection(window(width, across), window(height, down)):
        if across == down == 1:
            raise InputError(f"even the smallest tile of this model would pass {limit}")
        if across >= down:
            across = _smaller(width, across)
        else:
            down = _smaller(height, down)
    return Tiling(spans(height, down), spans(width, across))


def _smaller(length: int, tile: int) -> int:
    """The next smaller tile that divides `length` evenly, so that no window is mostly wasted."""
    return ceil_div(length, ceil_div(length, tile - 1))
