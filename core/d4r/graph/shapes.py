"""What is known of a tensor before any picture is: its channels, how its size follows, how it is stored."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Literal, NamedTuple

from d4r.errors import InputError
from d4r.graph.axes import Axis, Length

Size = tuple[int, int]
"""A size is a width and then a height."""

Storage = Literal["fp8", "f16", "f32", "unorm8", "snorm8", "unorm10", "unorm11"]
"""A storage decides which values a tensor can hold. Arrays of any storage are passed round as f32."""

CODE_LIMITS: dict[str, tuple[int, ...]] = {
    "unorm8": (255,) * 4,
    "snorm8": (127,) * 4,
    "unorm10": (1023,) * 3,
    "unorm11": (2047, 2047, 1023),
}
"""Normalised integers have these codes for 1.0, by channel."""


class Sizes(NamedTuple):
    """The sizes that all of a graph's others follow from."""

    input: Size
    output: Size


class Grid(NamedTuple):
    """A tensor's height and width, for pictures of any size."""

    down: Length
    across: Length

    @staticmethod
    def square(length: Length) -> "Grid":
        return Grid(length, length)

    def size(self, sizes: Sizes) -> Size:
        down, across = self
        return across.at(sizes[across.of_output][0]), down.at(sizes[down.of_output][1])


GRIDS = {
    name: Grid.square(length)
    for name, length in {
        "render": Length(),
        "render/2": Length(Fraction(1, 2)),
        "padded": Length(multiple=32),
        "padded+2": Length(multiple=32) + 4,
        "padded/2": Length(Fraction(1, 2), multiple=32),
        "reconstruction": Length(Fraction(3, 2), of_output=True),
        "reconstruction/2": Length(Fraction(3, 4), of_output=True),
        "output": Length(of_output=True),
        "tokens": Length(Fraction(1, 4), multiple=128, minimum=1024, of_output=True),
        # Preset K's stages also work on a grid that is too small for its layers.
        "few tokens": Length(Fraction(1, 4), multiple=64, of_output=True),
        "blocks": Length(multiple=16, of_output=True),
        "point": Length.fixed(1),
    }.items()
}
"""An input of a temporal graph names one of these grids."""


@dataclass(frozen=True)
class Shape:
    channels: int
    axes: tuple[Axis, ...] = (Axis(), Axis())
    """The y axis comes first, as in all pairs of settings."""
    storage: Storage | None = None
    """None leaves the storage to the engine's precision or, for an input, to the user's array."""
    is_temporal: bool = False
    """A temporal upscaler's stages take such tensors, and a picture network's operations do not."""

    @staticmethod
    def temporal(channels: int, grid: Grid, storage: Storage | None) -> "Shape":
        return Shape(channels, tuple(map(Axis, grid)), storage, is_temporal=True)

    @property
    def grid(self) -> Grid:
        return Grid(*(axis.length for axis in self.axes))

    @property
    def scale(self) -> int:
        """This is its width over the input's, rounded down."""
        return int(self.axes[1].length.ratio)

    @property
    def size_text(self) -> str:
        return " by ".join(dict.fromkeys(map(str, reversed(self.grid))))

    def along(self, change: Callable[..., Axis], *pairs: Iterable[object]) -> "Shape":
        """Return it with each axis changed. `change` also gets that axis's member of each of the `pairs`."""
        return replace(self, axes=tuple(map(change, self.axes, *pairs)))


def merged_axes(shapes: Iterable[Shape], *, spreads: bool = False) -> tuple[Axis, ...]:
    """Return the axes of values computed from all these. With `spreads`, a pixel can stand for an axis."""

    def merge(*axes: Axis) -> Axis:
        result, *others = sorted(axes, key=lambda axis: axis.is_point)
        for axis in others:
            if spreads and axis.is_point:
                result = result.depending_on(axis)
            elif merged := result.merged(axis):
                result = merged
            else:
                raise InputError(f"its inputs differ in size: {result.length} and {axis.length}")
        return result

    return tuple(map(merge, *(shape.axes for shape in shapes)))
