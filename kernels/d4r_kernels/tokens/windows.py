"""Moves a row of windows between device memory and workgroup memory."""

from collections.abc import Iterator
from contextlib import nullcontext

from d4r_kernels.index import Index, ceil_div
from d4r_kernels.tensors import GROUP, Features
from d4r_kernels.tokens.products import Quarters, Staged
from d4r_shaders import Value, clamp, i32, local_index, loop, maximum, minimum, u32, vector, when


def _reflected(place: Value, size: Value) -> Value:
    """Reflect without repeating the edge. The clamp is for windows that lie wholly outside."""
    distance = maximum(place, 0 - place)
    return maximum(minimum(distance, 2 * size - 2 - distance), 0)


class Windows:
    """`count` windows side by side. `corner` is signed, and counts cells of 2×2 tokens.

    Where a shift is odd, they lie one token further on, and have no coarse tokens.
    """

    def __init__(
        self, corner: Value, count: int, threads: int, unroll: bool, side: int = 4, odd: Value | int = 0
    ) -> None:
        self._cells, self._odd = side // 2, odd
        self._corner, self._count, self._threads, self._unroll = corner, count, threads, unroll

    def _items(self, count: int, *, repeats: bool) -> Iterator[Index]:
        """Threads that are left over wait, or with `repeats` take the first items again."""
        if not self._unroll:
            yield from map(Index, loop(count, start=local_index(), step=self._threads))
            return
        whole = count - count % self._threads
        yield from (Index(local_index()) + first for first in range(0, whole, self._threads))
        if whole < count:
            with nullcontext() if repeats else when(local_index() < count - whole):
                yield (Index(local_index()) + whole) % count

    def _pieces(
        self, tensor: Features, *, coarse: bool, repeats: bool = False
    ) -> Iterator[tuple[Value, Index, Index]]:
        """This thread's vectors: each one's signed place in the tensor, its line, and its first channel."""
        groups, side = ceil_div(tensor.channels, GROUP), self._cells
        for item in self._items(self._count * side**2 * (1 if coarse else 4) * groups, repeats=repeats):
            line = item // groups
            cell = line if coarse else line // 4
            place = self._corner + vector(
                (cell // side**2 * side + cell % side).value, (cell // side % side).value
            ).to(i32)
            if not coarse:
                place = place * 2 + vector((line % 2).value, (line // 2 % 2).value).to(i32) + self._odd
            yield place, line, item % groups * GROUP

    def read(
        self, tensor: Features, *, coarse: bool = False, border: int = 0, repeats: bool = False
    ) -> Iterator[tuple[Value, Index, Index]]:
        """Yield this thread's vectors, each with its line and its first channel.

        Outside the grid, tokens come from the tensor's border if it has one, and else by reflection.
        """
        size = vector(*tensor.extent()[:2]).to(i32)
        for place, line, channel in self._pieces(tensor, coarse=coarse, repeats=repeats):
            x, y = (clamp(place + border, 0, size - 1) if border else _reflected(place, size)).to(u32)
            yield tensor.packed_group(Index(x), Index(y), channel // GROUP), line, channel

    def request(self, tensor: Features, *, coarse: bool = False, border: int = 0) -> None:
        """Start all the loads of a later `read`, so that their waits overlap."""
        if self._unroll:
            list(self.read(tensor, coarse=coarse, border=border, repeats=True))

    def gather(
        self, tensor: Features, staged: Staged | Quarters, *, coarse: bool = False, border: int = 0
    ) -> None:
        self.request(tensor, coarse=coarse, border=border)
        for words, line, channel in self.read(tensor, coarse=coarse, border=border):
            staged.array[staged.at(line, channel).value] = words

    def scatter(self, staged: Staged | Quarters, tensor: Features, *, coarse: bool = False) -> None:
        for _ in self.scattered(staged, tensor, coarse=coarse):
            pass

    def scattered(
        self, staged: Staged | Quarters, tensor: Features, *, coarse: bool = False
    ) -> Iterator[tuple[Value, Index, Index]]:
        """Store this thread's vectors, and yield each with its line and its first channel."""
        width, height, _ = tensor.extent()
        for place, line, channel in self._pieces(tensor, coarse=coarse):
            words = staged.array[staged.at(line, channel).value]
            yield words, line, channel
            x, y = place.to(u32)  # Left of or above the grid these wrap round.
            with when((x < width) & (y < height)):
                at = tensor.address(tensor.pixel(Index(x), Index(y)), channel)
                tensor.buffer(writable=True)[at.value] = words
