"""Finds the Length that a file's arithmetic on sizes comes to.

Exporters spell the same size in many ways. So nothing is matched: the arithmetic is tried on a number of
picture sizes, and a Length is fitted to the answers.
"""

import math
from collections.abc import Callable, Iterator
from fractions import Fraction

from d4r.errors import InputError
from d4r.graph import GraphBuilder, Length
from d4r.graph.axes import MAX_LENGTH_TERM

Trial = tuple[int, int]
"""The input's height and width."""

_ROUND = 2**8 * 3**2 * 5 * 7
"""A multiple of every usual stride and window."""
_WIDEST_STEP = 256


class SizeInference:
    """`declared` is the size that the file fixes, if it does. Its numbers are then read as that size's."""

    def __init__(self, net: GraphBuilder, declared: Trial | None) -> None:
        self._net, self.declared = net, declared

    @property
    def typical(self) -> Trial:
        base = math.lcm(_ROUND, self._net.multiple)
        return self.declared or (2 * base, 3 * base)

    def length(self, tensor: str, axis: int, trial: Trial | None = None) -> int:
        return self._net.shapes[tensor].grid[axis].at((trial or self.typical)[axis])

    def trials(self) -> Iterator[Trial]:
        """A few sizes that the network so far allows, with all sorts of remainders."""
        base, step = math.lcm(_ROUND, self._net.multiple), self._net.multiple
        for down, across in ((0, 0), (1, 2), (2, 1), (3, 7), (5, 3), (base - 1, 4), (14, base - 1)):
            yield base + down * step, base + across * step

    def is_constant(self, number: Callable[[Trial], object]) -> bool:
        return len({number(trial) for trial in self.trials()}) == 1

    def constant(self, what: str, number: Callable[[Trial], int]) -> int:
        if not self.is_constant(number):
            raise InputError(f"its {what} depends on the picture's size")
        return number(self.typical)

    def fit(self, axis: int, number: Callable[[Trial], int]) -> Length:
        base, step = math.lcm(_ROUND, self._net.multiple), self._net.multiple

        def at(length: int) -> int:
            return number((length, base) if axis == 0 else (base, length))

        ratio = Fraction(at(2 * base) - at(base), base)
        offset = at(base) - ratio * base
        guesses = [
            Length(ratio, offset + Fraction(part, ratio.denominator))
            for part in range(min(ratio.denominator, _WIDEST_STEP))
        ]
        beyond = at(base + step) - at(base)
        if ratio and beyond > math.ceil(ratio * step) and (beyond / ratio).denominator == 1:
            guesses.append(Length(ratio, offset, multiple=int(beyond / ratio)))
        # The lengths of earlier tensors come first, for an operation may need the very same one.
        earlier = {
            shape.grid[axis]: None for shape in self._net.shapes.values() if shape.grid[axis].ratio == ratio
        }
        for guess in (*earlier, *guesses):
            widest = min(max(guess.multiple, guess.even_at), _WIDEST_STEP)
            if all(guess.at(trial[axis]) == number(trial) for trial in self.trials()) and all(
                guess.at(length) == at(length) for length in range(base, base + widest + 2, step)
            ):
                return guess
        # Sizes that jump in another way, such as being cut to a multiple, are regular at those multiples.
        jumps = [
            length
            for length in range(step, _WIDEST_STEP + 1, step)
            if at(base + length) - at(base) == ratio * length
        ]
        if ratio and jumps and jumps[0] > step:
            self.require(jumps[0])
            return self.fit(axis, number)
        raise InputError("it works out a size in a way that d4r cannot follow; export it with a fixed size")

    def require(self, multiple: int) -> None:
        self._net.multiple = math.lcm(self._net.multiple, multiple)
        if self._net.multiple > MAX_LENGTH_TERM:
            raise InputError(f"it needs sizes that are multiples of more than {MAX_LENGTH_TERM}")

    def resized(self, tensor: str, axis: int, number: Callable[[Trial], int]) -> Length:
        """Work out what a number must mean as the new length of a tensor."""
        if not self.is_constant(number):
            return self.fit(axis, number)
        if (pixels := number(self.typical)) < 1:
            raise InputError(f"it resizes to {pixels} pixels")
        old, length = self._net.shapes[tensor].grid[axis], self.length(tensor, axis)
        if not self.declared or pixels == 1:
            return Length.fixed(pixels)
        lengths = (shape.grid[axis] for shape in reversed(self._net.shapes.values()))
        alike = [each for each in lengths if each.ratio and each.at(self.declared[axis]) == pixels]
        ratio = Fraction(pixels, length)
        return alike[0] if alike else old * ratio.numerator // ratio.denominator

    def same_padding(
        self, tensor: str, spans: tuple[int, ...], stride: tuple[int, ...], lower: bool
    ) -> tuple[int, ...]:
        """Pad as TensorFlow does, to leave ⌈length / stride⌉ pixels. An odd pixel leads if `lower`."""
        leads, trails = [], []
        for axis, (span, step) in enumerate(zip(spans, stride, strict=True)):
            total = max(0, span - 1 - (self.length(tensor, axis) - 1) % step)
            if span > 1 and step > 1:  # The amounts hold only for lengths with this remainder.
                self.require((self._net.shapes[tensor].grid[axis] // step).even_at)
            leads.append((total + lower) // 2)
            trails.append(total - leads[-1])
        return (*leads, *trails)
