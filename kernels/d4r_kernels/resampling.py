"""Fields that read a stored tensor at places that they work out: padding, interleaving and resizing."""

from dataclasses import dataclass
from fractions import Fraction
from functools import reduce

from d4r_kernels.borders import bordered, moved
from d4r_kernels.fields import Field, Site
from d4r_kernels.index import Index
from d4r_kernels.tensors import Anchor, Tensor
from d4r_shaders import Value, clamp, f32, floor, fma, i32, maximum, minimum, select, typed, u32


@dataclass(frozen=True)
class _OfTensor(Field):
    source: Tensor

    @property
    def parts(self) -> tuple[Field, ...]:
        return (self.source,)


@dataclass(frozen=True)
class Padded(_OfTensor):
    origin: tuple[int, ...]
    """The origin is y and then x."""
    border: str
    value: Field

    def _compute(self, site: Site) -> Value:
        width, height, _ = self.source.extent()
        x, has_column = bordered(moved(site.x.value, self.origin[1]), width, self.border)
        y, has_row = bordered(moved(site.y.value, self.origin[0]), height, self.border)
        found = self.source.at(Site(Index(x), Index(y).at_most(height - 1), site.channel))
        return (
            select(has_column & has_row, found, self.value.at(site)) if self.border == "constant" else found
        )


@dataclass(frozen=True)
class Interleaved(_OfTensor):
    """The settings are those of the graph's `Interleave`."""

    over: str
    pieces: int
    undoes: bool

    def _compute(self, site: Site) -> Value:
        place, each = (
            getattr(site, self.over).value,
            self.source.extent()["xy".index(self.over)] // self.pieces,
        )
        across, down = (each, self.pieces) if self.undoes else (self.pieces, each)
        dealt = Index(place % across * down + place // across)
        return self.source.at(site._replace(x=dealt) if self.over == "x" else site._replace(y=dealt))


def cubic_weights(t: Value, a: float) -> list[Value]:
    """Weigh four taps with Keys' cubic, for a place so far past the second."""
    near = [fma(fma(each, a + 2.0, -a - 3.0), each * each, 1.0) for each in (t, 1.0 - t)]
    far = [each * (1.0 - each) * (1.0 - each) * a for each in (t, 1.0 - t)]
    return [far[0], *near, far[1]]


@dataclass(frozen=True)
class Resampled(_OfTensor):
    """The settings are those of the graph's `Resize`."""

    anchors: tuple[Anchor, ...]
    """Where a step follows the whole picture's size, these place the source and the result in it."""
    steps: tuple[Fraction | None, ...]
    """The step for y comes first. None leaves one to the two sizes."""
    mode: str
    alignment: str
    rounding: str
    cubic: float
    border: str

    def _compute(self, site: Site) -> Value:
        def mixed(values: list[Value], taps: list[tuple[Index, Value]]) -> Value:
            total = values[0] if self.mode == "nearest" else values[0] * taps[0][1]
            for value, (_, weight) in zip(values[1:], taps[1:], strict=True):
                total = fma(value, weight, total)
            return total

        rows, columns = self._taps(site.y, 0), self._taps(site.x, 1)
        lines = [[self.source.at(Site(x, y, site.channel)) for x, _ in columns] for y, _ in rows]
        return mixed([mixed(line, columns) for line in lines], rows)

    def _place(self, pixel: Index, axis: int) -> tuple[Value, Value, Value]:
        """Return a signed whole part, a numerator and a denominator. Integers break all ties alike."""
        centres = int(self.alignment == "centres")
        if step := self.steps[axis]:
            # One pixel more keeps it unsigned, and taking out whole periods keeps it small.
            old, new = step.as_integer_ratio()
            top = pixel % new * (2 * old) + (centres * (old - new) + 2 * new)
            whole = pixel // new * old + top // (2 * new)
            return whole.value.to(i32) - 1, (top % (2 * new)).value, typed(2 * new, u32)
        its, own = (each.whole[1 - axis] for each in self.anchors)
        pixel += self.anchors[1].origin[1 - axis]
        if self.alignment == "corners":
            own, its = maximum(own - 1, 1), its - 1
        # The numerator may wrap, but what is left of it after a guess in floats is small, and so is right.
        ratio, bottom = its.to(f32) / own.to(f32), 2 * own
        guess = floor(fma(pixel.value.to(f32) + 0.5 * centres, ratio, -0.5 * centres)).to(i32)
        rest = ((2 * pixel.value + centres) * its - own * centres - guess.to(u32) * bottom).to(i32)
        change = select(rest < 0, typed(-1, i32), select(rest < bottom.to(i32), typed(0, i32), 1))
        return guess + change, rest.to(u32) - change.to(u32) * bottom, bottom

    def _taps(self, pixel: Index, axis: int) -> list[tuple[Index, Value]]:
        """Return the source's places along one axis, with their weights."""
        whole, top, bottom = self._place(pixel, axis)
        t = top.to(f32) * (1.0 / bottom.to(f32))
        if self.mode == "nearest":
            ups = {
                "down": top >= bottom,
                "up": top > 0,
                "half_down": 2 * top > bottom,
                "half_up": 2 * top >= bottom,
            }
            places, weights = [select(ups[self.rounding], whole + 1, whole)], [typed(1.0, f32)]
        elif self.mode == "bilinear":
            places, weights = [whole, whole + 1], [1.0 - t, t]
        else:
            places, weights = [whole + tap for tap in range(-1, 3)], cubic_weights(t, self.cubic)
        last = last_held = self.source.extent()[1 - axis].to(i32) - 1
        if not self.steps[axis]:
            last = self.anchors[0].whole[1 - axis].to(i32) - 1
        if self.border == "skip":
            weights = [
                select((at >= 0) & (at <= last), each, 0.0) for at, each in zip(places, weights, strict=True)
            ]
            weights = [each / reduce(Value.__add__, weights) for each in weights]
        elif self.border == "mirror" and self.mode != "nearest":
            places = [minimum(maximum(at, -1 - at), 2 * last + 1 - at) for at in places]
        if not self.steps[axis]:
            places = [at - self.anchors[0].origin[1 - axis].to(i32) for at in places]
        return [
            (Index(clamp(at, 0, last_held).to(u32)), each) for at, each in zip(places, weights, strict=True)
        ]
