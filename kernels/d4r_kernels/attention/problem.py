"""What all schedules for attention share: where the queries and their keys lie. Pairs are x, y."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from d4r_kernels.attention.condensing import condensed
from d4r_kernels.index import Index, ceil_div
from d4r_kernels.output import Output
from d4r_kernels.schedule import Grid, Schedule
from d4r_kernels.tensors import GROUP, Anchor, Tensor
from d4r_shaders import Value, boolean, maximum, minimum, select, typed, u32, vector, workgroup_id

NO_KEY = -30_000.0
"""This score, which f16 holds, gives a key no weight."""


class Token(NamedTuple):
    x: Index
    y: Index
    """The place is always safe to read."""
    exists: Value
    """If it does not, its values are zeros."""
    counts: Value
    """If a key does not, it has no weight."""


@dataclass(frozen=True)
class Heads:
    """The heads lie side by side in a tensor, from one of its groups of channels on."""

    tensor: Tensor
    first: int
    groups: int
    """Each has so many groups."""

    @property
    def width(self) -> int:
        return self.groups * GROUP

    def values(self, x: Index, y: Index, head: Index, group: Index | int) -> list[Value]:
        return self.tensor.group(x, y, head * self.groups + group + self.first)

    def packed(self, token: Token, head: Index, group: Index) -> Value:
        """Return a group as f16."""
        words = self.tensor.packed_group(token.x, token.y, head * self.groups + group + self.first)
        return select(token.exists, words, 0)


@dataclass(frozen=True, kw_only=True)
class Attention(ABC):
    """The queries are taken by windows."""

    queries: Heads
    keys: Heads
    values: Heads
    output: Output
    heads: int
    window: tuple[int, int]
    shift: tuple[int, int] = (0, 0)

    @property
    def query_count(self) -> int:
        return math.prod(self.window)

    @property
    def _leads(self) -> list[int]:
        return [-shift % side for shift, side in zip(self.shift, self.window, strict=True)]

    def grid(self, width: int, height: int, block: int) -> Grid:
        """A workgroup takes a block of one head's queries. A window's come together, to share the cache."""
        across, down = (
            ceil_div(each + lead, side)
            for each, lead, side in zip((width, height), self._leads, self.window, strict=True)
        )
        return self.heads * ceil_div(self.query_count, block), across, down

    def head_and_block(self) -> tuple[Index, Index]:
        return Index(workgroup_id()[0]) % self.heads, Index(workgroup_id()[0]) // self.heads

    def _place(self, number: Index, sides: tuple[int, ...], step: int = 1, margin: int = 0) -> Value:
        """Return where a token of this workgroup's window lies. Left of or above the picture, it wraps."""
        _, *window = workgroup_id()
        places = zip(window, self.window, self._leads, strict=True)
        corner = vector(*(at * (side // step) - (lead // step + margin) for at, side, lead in places))
        return corner + vector((number % sides[0]).value, (number // sides[0]).value)

    def query(self, number: Index) -> Token:
        is_real = number.value < self.query_count
        return _token(self.queries.tensor, self._place(number, self.window), is_real)

    @property
    @abstractmethod
    def key_count(self) -> int | Value: ...

    @abstractmethod
    def key(self, number: Index) -> Token: ...

    @abstractmethod
    def may_lack_keys(self, stop: Index) -> Value | None:
        """Say whether a key before `stop` may need a mask. It is None if none ever does."""


def _token(tensor: Tensor, place: Value, is_real: Value) -> Token:
    (x, y), (width, height, _) = place, tensor.extent()
    exists = (x < width) & (y < height) & is_real
    return Token(Index(minimum(x, width - 1)), Index(minimum(y, height - 1)), exists, exists)


@dataclass(frozen=True, kw_only=True)
class InWindows(Attention):
    """Its biases take the weight from keys beyond a window's last."""

    margin: int
    key_step: int
    multiple: int

    @property
    def key_window(self) -> tuple[int, ...]:
        return tuple(each // self.key_step + 2 * self.margin for each in self.window)

    @property
    def key_count(self) -> int:
        return math.prod(self.key_window)

    def key(self, number: Index) -> Token:
        place = self._place(number, self.key_window, self.key_step, self.margin)
        token = _token(self.keys.tensor, place, number.value < self.key_count)
        if self.margin:
            return token._replace(counts=typed(True, boolean))
        width, height = (self.keys.tensor.size() + (self.multiple - 1)) // self.multiple * self.multiple
        return token._replace(counts=(place[0] < width) & (place[1] < height))

    def may_lack_keys(self, stop: Index) -> Value | None:
        first, last = (self.key(Index.of(each)).counts for each in (0, self.key_count - 1))
        return None if self.margin else ~(first & last)


@dataclass(frozen=True, kw_only=True)
class Global(Attention):
    anchor: Anchor
    """This places the queries in their whole picture."""
    key_step: int

    @property
    def _sides(self) -> Value:
        return condensed(maximum(self.anchor.whole // self.key_step, typed(1, u32)))[0]

    @property
    def key_count(self) -> Value:
        return self._sides[0] * self._sides[1]

    def key(self, number: Index) -> Token:
        place = vector(number.value % self._sides[0], number.value // self._sides[0])
        return _token(self.keys.tensor, place, number.value < self.key_count)

    def may_lack_keys(self, stop: Index) -> Value:
        return self.key_count < stop.value


@dataclass(frozen=True)
class AttentionSchedule(Schedule):
    attention: Attention

    @abstractmethod
    def pack(self, bias: NDArray[np.float32]) -> bytes:
        """[head][query][key] biases → the content of the kernel's `weights` buffer."""
