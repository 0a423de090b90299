"""Files treat tensors as arrays of any rank. A view says how one is laid over a tensor of the graph."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from d4r.errors import InputError

Array = NDArray[Any]
MAX_RANK = 8


class Digit(NamedTuple):
    """A part of an array's index. The tensor's channel is the number that all the `c` digits spell."""

    axis: str
    """The axis is `c`, `y` or `x`."""
    count: int = 0  # type: ignore[assignment]
    """The count is 0 for the picture's rows or columns. Else a `y` or `x` digit counts within blocks."""


Y, X = Digit("y"), Digit("x")
Dimension = tuple[Digit, ...]
"""A dimension of size 1 has no digits."""


class View(NamedTuple):
    tensor: str
    dimensions: tuple[Dimension, ...]

    @property
    def rank(self) -> int:
        return len(self.dimensions)

    @property
    def digits(self) -> list[Digit]:
        return [digit for dimension in self.dimensions for digit in dimension]

    @property
    def channels(self) -> Array:
        """The channels' numbers, in an array of the view's rank."""
        shape = [math.prod(digit.count for digit in each if digit.axis == "c") for each in self.dimensions]
        return np.arange(math.prod(shape)).reshape(shape)

    def axis(self, number: int) -> int:
        if not -self.rank <= number < self.rank:
            raise InputError(f"it names axis {number} of an array that has {self.rank}")
        return number % self.rank

    def without(self, axes: Sequence[int]) -> "View":
        dropped = set(map(self.axis, axes))
        if any(self.dimensions[axis] for axis in dropped):
            raise InputError("it removes an axis that is longer than 1")
        return self._replace(
            dimensions=tuple(each for at, each in enumerate(self.dimensions) if at not in dropped)
        )

    def with_new(self, axes: Sequence[int]) -> "View":
        if (rank := self.rank + len(axes)) > MAX_RANK:
            raise InputError(f"it would have more than {MAX_RANK} axes")
        dimensions = list(self.dimensions)
        for axis in sorted(axis % rank for axis in axes):
            dimensions.insert(axis, ())
        return self._replace(dimensions=tuple(dimensions))

    def is_spatial(self, axis: int) -> bool:
        return any(digit.axis != "c" for digit in self.dimensions[axis])

    def picture_axis(self, axis: int) -> int | None:
        """Return 0 if this axis is the rows, and 1 if it is the columns."""
        return next((own for own, digit in enumerate((Y, X)) if self.dimensions[axis] == (digit,)), None)


Operand = View | Array


def counted(channels: int) -> Dimension:
    return (Digit("c", channels),) if channels > 1 else ()


def block_size(digits: Iterable[Digit], axis: str) -> int:
    return math.prod(digit.count for digit in digits if digit.axis == axis and digit.count)


def joined(dimensions: Iterable[Dimension]) -> tuple[Dimension, ...]:
    """Merge neighbouring digits that belong to the same axis."""

    def join(digits: Dimension) -> Dimension:
        result: list[Digit] = []
        for digit in digits:
            if result and result[-1].axis == digit.axis and digit.count:
                result[-1] = Digit(digit.axis, result[-1].count * digit.count)
            else:
                result.append(digit)
        return tuple(result)

    return tuple(map(join, dimensions))
