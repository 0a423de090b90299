"""Finds the segments and tiles that do the least work within a device's limits."""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple, TypeVar

from d4r.compiler.halos import Halo, halos
from d4r.compiler.plan import Step, Stored
from d4r.compiler.signature import Signature
from d4r.compiler.tiling import Cut, Lane, Limits, Ruler, Tiling, padded, rescaled_spans, rescaling_reach
from d4r.errors import InputError
from d4r.graph import Graph, Sizes
from d4r.graph.conversions import Rescale
from d4r.graph.fitting import size_rules
from d4r.graph.shapes import Size
from d4r_kernels.index import round_up

Built = TypeVar("Built")

_LARGEST_TRANSFER, _LARGEST_WINDOW = 512 << 20, 64 << 20
"""A larger input or output stays on the host, and travels in windows of about this many bytes."""
_BYTE_COST, _HOST_BYTE_COST, _LAUNCH_COST = 100, 20_000, 2e9
"""A fast card does about so many floating-point operations in the time that these take."""
_MOST_BOUNDARIES = 48
"""Only so many places are tried for a boundary, besides those that some step forces."""
_ATTEMPTS = 60


class Tiler:
    """What does not depend on a frame's size is worked out once, and only if some frame must be cut."""

    def __init__(self, graph: Graph, steps: Sequence[Step]) -> None:
        self.graph, self.steps = graph, steps
        self.born = {each: at for at, step in enumerate(steps) for each in step.results}
        self.dies = {each: at for at, step in enumerate(steps) for each in (*step.reads, *step.results)}
        self.inputs = [each for each in self.dies if each not in self.born and each.name in graph.inputs]
        self.outputs = list({each.name: each for each in self.born if each.name in graph.outputs}.values())

    @cached_property
    def halos(self) -> list[tuple[Halo, ...]]:
        return halos(self.graph, self.steps)

    @cached_property
    def shortest(self) -> int:
        return size_rules(self.graph).minimum

    def fit(
        self,
        signature: Signature,
        limits: Limits,
        tile: int | None,
        build: Callable[[Tiling], tuple[Built, Limits]],
        *,
        fixed_bytes: int = 0,
        has_device: bool = True,
    ) -> Built:
        """Return what `build` makes of the cheapest tiling whose needs are within the limits.

        The search only estimates those needs. So it aims lower each time that `build` finds them too high.
        """
        sizes, can_tile = signature.sizes, self.graph.can_tile
        is_pinned = not can_tile or any(spec.is_on_device for _, spec in signature.arrays)
        passed = None
        if not signature.wraps and signature.bands == 1 and max(sizes.input) <= (tile or math.inf):
            ends = (*self.inputs, *self.outputs)
            rulers = [Ruler(length, 1, 0, 0) for length in sizes.input]
            cut = _cut(self.steps, self.inputs, self.outputs, sizes, 0, rulers, sizes.input)
            built, needs = build(Tiling(sizes, [cut], {}))
            # A frame that cannot be cut is better off with a long launch than with none.
            passed = limits.passed_by(needs if can_tile else needs._replace(flops=0))
            if not passed and (is_pinned or max(each.bytes(sizes) for each in ends) <= _LARGEST_TRANSFER):
                return built
            if not can_tile:
                raise InputError(f"a temporal model cannot be tiled, and at this size it would pass {passed}")
        search, aim, side = _Search(self, signature), limits, float(tile or math.inf)
        for _ in range(_ATTEMPTS):
            spare = aim._replace(memory=aim.memory - fixed_bytes)
            largest = [min(aim.buffer, aim.memory), min(aim.buffer, aim.memory / 8), 0] if has_device else [0]
            tiling = search.cheapest(spare, side, largest, is_pinned and has_device)
            if not tiling:
                passed = passed if aim != limits else search.obstacle(limits, side)
                break
            built, needs = build(tiling)
            if not (passed := limits.passed_by(needs)):
                return built
            shares = [
                min(0.92, most / need) if need > most else 1 for need, most in zip(needs, limits, strict=True)
            ]
            aim = Limits(*(each * share for each, share in zip(aim, shares, strict=True)))
            if needs.grid > limits.grid:
                side = min(side, max(max(cut.window.input) for cut in tiling.cuts)) * max(shares[2], 0.7)
        if not self.graph.is_local:
            raise InputError(
                f"effects that move pixels cannot be tiled, and this picture would pass {passed}"
            )
        raise InputError(f"even the smallest tile of this model would pass {passed}")


