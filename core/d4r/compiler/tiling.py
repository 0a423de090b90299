"""How a frame is cut: into segments of steps, and each segment into tiles. The result is always exact.

A tile is run like a small picture. Its window overlaps its neighbours' by the segment's halo, and only the
part that no cut edge has spoilt is kept. Pairs are x and then y.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from d4r.compiler.plan import Step, Stored
from d4r.executable import Crop
from d4r.graph.frame import TilePlace
from d4r.graph.shapes import Size, Sizes
from d4r_kernels.index import ceil_div, round_up


class Limits(NamedTuple):
    """What a device allows, or what an executable needs."""

    memory: float = math.inf
    buffer: float = math.inf
    """One buffer has so many bytes."""
    grid: float = math.inf
    """A launch has so many workgroups along an axis."""
    flops: float = math.inf
    """One launch does so much work."""

    def passed_by(self, needs: "Limits") -> str | None:
        """Name the limit that these needs pass by the most, if they pass any."""
        names = (
            f"the memory budget of {self.memory / 1e6:.4g} MB",
            f"the device's limit of {self.buffer:.0f} bytes in a buffer",
            f"the device's limit of {self.grid:.0f} workgroups along an axis",
            "the time that one launch may take",
        )
        excess, name = max(
            zip((need / most for need, most in zip(needs, self, strict=True)), names, strict=True)
        )
        return name if excess > 1 else None


class Span(NamedTuple):
    """One tile along one axis: where its window starts, and the range that it keeps."""

    origin: int
    start: int
    stop: int


class Lane(NamedTuple):
    """A row or a column of tiles, in the input's pixels and in the output's."""

    input: Span
    output: Span
    band: int = 0


@dataclass(frozen=True, eq=False)
class Cut:
    """A segment's steps and tiles. All windows have one size, so that one recording serves them all."""

    steps: Sequence[Step]
    reads: Sequence[Stored]
    """These come from earlier segments, or are inputs."""
    writes: Sequence[Stored]
    """These go to later segments, or are outputs."""
    window: Sizes
    columns: Sequence[Lane]
    rows: Sequence[Lane]
    margin: int = 0
    """Its tiles cover so many more pixels on each side than the picture, which repeats there."""


class Part(NamedTuple):
    """One tile of a cut: where it lies, where it reads each window, and what it keeps of each."""

    place: TilePlace
    origins: tuple[Size, ...]
    crops: tuple[Crop, ...]
    band: int


@dataclass(frozen=True, eq=False)
class Tiling:
    sizes: Sizes
    cuts: Sequence[Cut]
    margins: Mapping[Stored, int]
    """These tensors between segments are kept with a margin."""
    on_host: frozenset[Stored] = frozenset()
    """These inputs, outputs and tensors between segments wait on the host. The others stay on the device."""

    def size(self, stored: Stored) -> Size:
        """Return the whole size of an input, an output or a tensor between segments."""
        return stored.grid.size(padded(self.sizes, self.margins.get(stored, 0)))

    def parts(self, cut: Cut) -> Iterator[Part]:
        columns, rows = (
            [
                (lane, [self._along(cut, each, lane, side) for each in (*cut.reads, *cut.writes)])
                for lane in lanes
            ]
            for side, lanes in enumerate((cut.columns, cut.rows))
        )
        for row, down in rows:
            for column, across in columns:
                spans = list(zip(across, down, strict=True))
                origins = tuple((x.origin, y.origin) for x, y in spans[: len(cut.reads)])
                crops = tuple(
                    Crop(
                        (x.start - x.origin, y.start - y.origin),
                        (x.stop - x.start, y.stop - y.start),
                        (x.start, y.start),
                    )
                    if x.start < x.stop and y.start < y.stop
                    else Crop((0, 0), (0, 0), (0, 0))
                    for x, y in spans[len(cut.reads) :]
                )
                corner = (column.input.origin - cut.margin, row.input.origin - cut.margin)
                place = TilePlace(
                    Sizes(corner, (column.output.origin, row.output.origin)), self.sizes, cut.margin
                )
                if any(any(crop.size) for crop in crops):
                    yield Part(place, origins, crops, row.band)

    def _along(self, cut: Cut, stored: Stored, lane: Lane, side: int) -> Span:
        """Return a tile's span in a tensor's own pixels."""
        length, whole = stored.grid[1 - side], self.size(stored)[side]
        end = padded(self.sizes, cut.margin)[length.of_output][side]
        shift = 0 if length.of_output else self.margins.get(stored, 0) - cut.margin
        span = lane.output if length.of_output else lane.input
        origin, start, stop = (math.ceil((each + shift) * length.ratio) for each in span)
        return Span(
            origin, max(start, 0), whole if span.stop == end or not length.ratio else min(stop, whole)
        )


