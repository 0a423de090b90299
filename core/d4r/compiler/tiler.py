"""Finds the segments and tiles that do the least work within a device's limits."""

import math
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from d4r.compiler.plan import Step, Stored
from d4r.compiler.signature import Signature
from d4r.compiler.survey import BYTE_COST, Candidate, Flow, Survey
from d4r.compiler.tiling import Cut, Lane, Limits, Ruler, Span, Tiling, rescaled_spans, unscaled
from d4r.errors import InputError
from d4r.graph import Graph, Sizes
from d4r.graph.shapes import Size
from d4r_kernels.index import ceil_div, round_up

Built = TypeVar("Built")

_LARGEST_TRANSFER, _LARGEST_WINDOW = 512 << 20, 64 << 20
"""A larger input or output stays on the host, and travels in windows of about this many bytes."""
_HOST_BYTE_COST, _LAUNCH_COST = 20_000, 2e9
"""A fast card does about so many floating-point operations in the time that these take."""
_GOOD_ENOUGH = 1.03
"""No better tiling is looked for than one that costs so many times the whole picture."""
_ATTEMPTS = 60

_Range = tuple[int, int]


class Tiler:
    """Cuts the frames of one graph, whose nodes are computed by these steps."""

    def __init__(self, graph: Graph, steps: Sequence[Step]) -> None:
        self._graph, self._flow = graph, Flow(graph, steps)

    def fit(
        self,
        signature: Signature,
        limits: Limits,
        tile: int | None,
        build: Callable[[Tiling], tuple[Built, Limits]],
        *,
        fixed_bytes: int = 0,
        host_bytes: float = math.inf,
        host_byte_cost: float = _HOST_BYTE_COST,
        has_device: bool = True,
    ) -> Built:
        """Return what `build` makes of the cheapest tiling whose needs are within the limits.

        The search only estimates those needs. So it aims lower each time that `build` finds them too high.
        More than `host_bytes` wait on the host between segments only if there is hardly another way.
        """
        sizes, side = signature.sizes, float(tile or math.inf)
        # What cannot be cut is better off with a long launch than with none.
        if not self._graph.can_tile or any(
            getattr(each.op, "border", "") == "wrap" for each in self._graph.nodes
        ):
            limits = limits._replace(flops=math.inf)
        is_pinned = not self._graph.can_tile or any(spec.is_on_device for _, spec in signature.arrays)
        travels_whole = is_pinned or max(each.bytes(sizes) for each in self._flow.ends) <= _LARGEST_TRANSFER
        if travels_whole and not signature.wraps and signature.bands == 1 and max(sizes.input) <= side:
            built, needs = build(self._whole(sizes))
            if not (passed := limits.passed_by(needs)):
                return built
            if not self._graph.can_tile:
                raise self._refusal(passed)

        search = _Search(self._flow, signature, host_bytes, host_byte_cost, has_device, is_pinned)
        aim, passed = limits, None
        for _ in range(_ATTEMPTS):
            if not (tiling := search.cheapest(aim._replace(memory=aim.memory - fixed_bytes), side)):
                break
            built, needs = build(tiling)
            if not (passed := limits.passed_by(needs)):
                return built
            shares = Limits(
                *(
                    min(0.92, most / need) if need > most else 1
                    for need, most in zip(needs, limits, strict=True)
                )
            )
            aim = Limits(*(each * share for each, share in zip(aim, shares, strict=True)))
            if shares.grid < 1:
                side = min(side, max(max(cut.window.input) for cut in tiling.cuts)) * max(shares.grid, 0.7)
        raise self._refusal(passed or search.obstacle(limits, side))

    def _whole(self, sizes: Sizes) -> Tiling:
        columns, rows = (
            [Lane(Span(0, 0, old), Span(0, 0, new))]
            for old, new in zip(sizes.input, sizes.output, strict=True)
        )
        flow = self._flow
        return Tiling(sizes, [Cut(flow.steps, flow.inputs, flow.outputs, sizes, columns, rows)], {})

    def _refusal(self, limit: str | None) -> InputError:
        if not self._graph.can_tile:
            return InputError(f"a temporal model cannot be tiled, and at this size it would pass {limit}")
        if not self._graph.is_local:
            return InputError(
                f"effects that move pixels cannot be tiled, and this picture would pass {limit}"
            )
        return InputError(f"even the smallest tile of this model would pass {limit}")


