"""One way through one network, from whole pictures to whole pictures, and how it falls into jobs."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from numpy.typing import NDArray

from d4r.compiler.ends import Ends
from d4r.compiler.tiling import Demands, Span, Tiling, rescaled_spans, rescaling_reach, tile_graph
from d4r.errors import InputError
from d4r.graph import FrameValues, Graph, Sizes
from d4r.runtime.runner import Destination, Job, Runner, Work

_MOST_TILE_PIXELS = 1 << 24
"""Of a tile's result. Staging memory then stays small beside a large picture."""
_TILES_FOR_EACH_DEVICE, SMALLEST_SHARE = 3, 1 << 21
"""Several devices share a picture if it has more input pixels than a 1080p frame."""


class Route(NamedTuple):
    """All that decides how a picture is cut."""

    network: Graph
    ends: Ends
    work: Work
    """Its graph is the network between its ends."""
    sizes: Sizes
    wraps: bool = False

    def objection(self, runner: Runner, *window: int) -> str | None:
        scaled = (
            min(new, math.ceil(part * new / old) + 8) if self.ends.rescales else part * self.network.scale
            for part, old, new in zip(window, *self.sizes, strict=True)
        )
        return runner.objection(self.work, Sizes((window[0], window[1]), (next(scaled), next(scaled))))

    def tiling(self, runner: Runner, tile: int | None) -> Tiling:
        network, (size, output) = self.network, self.sizes
        if not network.is_local:
            if limit := self.objection(runner, *size):
                raise InputError(
                    f"effects that move pixels cannot be tiled, and this picture would pass {limit}"
                )
            return tile_graph(network, *size, lambda *_: None, None)
        has_planes = bool(self.ends.source or self.ends.result)
        reach = 4 * has_planes
        if self.ends.rescales:
            reach += max(
                rescaling_reach(old, new, network.scale) for old, new in zip(size, output, strict=True)
            )
        growth = max(network.scale**2, math.prod(output) / math.prod(size))
        pixels = int(_MOST_TILE_PIXELS / growth)
        if runner.devices > 1:
            share = math.prod(size) // (_TILES_FOR_EACH_DEVICE * runner.devices)
            pixels = min(pixels, max(share, SMALLEST_SHARE))
        demands = Demands(reach, 1 + has_planes, self.wraps, pixels)
        return tile_graph(network, *size, lambda *window: self.objection(runner, *window), tile, demands)


class Tile(NamedTuple):
    job: Job
    places: dict[str, tuple[slice, slice]]
    """Of its destinations, in the whole outputs."""


@dataclass(frozen=True)
class Pass:
    route: Route
    inputs: Mapping[str, NDArray[Any]]
    outputs: Mapping[str, NDArray[Any]]
    """H×W×C, like the inputs, by the graph's names."""
    values: Mapping[str, float]

    def jobs(self, tiling: Tiling) -> Iterator[Job]:
        return (tile.job for row in self.rows(tiling) for tile in row)

    def rows(self, tiling: Tiling) -> Iterator[list[Tile]]:
        columns = self._along(0, tiling.columns, tiling.fade)
        for rows, down in self._along(1, tiling.rows, tiling.fade):
            yield [self._tile(rows, each, down, across) for each, across in columns]

    def _along(self, side: int, spans: list[Span], fade: int) -> list[tuple[Span, Span]]:
        """Each span of the input with its span of the result."""
        old, new = (size[side] for size in self.route.sizes)
        spans = [span.widened(fade, old) for span in spans]
        if self.route.ends.rescales:
            results = rescaled_spans(spans, old, new)
        else:
            results = [span.times(self.route.network.scale) for span in spans]
        return [(span, result) for span, result in zip(spans, results, strict=True) if result.keeps_any]

    def _tile(self, rows: Span, columns: Span, down: Span, across: Span) -> Tile:
        route, shapes = self.route, self.route.work.graph.shapes
        frame = FrameValues(
            Sizes((columns.length, rows.length), (across.length, down.length)),
            origin=(columns.window.start, rows.window.start),
            whole=route.sizes.input,
            output_origin=(across.window.start, down.window.start),
            whole_output=route.sizes.output,
            values=self.values,
        )
        inputs, outputs, places = {}, {}, {}
        for name, picture in self.inputs.items():
            y, x = map(Span.times, (rows, columns), (each.ratio for each in shapes[name].lengths))
            inputs[name] = _window(picture, y.window, x.window)
        for name, picture in self.outputs.items():
            shares = (each.ratio if each.of_output else 1 for each in shapes[name].lengths)
            y, x = map(Span.times, (down, across), shares)
            places[name] = y.kept, x.kept
            outputs[name] = Destination(picture[places[name]], (y.crop, x.crop))
        return Tile(Job(route.work, inputs, frame, outputs), places)


def _window(picture: NDArray[Any], rows: slice, columns: slice) -> NDArray[Any]:
    """Beyond its edges, the picture repeats."""
    for axis, part in enumerate((rows, columns)):
        if part.start >= 0 and part.stop <= picture.shape[axis]:
            picture = picture[:, part] if axis else picture[part]
        else:
            places = [place % picture.shape[axis] for place in range(part.start, part.stop)]
            picture = picture[:, places] if axis else picture[places]
    return picture