def padded(sizes: Sizes, margin: int) -> Sizes:
    return Sizes((sizes.input[0] + 2 * margin, sizes.input[1] + 2 * margin), sizes.output)


class Ruler(NamedTuple):
    """One axis of a segment, in the input's pixels.

    Windows start at multiples of the `period`, and end as far past one as the picture does. So strides and
    padding treat a window as they treat the whole picture. The halos are multiples of the period too.
    """

    length: int
    period: int
    before: int
    after: int
    shortest: int = 1

    def window(self, step: float) -> int:
        """Return the window of tiles that advance by this step."""
        advance = round_up(max(math.ceil(step), self.shortest - self.before - self.after, 1), self.period)
        return min(self.length, advance + self.before + self.after + self.length % self.period)

    def count(self, window: int) -> int:
        advance = window - self.before - self.after - self.length % self.period
        return 1 if window == self.length else ceil_div(self.length - window, advance) + 1

    def fitting(self, longest: float) -> int | None:
        """Return the shortest window that needs no more tiles than the longest one allowed, if any is."""
        if longest >= self.length:
            return self.length
        overlap = self.before + self.after + self.length % self.period
        step = (longest - overlap) // self.period * self.period
        if step < 1 or self.window(step) > longest:
            return None
        return self.window((self.length - overlap) / self.count(self.window(step)))

    def spans(self, window: int, start: int, stop: int) -> Iterator[Span]:
        """Cover a range. Windows at its ends slide inward, since a network must see a picture's true edge."""
        reached = min(stop + self.after + self.length % self.period, self.length)
        last = min(max(reached - window, start - self.before, 0), self.length - window)
        while start < stop:
            origin = min(max(start - self.before, 0), last)
            end = origin + window
            end = min(stop, end if end == self.length else end - self.length % self.period - self.after)
            yield Span(origin, start, end)
            start = end


def rescaling_reach(old: int, new: int, scale: int) -> int:
    """Count the input pixels under a rescaling's filter, and those that `rescaled_spans` may add."""
    return math.ceil(2 * max(1 / scale, old / new) + 5 * old / new) + 1


def rescaled_spans(spans: Sequence[Span], margin: int, old: int, new: int) -> tuple[int, list[Span]]:
    """Return the window and the spans in a result of another length.

    They start on even pixels, and overlap by two, for chroma's sake.
    """

    def moved(place: int) -> int:
        return new if place - margin >= old else max(place - margin, 0) * new // old // 2 * 2

    kept = [(moved(span.start), moved(span.stop)) for span in spans]
    window = min(new, round_up(max(stop - start for start, stop in kept), 2) + 2 + new % 2)
    return window, [Span(min(max(start - 2, 0), new - window), start, stop) for start, stop in kept]


def unscaled(start: int, stop: int, old: int, new: int) -> tuple[int, int]:
    """Return a range of the input for which `rescaled_spans` keeps at least this range of the result."""
    return start * old // new, ceil_div((stop + 2) * old, new)