class _Route(NamedTuple):
    """The cheapest way to run the steps up to a boundary: its segments, each with its window."""

    cost: float
    segments: tuple[tuple[Candidate, Size], ...]


class _Search:
    """Picks among the candidates for one size. If `is_pinned`, the inputs and outputs stay on the device."""

    def __init__(
        self,
        flow: Flow,
        signature: Signature,
        host_bytes: float,
        byte_cost: float,
        has_device: bool,
        is_pinned: bool,
    ) -> None:
        self._flow, self._survey, self._bands = flow, Survey(flow, signature), signature.bands
        self._host_bytes, self._has_device, self._is_pinned = host_bytes, has_device, is_pinned
        self._host_byte_cost = byte_cost

    def cheapest(self, limits: Limits, side: float) -> Tiling | None:
        """Return the best tiling within the limits, if there is any."""
        found = []
        for on_host in self._placements(limits):
            if route := self._route(limits, side, on_host):
                found.append((route, on_host))
                if route.cost < _GOOD_ENOUGH * self._survey.cost:
                    break
        return self._tiling(*min(found, key=lambda each: each[0].cost)) if found else None

    def obstacle(self, limits: Limits, side: float) -> str | None:
        """Name the limit that leaves no tiling."""
        on_host = self._placements(limits)[-1]
        for alone in (Limits(buffer=limits.buffer), Limits(flops=limits.flops)):
            if not self._route(alone, side, on_host):
                return alone.passed_by(Limits(*[sys.float_info.max] * 4))
        return limits.passed_by(Limits(math.inf, 0, 0, 0))

    def _placements(self, limits: Limits) -> list[frozenset[Stored]]:
        """List the sets of tensors to try on the host: those that the device cannot hold, the large, all."""

        def on_host(most: float) -> frozenset[Stored]:
            for_ends = math.inf if self._is_pinned else min(most, _LARGEST_TRANSFER) * (self._bands == 1)
            sizes = self._survey.bytes.items()
            return frozenset(each for each, size in sizes if size > (for_ends if each in ends else most))

        if not self._has_device:
            return [frozenset(self._survey.bytes)]
        ends, largest = self._flow.ends, (limits.memory, limits.memory / 8, 0)
        return list(dict.fromkeys(on_host(min(limits.buffer, each)) for each in largest))

    def _route(self, limits: Limits, side: float, on_host: frozenset[Stored]) -> _Route | None:
        best = {0: _Route(0, ())}
        for each in self._survey.candidates:
            earlier, rival = best.get(each.first), best.get(each.stop)
            if not earlier or (rival and rival.cost <= earlier.cost + each.cost):
                continue
            if window := self._window(each, limits, side, on_host):
                cost = earlier.cost + self._cost(each, window, on_host)
                if not rival or cost < rival.cost:
                    best[each.stop] = _Route(cost, (*earlier.segments, (each, window)))
        return best.get(len(self._flow.steps))

    def _cost(self, segment: Candidate, window: Size, on_host: frozenset[Stored]) -> float:
        tiles = math.prod(map(Ruler.count, segment.rulers, window))
        repeats = tiles * math.prod(window) / math.prod(each.length for each in segment.rulers)
        travelling = segment.crossing & on_host
        copies = self._host_byte_cost * self._survey.total(travelling)
        if self._survey.total(travelling - self._flow.ends) > self._host_bytes:
            copies *= 1000
        copies += 2 * BYTE_COST * self._survey.total(segment.crossing) * (tiles > 1)
        launches = tiles * (segment.stop - segment.first + len(segment.crossing))
        return repeats * (segment.cost + copies) + _LAUNCH_COST * launches

    def _window(
        self, segment: Candidate, limits: Limits, side: float, on_host: frozenset[Stored]
    ) -> Size | None:
        """Return a segment's best window, if any is within the limits."""
        flow, survey, needs, rulers = self._flow, self._survey, segment.needs, segment.rulers
        travelling, held = segment.crossing & on_host, survey.total(flow.ends - on_host)
        # If the segment runs whole, its own needs count the tensors at its ends.
        if travelling or needs.memory + held > limits.memory:
            held += survey.total((flow.live[segment.first] | flow.live[segment.stop]) - on_host - flow.ends)
        share = min(
            (limits.memory - held) / needs.memory,
            limits.buffer / needs.buffer,
            limits.flops / max(needs.flops, 1),
        )
        # Windows that travel are kept small, unless their halos would then be much of them.
        staged = _LARGEST_WINDOW / max((survey.bytes[each] for each in travelling), default=1)
        small = max(staged, math.prod(8 * (each.before + each.after + 1) / each.length for each in rulers))
        longest = (min(rulers[0].length, side), min(rulers[1].length / self._bands, side))
        return (_best_window(rulers, small, longest) if small < share else None) or _best_window(
            rulers, share, longest
        )

    def _tiling(self, route: _Route, on_host: frozenset[Stored]) -> Tiling:
        """It is laid out from the end, since each band must make all that its later segments read."""
        down = route.segments[-1][0].rulers[1]
        height = round_up(ceil_div(down.length, self._bands), down.period)
        bands = [(top, top + height) for top in range(0, down.length, height)]
        cuts: list[Cut] = []
        for segment, window in reversed(route.segments):
            cuts.insert(0, self._cut(segment, window, bands))
            bands = [self._rows_read(cuts[0], band, segment.rulers[1]) for band in range(len(bands))]
        crossing = {each for cut in cuts for each in (*cut.reads, *cut.writes)}
        return Tiling(self._survey.sizes, cuts, self._survey.margins, on_host & crossing)

    def _rows_read(self, cut: Cut, band: int, down: Ruler) -> _Range:
        """Return the rows under a band's windows. Stale values, even in a halo, might overflow."""
        if self._bands == 1:
            return 0, sys.maxsize
        rows, sizes = [each for each in cut.rows if each.band == band], self._survey.sizes
        top, bottom = rows[0].input.origin, rows[-1].input.origin + cut.window.input[1]
        for length in (each.grid[0] for each in cut.reads):
            height = length.at(cut.window[length.of_output][1])
            if length.of_output:
                wanted = rows[0].output.origin, rows[-1].output.origin + height
                first, last = unscaled(*wanted, sizes.input[1], sizes.output[1])
                top, bottom = min(top, first + cut.margin), max(bottom, last + cut.margin)
            elif length.ratio:  # A padded tensor reaches beyond the input's window.
                bottom = max(bottom, rows[-1].input.origin + math.ceil(height / length.ratio))
        return top - top % down.period, round_up(bottom, down.period)

    def _cut(self, segment: Candidate, window: Size, bands: Sequence[_Range]) -> Cut:
        flow, sizes, margin = self._flow, self._survey.sizes, self._survey.step_margins[segment.first]
        steps = flow.steps[segment.first : segment.stop]
        reads = dict.fromkeys(
            each for step in steps for each in step.reads if each in flow.live[segment.first]
        )
        writes = [each for step in steps for each in step.results if each in segment.crossing]

        def lanes(side: int, ranges: Sequence[_Range]) -> tuple[int, list[Lane]]:
            ruler = segment.rulers[side]
            banded = [
                (span, band)
                for band, (start, stop) in enumerate(ranges)
                for span in ruler.spans(window[side], start, min(stop, ruler.length))
            ]
            length, rescaled = rescaled_spans(
                [span for span, _ in banded], margin, sizes.input[side], sizes.output[side]
            )
            return length, [
                Lane(span, output, band) for (span, band), output in zip(banded, rescaled, strict=True)
            ]

        (width, columns), (height, rows) = lanes(0, [(0, sys.maxsize)]), lanes(1, bands)
        return Cut(steps, list(reads), writes, Sizes(window, (width, height)), columns, rows, margin)


def _best_window(rulers: Sequence[Ruler], share: float, longest: tuple[float, float]) -> Size | None:
    """Return the window that repeats the least work, of those with at most this share of the pixels.

    Before the overlap, its sides are no more than the `longest`.
    """
    across, down = rulers
    area = max(share, 0) * across.length * down.length
    widest, tallest = map(Ruler.window, rulers, longest)
    if widest * tallest <= area:
        return across.fitting(widest) or widest, down.fitting(tallest) or tallest
    widths = {widest, across.window(1), area / tallest, *(each * math.sqrt(area) for each in (0.7, 1, 1.4))}
    windows = [
        (width, height)
        for most in sorted(widths)
        if (width := across.fitting(min(most, widest)))
        and (height := down.fitting(min(area / width, tallest)))
    ]
    return min(
        windows,
        key=lambda each: math.prod(map(Ruler.count, rulers, each)) * (math.prod(each) + 64),
        default=None,
    )
