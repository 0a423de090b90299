"""One axis of a picture network's tensor: how long it is, and which of the input's pixels it depends on."""

import math
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Self

from d4r.errors import InputError

MAX_LENGTH_TERM = 4096
"""This bounds each number of a Length, so that no file can make the arithmetic, or the padding, huge."""


@dataclass(frozen=True)
class Length:
    """⌊ratio · n + offset⌋, where n is the input's length raised to `minimum` and then to a `multiple`.

    Lengths that are equal for every input compare equal.
    """

    ratio: Fraction = Fraction(1)
    offset: Fraction = Fraction(0)
    multiple: int = 1
    minimum: int = 1
    of_output: bool = False
    """If this is set, n is the length that the result was asked to have."""

    def __post_init__(self) -> None:
        terms: tuple[Fraction | int, ...] = (
            *self.ratio.as_integer_ratio(),
            abs(self.offset),
            self.multiple,
            self.minimum,
        )
        if self.ratio < 0 or max(terms) > MAX_LENGTH_TERM or min(self.multiple, self.minimum) < 1:
            raise InputError(f"its size is out of range; factors and margins go up to {MAX_LENGTH_TERM}")
        steps = (self.ratio * self.multiple).denominator
        object.__setattr__(self, "offset", Fraction(math.floor(self.offset * steps), steps))
        object.__setattr__(self, "multiple", self.multiple if self.ratio else 1)
        object.__setattr__(
            self, "minimum", self.minimum if self.ratio and self.minimum > self.multiple else 1
        )

    @classmethod
    def fixed(cls, length: int) -> Self:
        return cls(Fraction(0), Fraction(length))

    def at(self, length: int) -> int:
        raised = max(length, self.minimum)
        # Whole numbers are ten times as fast as fractions, and tiling asks for many lengths.
        (times, over), (plus, under) = self.ratio.as_integer_ratio(), self.offset.as_integer_ratio()
        return (times * under * (raised + -raised % self.multiple) + plus * over) // (over * under)

    @property
    def even_at(self) -> int:
        """Nothing is rounded away for inputs that are multiples of this. It is 1 if nothing ever is."""
        steps = (self.ratio * self.multiple).denominator
        return steps * self.multiple if steps > 1 else 1

    @property
    def slack(self) -> Fraction:
        """The length is never further than this from ratio · n, once n has reached the minimum."""
        return abs(self.offset) + self.ratio * (self.multiple - 1) + (self.even_at > 1)

    def covers(self, other: "Length") -> bool:
        """Say whether it is sure to be no shorter than the other."""
        return (
            self.ratio == other.ratio
            and self.multiple % other.multiple == 0
            and self.minimum >= other.minimum
            and self.offset >= other.offset
        )

    def __add__(self, pixels: int) -> "Length":
        return replace(self, offset=self.offset + pixels)

    def __floordiv__(self, divisor: int) -> "Length":
        return replace(self, ratio=self.ratio / divisor, offset=self.offset / divisor)

    def __mul__(self, factor: int) -> "Length":
        """The product holds for inputs that are multiples of `even_at`."""
        if factor == 1:
            return self
        return replace(self, ratio=self.ratio * factor, offset=Fraction(math.floor(self.offset) * factor))

    def __str__(self) -> str:
        if not self.ratio:
            return str(self.offset)
        margin = math.floor(self.offset)
        return f"×{self.ratio}" + (f"{margin:+}" if margin else "")


@dataclass(frozen=True)
class Axis:
    """Pixel i depends on the input's pixels from i / ratio − before to i / ratio + after."""

    length: Length = Length()
    before: Fraction = Fraction(0)
    after: Fraction = Fraction(0)
    assumes: int = 1
    """`length` holds only if the input's is a multiple of this."""
    is_local: bool = True
    """This is False if computing any of its pixels takes the input's whole length."""
    drift: Fraction = Fraction(0)
    """A resize whose step follows the picture's size may move the range by so many pixels either way."""

    @property
    def is_point(self) -> bool:
        """An axis of one pixel can stand for all of another tensor's."""
        return not self.length.ratio and self.length.offset == 1

    @property
    def reach(self) -> int:
        """The reach counts whole input pixels, from the one that a pixel lies in."""
        ratio = self.length.ratio
        return max(0, math.floor(self.before), math.floor(self.after + 1 - 1 / ratio)) if ratio else 0

    def reading(self, length: Length, first: Fraction | int, last: Fraction | int) -> "Axis":
        """Return an axis whose pixel reads this one's from `first` to `last`, counted from the same place."""
        if not (length.ratio and self.length.ratio):
            return Axis(length, assumes=self.assumes, is_local=self.is_local and not self.length.ratio)
        # A pixel must also exist: near a cut edge, a tensor that was cropped does not have it.
        before = max(self.before - first / self.length.ratio, Fraction(0))
        after = max(self.after + last / self.length.ratio, (1 - length.offset) / length.ratio - 1)
        return replace(self, length=length, before=before, after=after)

    def assuming(self, multiple: int) -> "Axis":
        assumes = math.lcm(self.assumes, multiple)
        if assumes > MAX_LENGTH_TERM:
            raise InputError(
                f"it needs sizes that are multiples of {assumes}; the limit is {MAX_LENGTH_TERM}"
            )
        return replace(self, assumes=assumes)

    def everywhere(self) -> "Axis":
        return replace(self, is_local=False)

    def depending_on(self, other: "Axis") -> "Axis":
        """Return it as the axis of values that may also read all of another's pixels."""
        return replace(self.assuming(other.assumes), is_local=self.is_local and other.is_local)

    def sliding(self, span: int, stride: int, lead: int, trail: int) -> "Axis":
        """Return the axis under a window of `span` pixels, with so much padding at each end."""
        return self.reading((self.length + (lead + trail - span)) // stride + 1, -lead, span - 1 - lead)

    def widened(self, pixels: int) -> "Axis":
        return self.reading(self.length, -pixels, pixels)

    def enlarged(self, factor: int) -> "Axis":
        if factor == 1:
            return self
        return self.assuming(self.length.even_at).reading(
            self.length * factor, Fraction(1 - factor, factor), 0
        )

    def merged(self, other: "Axis") -> "Axis | None":
        """Return the axis of a value computed from both, or None if no input makes them equally long."""
        own, its, multiples = self.length, other.length, [other.assumes]
        if own != its:
            if len({(each.ratio, math.floor(each.offset), each.minimum) for each in (own, its)}) > 1:
                return None
            multiples += [own.even_at, own.multiple, its.even_at, its.multiple]
        return replace(
            self.assuming(math.lcm(*multiples)),
            before=max(self.before, other.before),
            after=max(self.after, other.after),
            is_local=self.is_local and other.is_local,
            drift=max(self.drift, other.drift),
        )
