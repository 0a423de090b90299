"""Fields for sampling at computed places. Their settings are those of the graph's operations."""

from dataclasses import dataclass
from functools import reduce

from d4r_kernels.fields import Field, Site
from d4r_kernels.index import Index
from d4r_kernels.resampling import cubic_weights
from d4r_kernels.rounding import is_finite
from d4r_kernels.tensors import Anchor, Tensor
from d4r_shaders import Value, clamp, f32, floor, fma, i32, maximum, round_even, select, typed, u32, vector

_CUBIC = -0.75
_FAR = 1e6


@dataclass(frozen=True)
class Located(Field):
    anchor: Anchor

    def _compute(self, site: Site) -> Value:
        x, y = (vector(site.x.value, site.y.value) + self.anchor.origin).to(i32).to(f32)
        return vector(x, y, *self.anchor.whole.to(f32))[(site.channel % 4).value]


@dataclass(frozen=True, kw_only=True)
class Warped(Field):
    source: Tensor
    given: Field
    places: str
    factor: int
    reach: int
    mode: str
    border: str

    @property
    def parts(self) -> tuple[Field, ...]:
        return self.source, self.given

    def _compute(self, site: Site) -> Value:
        given = [self.given.at(site._replace(channel=Index.of(axis))) for axis in (0, 1)]
        columns, rows = map(self._taps, (site.x, site.y), given, self.source.extent())
        terms = (
            self.source.at(Site(x, y, site.channel)) * (down * across)
            for y, down in rows
            for x, across in columns
        )
        # Clamping hides a place that is not finite, and an overflow must show.
        both = given[0] + given[1]
        return select(is_finite(both), reduce(Value.__add__, terms), both)

    def _inside(self, place: Value, last: Value) -> Value:
        if self.border == "mirror":
            start = 0.0 if self.places == "centres" else -0.5
            span, moved = maximum(last - 2 * start, 1e-9), place - start
            place = span + start - abs(moved - floor(moved / (2.0 * span)) * 2.0 * span - span)
        return place if self.border == "constant" else clamp(place, 0.0, last)

    def _taps(self, pixel: Index, given: Value, length: Value) -> list[tuple[Index, Value]]:
        """Return the source's places along one axis, with their weights."""
        last, own = length.to(f32) - 1.0, typed(0.0, f32)
        if self.places == "offsets":
            # The pixel's own place is added last, so that no rounding depends on where a tile starts.
            own = (pixel // self.factor).value.to(f32)
            centre = fma((pixel % self.factor).value.to(f32), 1 / self.factor, 0.5 / self.factor - 0.5)
            place = clamp(given, -float(self.reach), float(self.reach)) + centre
        elif self.places == "pixels":
            place = given
        else:
            place = fma(given, (last if self.places == "centres" else last + 1.0) * 0.5, last * 0.5)
        place = clamp(place, -_FAR, _FAR)
        whole = floor(place)
        if self.mode == "nearest":
            taps = [(round_even(self._inside(own + place, last)), typed(1.0, f32))]
        else:
            rest = place - whole
            weights = [1.0 - rest, rest] if self.mode == "bilinear" else cubic_weights(rest, _CUBIC)
            steps = enumerate(weights, 1 - len(weights) // 2)
            taps = [(round_even(self._inside(own + whole + float(at), last)), each) for at, each in steps]
        return [
            (
                Index(clamp(at, 0.0, last).to(u32)).at_most(length - 1),
                select((at >= 0.0) & (at <= last), each, 0.0),
            )
            for at, each in taps
        ]
