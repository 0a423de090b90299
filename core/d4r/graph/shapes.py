"""What is known of a tensor before any picture is: its channels, how its size follows, how it is stored."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Literal, NamedTuple

from d4r.errors import InputError
from d4r.graph.axes import Axis, Length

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
    lengths: tuple[Length, ...] = ()
    """A picture network's grid has these instead: its height, then its width."""

    def size(self, sizes: Sizes) -> Size:
        if self.lengths:
            down, across = self.lengths
            return across.at(sizes[across.of_output][0]), down.at(sizes[down.of_output][1])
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
    """A picture network's tensor has `axes`. A temporal one has `own_grid` instead."""

    channels: int
    axes: tuple[Axis, ...] = (Axis(), Axis())
    """y, then x, as all pairs of settings are."""
    own_grid: Grid | None = None
    storage: Storage | None = None
    """None leaves it to the engine's precision or, for an input, to the user's array."""

    @property
    def lengths(self) -> tuple[Length, ...]:
        return tuple(axis.length for axis in self.axes)

    @property
    def grid(self) -> Grid:
        return self.own_grid or Grid(lengths=self.lengths)

    @property
    def scale(self) -> int:
        """Its width over the input's, rounded down."""
        return int(self.axes[1].length.ratio)

    @property
    def size_text(self) -> str:
        return " by ".join(dict.fromkeys(map(str, reversed(self.lengths))))

    def along(self, change: Callable[..., Axis], *pairs: Iterable[object]) -> "Shape":
        """With each axis changed. `change` also gets that axis's member of each of the `pairs`."""
        return replace(self, axes=tuple(map(change, self.axes, *pairs)))


def merged_axes(shapes: Iterable[Shape], *, spreads: bool = False) -> tuple[Axis, ...]:
    """Of values that are computed from all these. If it `spreads`, one pixel can stand for a whole axis."""

    def merge(*axes: Axis) -> Axis:
        result, *others = sorted(axes, key=lambda axis: axis.is_point)
        for axis in others:
            if spreads and axis.is_point:
                result = result.assuming(axis.assumes).everywhere()
            elif merged := result.merged(axis):
                result = merged
            else:
                raise InputError(f"its inputs differ in size: {result.length} and {axis.length}")
        return result

    return tuple(map(merge, *(shape.axes for shape in shapes)))
