"""Unsigned coordinates that remember which part of them is known while tracing."""

from dataclasses import dataclass
from math import gcd

from d4r_shaders import Value, maximum, minimum, typed, u32


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple


@dataclass(frozen=True, eq=False)
class Index:
    """`base · step + offset`, where only the GPU knows `base`.

    Channel 8·g + 3 is then seen to be lane 3 of vector g, and pixel 4·x + 1 of a picture enlarged four
    times to be pixel x of its source. So code that asks for one value at a time still gets wide loads.
    """

    base: Value | None = None
    step: int = 1
    offset: int = 0

    @staticmethod
    def of(number: "Index | Value | int") -> "Index":
        if isinstance(number, Index):
            return number
        return Index(offset=number) if isinstance(number, int) else Index(number)

    @property
    def known(self) -> int | None:
        return self.offset if self.base is None else None

    @property
    def value(self) -> Value:
        return typed(self.offset, u32) if self.base is None else self.base * self.step + self.offset

    def at_most(self, limit: Value | int) -> "Index":
        if self.base is None and isinstance(limit, int):
            return Index.of(min(self.offset, limit))
        return Index(minimum(self.value, limit))

    def beyond(self, start: int) -> "Index":
        """Return the distance past `start`. Before `start` the result means nothing, but does not wrap."""
        if self.base is None:
            return Index.of(max(self.offset - start, 0))
        if start % self.step or self.offset >= self.step:
            return Index(maximum(self.value, start) - start)
        return Index(maximum(self.base, start // self.step) - start // self.step, self.step, self.offset)

    def __add__(self, number: "Index | Value | int") -> "Index":
        other = Index.of(number)
        offset = self.offset + other.offset
        if self.base is None:
            return Index(other.base, other.step, offset)
        if other.base is None:
            return Index(self.base, self.step, offset)
        step = gcd(self.step, other.step)
        return Index(self.base * (self.step // step) + other.base * (other.step // step), step, offset)

    def __mul__(self, factor: int) -> "Index":
        return Index(self.base, self.step * factor, self.offset * factor)

    def __floordiv__(self, divisor: int) -> "Index":
        whole, rest = divmod(self.offset, divisor)
        if self.base is None or self.step % divisor == 0:
            return Index(self.base, self.step // divisor, whole)
        return Index((self.base * self.step + rest) // divisor, 1, whole)

    def __mod__(self, divisor: int) -> "Index":
        rest = self.offset % divisor
        if self.base is None or self.step % divisor == 0:
            return Index.of(rest)
        return Index((self.base * self.step + rest) % divisor)
