"""The history's colour for a pixel, along its two likeliest motions."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from d4r_kernels.frame import FRAME
from d4r_kernels.rounding import finite_or_zero, is_finite
from d4r_kernels.temporal.stage import Light, is_within, rgb
from d4r_kernels.tensors import mix
from d4r_kernels.texels import Texels
from d4r_shaders import (
    Value,
    Variable,
    boolean,
    clamp,
    f32,
    floor,
    fma,
    i32,
    loop,
    maximum,
    minimum,
    select,
    typed,
    u32,
    vector,
    when,
)

_TAPS = [(x, y) for y, x in product(range(4), repeat=2) if x in (1, 2) or y in (1, 2)]
"""The history is sampled at 4×4 texels without the four corners."""


class Candidates(NamedTuple):
    first: Value
    second: Value
    share: Value | None
    """The second motion's share is at most a half. It is None where there is only one motion."""

    @staticmethod
    def of(motions: Sequence[Value], weights: Value) -> "Candidates":
        if len(motions) == 1:
            return Candidates(motions[0], motions[0], None)
        ranked = [vector(*motion, weight) for motion, weight in zip(motions, weights, strict=True)]
        for at in (0, 1, 0):
            a, b = ranked[at : at + 2]
            ranked[at : at + 2] = select(b[2] > a[2], b, a), select(b[2] > a[2], a, b)
        trust = clamp(vector(ranked[0][2], ranked[1][2]) * 1.1 - 0.05, 0.0, 1.0)
        share = trust[1] / maximum(trust[0] + trust[1], 1e-10)
        first, second = (vector(each[0], each[1]) for each in ranked[:2])
        return Candidates(first, second, select(share < 1 / 255, 0.0, share))


class _Cubic:
    """The Catmull-Rom filter at a pixel's centre plus a motion."""

    def __init__(self, pixel: Value, motion: Value) -> None:
        whole = floor(motion).to(i32)
        self._fraction = motion - whole.to(f32)
        self.corner = pixel.to(i32) - 1 + whole
        self.is_inner = is_within(self.corner.to(u32), FRAME.reconstruction - 3)

    def weights(self, total: Value | float = 1.0, others: Sequence[Value] = ()) -> list[Value]:
        """Return the taps' weights, which sum to `total`, on top of any others."""
        t = self._fraction
        bend = fma(t, 0.5, -0.5) * t
        last = bend * t
        third = fma(last, -3.0, t + bend)
        along = (bend - last, 1.0 - bend - third, third, last)
        scale = total / (1.0 - bend[0] * bend[1])
        factors = [(along[x][0], along[y][1] * scale) for x, y in _TAPS]
        return [fma(a, b, others[at]) if others else a * b for at, (a, b) in enumerate(factors)]


def _weighted(texels: list[Value], weights: list[Value]) -> Value:
    total = texels[0] * weights[0]
    for texel, weight in zip(texels[1:], weights[1:], strict=True):
        total = fma(texel, weight, total)
    return total


def _is_same(a: Value, b: Value) -> Value:
    return a[0].equals(b[0]) & a[1].equals(b[1])


@dataclass(frozen=True)
class Recall:
    """Results are levels in this frame's exposure."""

    light: Light
    history: Texels
    color: Texels
    mixes_linearly: bool
    """True if the two looks at the history are mixed in linear light, rather than compressed."""

    def level(self, pixel: Value, candidates: Candidates, nearest: Value, current: Value) -> Value:
        """Where the history has none, the render texel `nearest` stands in, and failing that `current`."""
        first, second = (_Cubic(pixel, each) for each in (candidates.first, candidates.second))
        if candidates.share is None:
            mixed = self._mixable(self._inner(first, first.weights()))
        elif self.mixes_linearly:
            is_single = candidates.share.equals(0.0) | _is_same(candidates.first, candidates.second)
            mixed = self._mix_levels(first, second, candidates.share, is_single)
        else:
            mixed = self._mix_compressed(first, second, candidates.share)
        red, green, blue = level = self._finished(mixed)
        result = Variable(level)
        with when(~(FRAME.has_history & first.is_inner & second.is_inner & is_finite(red + green + blue))):
            result.value = self._anywhere(pixel, candidates, nearest, current)
        return result.value

    def _mix_levels(self, first: _Cubic, second: _Cubic, share: Value, is_single: Value) -> Value:
        mixed = Variable(self._mixable(self._inner(first, first.weights())))
        with when(~is_single):
            mixed.value = mix(mixed.value, self._mixable(self._inner(second, second.weights())), share)
        return mixed.value

    def _mix_compressed(self, first: _Cubic, second: _Cubic, share: Value) -> Value:
        """Mostly the two have the same taps, and one look with the sum of their weights is enough."""
        joint = select(_is_same(first.corner, second.corner), share, 0.0)
        mixed = Variable(self._inner(first, second.weights(joint, first.weights(1.0 - share))))
        with when(joint < share):
            mixed.value += self._inner(second, second.weights(share))
        return mixed.value

    def _mixable(self, compressed: Value) -> Value:
        return self.light.expand(compressed) if self.mixes_linearly else compressed

    def _finished(self, mixed: Value) -> Value:
        return self.light.brightened(mixed if self.mixes_linearly else self.light.expand(mixed))

    def _inner(self, cubic: _Cubic, weights: list[Value]) -> Value:
        """The result means nothing unless all the taps lie in the history."""
        corner = minimum(cubic.corner.to(u32), FRAME.reconstruction - 4)
        return _weighted(self.history.load_from(corner, _TAPS), weights)

    def _anywhere(self, pixel: Value, candidates: Candidates, nearest: Value, current: Value) -> Value:
        """The slow way serves the edges too, what lies beyond them, and a reset."""
        light, share = self.light, typed(0.0 if candidates.share is None else candidates.share, f32)
        is_good, mixed = Variable(typed(True, boolean)), Variable(vector(0.0, 0.0, 0.0))
        for turn in loop(select(share.equals(0.0), 1, 2)):
            motion, sample = select(turn.equals(0), *candidates[:2]), Variable(vector(0.0, 0.0, 0.0))
            with when(is_usable := FRAME.is_usable(pixel.to(f32) + 0.5 + motion)):
                cubic = _Cubic(pixel, motion)
                texels = self.history.load_clamped_from(cubic.corner, _TAPS)
                sample.value = self._mixable(_weighted(texels, cubic.weights()))
            with when(~is_usable):
                color = rgb(self.color.load(*self.color.inside(nearest))) * light.previous_exposure
                is_good.value = is_finite(color)
                level = light.level(finite_or_zero(color))
                sample.value = level if self.mixes_linearly else light.compress(level)
            mixed.value = mix(mixed.value, sample.value, select(turn.equals(0), 1.0, share))
        level = self._finished(mixed.value)
        return select(is_good.value & is_finite(level), level, current)
