"""Shrinks a picture by one filter, as often as its size asks for."""

from collections.abc import Sequence
from dataclasses import dataclass

from d4r_kernels.fields import CONSTANTS, Site
from d4r_kernels.index import Index, round_up
from d4r_kernels.output import Output
from d4r_kernels.pointwise import Gather
from d4r_kernels.tensors import GROUP, Tensor
from d4r_shaders import Value, Variable, f32, loop, maximum, select, typed, u32

_SIDE, _STEP_BITS, _MOST_ROUNDS = 64, 2, 4
_STEP = 1 << _STEP_BITS


def condensed(sides: Value) -> tuple[Value, Value]:
    """Return the width and height that are left, and the number of rounds."""
    rounds = typed(0, u32)
    for done in range(_MOST_ROUNDS):
        rounds += select(maximum(*sides) < _SIDE * _STEP**done, 0, 1)
    return maximum(sides >> rounds * _STEP_BITS, 1), rounds


@dataclass(frozen=True)
class Condensing(Gather):
    """All the rounds are one sum, whose weights are products. A bias goes through the later rounds."""

    source: Tensor
    weights: int
    """From this vector of the constants on lie [y][x][channel] weights, and then the biases."""

    def sums(self, output: Output, x: Index, y: Index, group: Index) -> Sequence[Value]:
        (width, height, _), channels = self.source.extent(), output.channels(group)
        sides, rounds = condensed(self.source.size())
        is_left = (x.value < sides[0]) & (y.value < sides[1])

        def constant(tap: Value | int, channel: Index) -> Value:
            at = Index.of(tap) * round_up(self.source.channels, GROUP) + channel
            return CONSTANTS[(at // 4 + self.weights).value][(at % 4).value]

        totals = [Variable(typed(0.0, f32)) for _ in channels]
        # Each pass adds what enters so many rounds before the end: a bias, or at last the picture.
        for depth in loop(select(is_left, rounds + 1, 0)):
            span = typed(1, u32) << depth * _STEP_BITS
            last = maximum(self.source.size() >> (rounds - depth) * _STEP_BITS, 1)
            for place in loop(span * span):
                at_x, at_y = x.value * span + place % span, y.value * span + place // span
                site = Site(Index(at_x).at_most(width - 1), Index(at_y).at_most(height - 1), Index())
                exists = (at_x < last[0]) & (at_y < last[1])
                terms = [
                    Variable(
                        select(
                            depth < rounds,
                            constant(_STEP**2, each),
                            self.source.at(site._replace(channel=each)),
                        )
                    )
                    for each in channels
                ]
                for shift in loop(depth * _STEP_BITS, step=_STEP_BITS):
                    tap = (at_y >> shift) % _STEP * _STEP + (at_x >> shift) % _STEP
                    for term, channel in zip(terms, channels, strict=True):
                        term.value *= constant(tap, channel)
                for total, term in zip(totals, terms, strict=True):
                    total.value += select(exists, term.value, 0.0)
        return [each.value for each in totals]