class _Choice(NamedTuple):
    """The cheapest way to run the steps up to a boundary. Its last segment starts at `first`."""

    cost: float
    first: int
    rulers: Sequence[Ruler]
    window: Size


class _Search:
    """Tries the segments between each two boundaries, for one size. Boundary n lies before step n."""

    def __init__(self, tiler: Tiler, signature: Signature) -> None:
        graph, steps = tiler.graph, tiler.steps
        self._tiler, self._sizes, self._bands = tiler, signature.sizes, signature.bands
        self._ends = {*tiler.inputs, *tiler.outputs}
        self._halos = list(tiler.halos)
        nodes, rescaling = {node.name: node.op for node in graph.nodes}, 0
        for at, step in enumerate(steps):
            for op in (op for name in step.nodes if isinstance(op := nodes[name], Rescale)):
                reach = rescaling_reach(
                    self._sizes.input[1 - op.axis], self._sizes.output[1 - op.axis], op.scale
                )
                self._halos[at] = tuple(
                    Halo(reach, reach) if side != op.axis else Halo() for side in range(2)
                )
                rescaling = max(rescaling, reach)

        # A picture that wraps round is run with a margin, up to the effects that move pixels.
        reach = max(axis.reach for axis in graph.axes) + rescaling
        margin = round_up(reach, graph.period) if signature.wraps else 0
        bare: set[Stored] = set()
        self._step_margins = []
        for step in steps:
            is_bare = not all(nodes[name].is_local for name in step.nodes) or not bare.isdisjoint(step.reads)
            bare.update(step.results * is_bare)
            self._step_margins.append(0 if is_bare else margin)
        bare.update(self._ends, *(step.reads for step in steps if step.results[0] in bare))
        self._margins = {each: margin for each in tiler.dies if margin and each not in bare}

        whole = padded(self._sizes, margin)
        self._bytes = {each: each.bytes(whole) for each in tiler.dies}
        self._live: list[set[Stored]] = [set() for _ in range(len(steps) + 1)]
        """These tensors cross each boundary."""
        for each, last in tiler.dies.items():
            for at in range(tiler.born.get(each, -1) + 1, last + 1):
                self._live[at].add(each)
        self._flops = [step.flops(whole) for step in steps]
        self._peaks = [
            self._total({*live, *step.results}) for live, step in zip(self._live, steps, strict=False)
        ]
        self._largest = [max(map(self._bytes.__getitem__, (*step.reads, *step.results))) for step in steps]
        traffic = (self._total({*step.reads, *step.results}) for step in steps)
        costs = (flops + _BYTE_COST * moved for flops, moved in zip(self._flops, traffic, strict=True))
        self._costs = list(accumulate(costs, initial=0))
        self._boundaries = self._candidates()
        self._segments = {first: list(self._extended(first)) for first in self._boundaries[:-1]}

    def _total(self, tensors: set[Stored]) -> int:
        return sum(map(self._bytes.__getitem__, tensors))

    def _candidates(self) -> list[int]:
        """Take the boundaries that steps force, and of each stretch the one that the fewest bytes cross."""
        count = len(self._tiler.steps)
        forced = {0, count}
        for at, halo in enumerate(self._halos):
            if any(each.needs_whole for each in halo):
                forced |= {at, at + 1}
            if at and self._step_margins[at] != self._step_margins[at - 1]:
                forced.add(at)
            if at and self._largest[at] > 2 * max(self._largest[:at]):
                forced |= {at - 1, at}
        stretch = math.ceil(count / _MOST_BOUNDARIES)
        stretches = (range(first, min(first + stretch, count)) for first in range(0, count, stretch))
        return sorted(forced | {min(each, key=lambda at: self._total(self._live[at])) for each in stretches})

    def _extended(self, first: int) -> Iterator[tuple[int, list[Ruler], Limits]]:
        """Yield each boundary that a segment from `first` can end at, with its axes and whole needs."""
        tiler, margin = self._tiler, self._step_margins[first]
        spoilt: list[dict[Stored, tuple[float, float]]] = [{}, {}]
        needs_whole, peak, largest, flops = [False, False], 0, 0, 0
        outputs: list[Stored] = []
        for start, stop in pairwise(each for each in self._boundaries if each >= first):
            if self._step_margins[start] != margin:
                return
            for at in range(start, stop):
                step = tiler.steps[at]
                outputs += [each for each in step.results if each in self._ends]
                for side, halo in enumerate(self._halos[at]):
                    given = [(0.0, 0.0), *(spoilt[side][each] for each in step.reads if each in spoilt[side])]
                    before, after = map(max, zip(*given, strict=True))
                    spoilt[side].update(
                        dict.fromkeys(step.results, (before + halo.before, after + halo.after))
                    )
                    needs_whole[side] |= halo.needs_whole
            peak, largest = max(peak, *self._peaks[start:stop]), max(largest, *self._largest[start:stop])
            flops = max(flops, *self._flops[start:stop])
            writes = [each for each in (*self._live[stop], *outputs) if each in spoilt[0]]
            rulers = []
            for side, length in enumerate(padded(self._sizes, margin).input):
                before = after = 0.0
                varying = [(each, own) for each in writes if (own := each.grid[1 - side]).ratio]
                for each, own in varying:
                    lost = 0 if own.of_output or not own.offset else -float(own.offset / own.ratio)
                    before, after = (
                        max(before, spoilt[side][each][0]),
                        max(after, spoilt[side][each][1] + lost),
                    )
                period = tiler.graph.period
                before, after = (round_up(math.ceil(each - 1e-6), period) for each in (before, after))
                shortest = length if needs_whole[side] or not varying else tiler.shortest
                rulers.append(Ruler(length, period, before, after, shortest))
            yield stop, rulers, Limits(peak, largest, 0, flops)

    def cheapest(
        self, limits: Limits, side: float, largest: Sequence[float], is_pinned: bool
    ) -> Tiling | None:
        """Return the best tiling within the limits, if there is any.

        One is tried for each of the `largest` sizes that a tensor between segments may have on the device.
        """
        found = []
        for most in dict.fromkeys(largest):
            most_for_ends = math.inf if is_pinned else min(most, _LARGEST_TRANSFER) * (self._bands == 1)
            on_host = {
                each
                for each, size in self._bytes.items()
                if size > (most_for_ends if each in self._ends else most)
            }
            choices = self._choices(limits, side, on_host)
            if last := choices.get(self._boundaries[-1]):
                found.append((last.cost, choices, on_host))
                if last.cost < 1.03 * self._costs[-1]:
                    break
        return self._tiling(*min(found, key=lambda each: each[0])[1:]) if found else None

    def obstacle(self, limits: Limits, side: float) -> str | None:
        """Name the limit that leaves no tiling."""
        for alone in (Limits(buffer=limits.buffer), Limits(flops=limits.flops)):
            if self._boundaries[-1] not in self._choices(alone, side, set(self._bytes)):
                return alone.passed_by(Limits(*[sys.float_info.max] * 4))
        return limits.passed_by(Limits(math.inf, 0, 0, 0))

    def _choices(self, limits: Limits, side: float, on_host: set[Stored]) -> dict[int, _Choice]:
        best = {0: _Choice(0, 0, [], (0, 0))}
        held_ends = self._total(self._ends - on_host)
        for first, segments in self._segments.items():
            for stop, rulers, needs in segments if first in best else ():
                crossing = self._live[first] ^ self._live[stop]
                crossing |= {each for each in self._tiler.outputs if first <= self._tiler.born[each] < stop}
                held = held_ends + self._total((self._live[first] | self._live[stop]) - on_host - self._ends)
                travelling = crossing & on_host
                if needs.memory + held_ends <= limits.memory and not travelling:
                    held = held_ends  # If the segment runs whole, its peak counts the tensors at its ends.
                share = min(
                    (limits.memory - held) / needs.memory,
                    limits.buffer / needs.buffer,
                    limits.flops / max(needs.flops, 1),
                )
                staged = _LARGEST_WINDOW / max((self._bytes[each] for each in travelling), default=1)
                overlap = math.prod(8 * (each.before + each.after + 1) / each.length for each in rulers)
                window = self._window(rulers, min(share, max(staged, overlap)), side) or self._window(
                    rulers, share, side
                )
                if not window:
                    continue
                tiles = math.prod(map(Ruler.count, rulers, window))
                repeats = tiles * math.prod(window) / math.prod(each.length for each in rulers)
                copies = _HOST_BYTE_COST * self._total(travelling) + 2 * _BYTE_COST * self._total(
                    crossing
                ) * (tiles > 1)
                cost = best[first].cost + repeats * (self._costs[stop] - self._costs[first] + copies)
                cost += _LAUNCH_COST * tiles * (stop - first + len(crossing))
                if stop not in best or cost < best[stop].cost:
                    best[stop] = _Choice(cost, first, rulers, window)
        return best

    def _window(self, rulers: Sequence[Ruler], share: float, side: float) -> Size | None:
        """Return the window that repeats the least work, of those with at most this share of the pixels."""
        across, down = rulers
        area = max(share, 0) * across.length * down.length
        widest, tallest = (
            each.window(min(each.length / bands, side))
            for each, bands in zip(rulers, (1, self._bands), strict=True)
        )
        if widest * tallest <= area:
            return across.fitting(widest) or widest, down.fitting(tallest) or tallest
        widths = {
            widest,
            across.window(1),
            area / tallest,
            *(each * math.sqrt(area) for each in (0.7, 1, 1.4)),
        }
        windows = [
            (width, height)
            for longest in sorted(widths)
            if (width := across.fitting(min(longest, widest)))
            and (height := down.fitting(min(area / width, tallest)))
        ]
        return min(
            windows,
            key=lambda each: math.prod(map(Ruler.count, rulers, each)) * (math.prod(each) + 64),
            default=None,
        )

    def _tiling(self, choices: dict[int, _Choice], on_host: set[Stored]) -> Tiling:
        tiler, cuts, stop = self._tiler, [], self._boundaries[-1]
        later = (0, 0)  # A band needs so many more rows above and below, for the segments that follow.
        while stop:
            _, first, rulers, window = choices[stop]
            steps = tiler.steps[first:stop]
            reads = dict.fromkeys(each for step in steps for each in step.reads if each in self._live[first])
            writes = [
                each
                for step in steps
                for each in step.results
                if each in self._live[stop] or each in self._ends
            ]
            margin = self._step_margins[first]
            cuts.append(
                _cut(steps, list(reads), writes, self._sizes, margin, rulers, window, self._bands, later)
            )
            stop, later = first, (later[0] + rulers[1].before, later[1] + rulers[1].after)
        crossing = {each for cut in cuts for each in (*cut.reads, *cut.writes)}
        return Tiling(self._sizes, cuts[::-1], self._margins, frozenset(on_host & crossing))


def _cut(
    steps: Sequence[Step],
    reads: Sequence[Stored],
    writes: Sequence[Stored],
    sizes: Sizes,
    margin: int,
    rulers: Sequence[Ruler],
    window: Size,
    bands: int = 1,
    later: tuple[int, int] = (0, 0),
) -> Cut:
    lanes, outputs = [], []
    for side, (ruler, count) in enumerate(zip(rulers, (1, bands), strict=True)):
        height = round_up(math.ceil(ruler.length / count), ruler.period)
        banded = [
            (span, band)
            for band, top in enumerate(range(0, ruler.length, height))
            for span in ruler.spans(
                window[side], max(top - later[0], 0), min(top + height + later[1], ruler.length)
            )
        ]
        output, spans = rescaled_spans(
            [span for span, _ in banded], margin, sizes.input[side], sizes.output[side]
        )
        lanes.append(
            [Lane(span, rescaled, band) for (span, band), rescaled in zip(banded, spans, strict=True)]
        )
        outputs.append(output)
    return Cut(steps, reads, writes, Sizes(window, (outputs[0], outputs[1])), lanes[0], lanes[1], margin)
