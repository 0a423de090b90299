"""Operations that move pixels or change a tensor's size. Pairs are y, x."""

from dataclasses import dataclass, replace
from fractions import Fraction

from d4r.errors import InputError
from d4r.graph.axes import MAX_LENGTH_TERM, Axis, Length
from d4r.graph.checks import check_choice, check_count, check_numbers, check_real
from d4r.graph.ops import MAX_CHANNELS, MAX_SCALE, PictureOp
from d4r.graph.shapes import Shape

BORDERS = ("constant", "edge", "reflect", "wrap")
"""A border says what lies beyond a picture. `reflect` does not repeat the outermost pixel."""


def _check_size(size: object) -> None:
    if not (isinstance(size, tuple) and len(size) == 2 and all(isinstance(each, Length) for each in size)):
        raise InputError("its size must be two lengths")


@dataclass(frozen=True, eq=False)
class PixelShuffle(PictureOp):
    """Channel (c · factor + y) · factor + x becomes channel c of pixel (x, y) in a block."""

    kind = "pixel_shuffle"
    factor: int

    def infer(self, *inputs: Shape) -> Shape:
        (source,) = inputs
        check_count("factor", self.factor, MAX_SCALE)
        if source.channels % self.factor**2:
            raise InputError(f"{source.channels} channels do not fill {self.factor}×{self.factor} blocks")
        shape = replace(source, channels=source.channels // self.factor**2)
        return shape.along(lambda axis: axis.enlarged(self.factor))


@dataclass(frozen=True, eq=False)
class PixelUnshuffle(PictureOp):
    """The reverse of a pixel shuffle."""

    kind = "pixel_unshuffle"
    factor: int

    def infer(self, *inputs: Shape) -> Shape:
        (source,) = inputs
        check_count("factor", self.factor, MAX_SCALE)
        check_count("channels", source.channels * self.factor**2, MAX_CHANNELS)
        shape = replace(source, channels=source.channels * self.factor**2)
        shape = shape.along(Axis.sliding, *[(self.factor,) * 2] * 2, (0, 0), (0, 0))
        return shape.along(lambda axis: axis.assuming(axis.length.even_at))


@dataclass(frozen=True, eq=False)
class Interleave(PictureOp):
    """Cuts an axis into equal parts, and deals them out: pixel i of part p goes to i · parts + p."""

    kind = "interleave"
    over: str
    parts: int
    undoes: bool = False

    def infer(self, *inputs: Shape) -> Shape:
        check_choice("axis", self.over, ("y", "x"))
        check_count("parts", self.parts, MAX_LENGTH_TERM)

        def dealt(axis: Axis, name: str) -> Axis:
            if name != self.over:
                return axis
            if (part := axis.length // self.parts) * self.parts != axis.length:
                raise InputError(f"its input does not make {self.parts} equal parts")
            return axis.assuming(part.even_at).everywhere()

        return inputs[0].along(dealt, "yx")


@dataclass(frozen=True, eq=False)
class Canvas(PictureOp):
    """Pads and crops: its pixel p is its input's pixel p + origin, or what the `border` has there."""

    kind = "canvas"
    size: tuple[Length, ...]
    origin: tuple[int, ...] = (0, 0)
    border: str = "constant"
    value: float = 0.0

    def stays_within(self, source: Shape) -> bool:
        """Say whether it is sure to be a mere crop."""
        return all(
            start >= 0 and whole.covers(length + start)
            for start, length, whole in zip(self.origin, self.size, source.grid, strict=True)
        )

    def infer(self, *inputs: Shape) -> Shape:
        (source,) = inputs
        _check_size(self.size)
        check_numbers("origin", self.origin, 2, -MAX_LENGTH_TERM, MAX_LENGTH_TERM)
        check_choice("border", self.border, BORDERS)
        check_real("value", self.value)

        def framed(axis: Axis, length: Length, start: int) -> Axis:
            moved = axis.reading(length, start, start)
            wraps = self.border == "wrap" and (start, length) != (0, axis.length)
            return moved if length.ratio == axis.length.ratio and not wraps else moved.everywhere()

        return source.along(framed, self.size, self.origin)


_RADII = {"nearest": 0, "bilinear": 1, "bicubic": 2}


@dataclass(frozen=True, eq=False)
class Resize(PictureOp):
    """Enlarges by a whole `factor`, or resamples to a `size`. It takes no more samples when it reduces."""

    kind = "resize"
    factor: int | None = None
    mode: str = "nearest"
    size: tuple[Length, ...] | None = None
    step: tuple[int, ...] | None = None
    """With a size, this gives the source pixels for each of its own, as numerator and denominator for y and
    then for x. By default it is the ratio of the two lengths."""
    alignment: str = "centres"
    """Pixel i is read at: `centres`, (i + ½) · step − ½; `starts`, i · step; `corners`, the place that makes
    the first and last pixels coincide."""
    rounding: str = "half_up"
    """`nearest` rounds `down`, `up`, `half_down` or `half_up`."""
    cubic: float = -0.5
    """This is the a of Keys' cubic."""
    border: str = "mirror"
    """Taps beyond the picture `mirror` it, outermost pixel included, repeat its `edge`, or `skip`."""

    def steps(self, source: Shape) -> tuple[Fraction | None, ...]:
        """Return the source pixels for each of its own, along axes where every picture has the same."""
        if self.alignment == "corners":
            return None, None
        if self.size is None:
            return (Fraction(1, self.factor or 1),) * 2
        if self.step:
            return Fraction(*self.step[:2]), Fraction(*self.step[2:])

        def step(old: Length, new: Length) -> Fraction | None:
            if not (old.ratio and new.ratio) or max(old.even_at, new.even_at) > 1:
                return None
            ratio = old.ratio / new.ratio
            is_even = (old.multiple, old.minimum, old.offset) == (
                new.multiple,
                new.minimum,
                new.offset * ratio,
            )
            return ratio if is_even else None

        return tuple(map(step, source.grid, self.size))

    @property
    def repeats(self) -> bool:
        """This is true if all it does is repeat each pixel `factor` times."""
        way = (self.alignment, self.rounding)
        usual = (("centres", "half_up"), ("centres", "half_down"), ("starts", "down"))
        return self.size is None and self.mode == "nearest" and way in usual

    def infer(self, *inputs: Shape) -> Shape:
        (source,) = inputs
        check_choice("mode", self.mode, _RADII)
        if self.step is not None:
            check_numbers("step", self.step, 4, 1, MAX_LENGTH_TERM)
        check_choice("alignment", self.alignment, ("centres", "starts", "corners"))
        check_choice("rounding", self.rounding, ("down", "up", "half_down", "half_up"))
        check_choice("border", self.border, ("mirror", "edge", "skip"))
        check_real("cubic", self.cubic)
        if self.size is None:
            check_count("factor", self.factor, MAX_SCALE)
            enlarged = source.along(lambda axis: axis.enlarged(self.factor))
            if self.repeats:
                return enlarged
            source = source.along(Axis.assuming, [axis.assumes for axis in enlarged.axes])
        elif self.factor is not None:
            raise InputError("it takes a factor or a size, not both")
        else:
            _check_size(self.size)

        def resampled(axis: Axis, length: Length, step: Fraction | None) -> Axis:
            centre = (step - 1) / 2 if step and self.alignment == "centres" else 0
            radius = _RADII[self.mode] or 1
            moved = axis.reading(length, centre - radius, centre + radius)
            if step:
                return moved if step * length.ratio == axis.length.ratio else moved.everywhere()
            if not (length.ratio and axis.length.ratio):
                return moved
            usual_step = axis.length.ratio / length.ratio
            stray = Fraction(3, 2) * (axis.length.slack + usual_step * length.slack) + usual_step + 1
            return replace(moved, drift=axis.drift + stray / axis.length.ratio)

        return source.along(resampled, self.size or enlarged.grid, self.steps(source))
