"""What is known of a tensor before any picture is: its channels, how its size follows, how it is stored."""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal, NamedTuple

Size = tuple[int, int]
"""Width and height."""

Storage = Literal["fp8", "f16", "f32", "unorm8", "snorm8", "unorm10", "unorm11"]
"""The values that a tensor can hold. Arrays of any of these are passed round as f32."""

CODE_LIMITS: dict[str, tuple[int, ...]] = {
    "unorm8": (255,) * 4,
    "snorm8": (127,) * 4,
    "unorm10": (1023,) * 3,
    "unorm11": (2047, 2047, 1023),
}
"""For normalised integers: each channel's code for 1.0."""


class Sizes(NamedTuple):
    """The sizes that all of a graph's others follow from."""

    input: Size
    output: Size


@dataclass(frozen=True)
class Grid:
    """A size: the base's, padded to a `multiple`, times `ratio` rounded down, with a `border` all round."""

    base: Literal["input", "output", "point"] = "input"
    ratio: Fraction = Fraction(1)
    multiple: int = 1
    border: int = 0

    def size(self, sizes: Sizes) -> Size:
        base = {"input": sizes.input, "output": sizes.output, "point": (1, 1)}[self.base]
        width, height = (
            math.floor((length + -length % self.multiple) * self.ratio) + 2 * self.border for length in base
        )
        return width, height


GRIDS = {
    "render": Grid(),
    "render/2": Grid(ratio=Fraction(1, 2)),
    "padded": Grid(multiple=32),
    "padded+2": Grid(multiple=32, border=2),
    "padded/2": Grid(ratio=Fraction(1, 2), multiple=32),
    "reconstruction": Grid("output", Fraction(3, 2)),
    "reconstruction/2": Grid("output", Fraction(3, 4)),
    "output": Grid("output"),
    "point": Grid("point"),
}
"""The grids of temporal graphs that an input can name."""


@dataclass(frozen=True)
class Shape:
    """A picture network's tensor has a `scale` and a `reach`. A temporal one has `own_grid` instead."""

    channels: int
    scale: int = 1
    reach: Fraction = Fraction(0)
    """How far in from a cut edge its values differ from the whole picture's, in input pixels."""
    own_grid: Grid | None = None
    storage: Storage | None = None
    """None leaves it to the engine's precision or, for an input, to the user's array."""

    @property
    def grid(self) -> Grid:
        return self.own_grid or Grid(ratio=Fraction(self.scale))
