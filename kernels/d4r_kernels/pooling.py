"""Means and extremes under a window. They wait on memory, not on maths."""

from collections.abc import Sequence
from dataclasses import dataclass

from d4r_kernels.borders import Window
from d4r_kernels.fields import Site
from d4r_kernels.index import Index
from d4r_kernels.output import Output
from d4r_kernels.pointwise import Gather
from d4r_kernels.reductions import Accumulator
from d4r_kernels.rounding import is_finite
from d4r_kernels.tensors import Tensor
from d4r_shaders import Value, Variable, f32, loop, select, typed


@dataclass(frozen=True, kw_only=True)
class Pooling(Gather):
    source: Tensor
    window: Window
    unrolled: int
    """The most taps that are written out."""
    function: str
    guarded: bool
    """True if values that are not finite are passed on. A sum of them all shows one at little cost."""
    is_padded: bool
    """False if every window lies wholly on the picture."""
    counted_padding: tuple[int, ...] | None
    """The padding of both ends together, for y and x, if a mean counts it."""

    def sums(self, output: Output, x: Index, y: Index, group: Index) -> Sequence[Value]:
        window, (rows, columns), channels = self.window, self.window.taps, output.channels(group)
        width, height, _ = self.source.extent()
        if output.run > 1:  # A run may pass the edge, where an empty window would look like an overflow.
            x = x.at_most(output.extent()[0] - 1)
        own, plain = Accumulator(self.function, guarded=False), Accumulator("sum", guarded=False)
        kinds = (own, plain) if self.guarded and self.function == "max" else (own,)
        totals, count = {kind: [kind.start() for _ in channels] for kind in kinds}, Variable(typed(0.0, f32))
        for row in map(Index.of, range(rows) if rows * columns <= self.unrolled else loop(rows)):
            for column in map(Index.of, range(columns) if columns <= self.unrolled else loop(columns)):
                padded_x = x * window.stride[1] + column * window.dilation[1]
                padded_y = y * window.stride[0] + row * window.dilation[0]
                at_x, at_y, counts = window.locate(padded_x, padded_y, width, height)
                for member, channel in enumerate(channels):
                    value = self.source.at(Site(at_x, at_y.at_most(height - 1), channel))
                    for kind, held in totals.items():
                        kind.add(held[member], value, counts if self.is_padded else None)
                if padding := self.counted_padding:
                    counts = (padded_x.value < width + padding[1]) & (padded_y.value < height + padding[0])
                count.value += select(counts, 1.0, 0.0)
        results = [own.result(total, count.value) for total in totals[own]]
        for member, total in enumerate(totals.get(plain, ())):
            results[member] = select(is_finite(total.value), results[member], total.value)
        return results
