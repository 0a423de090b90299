"""The end of every kernel: evaluate the fused operations and store the result."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from math import gcd

from d4r_kernels.fields import Field, Site, Sum
from d4r_kernels.index import Index, ceil_div, round_up
from d4r_kernels.rounding import is_beyond
from d4r_kernels.tensors import GROUP, OVERFLOW, Features, Picture, Tensor, zero_past_end
from d4r_shaders import Value, when


@dataclass(frozen=True)
class Output:
    """Stores `value` into `tensor`, which is `shuffle` times as wide and high as the kernel's own grid.

    What one pixel of that grid yields is cut into groups that are contiguous in memory: eight channels
    of features, or one row of the pixel's block in a picture. A thread writes one group for a run of
    pixels. A convolution orders its sums by group, so it fuses a pixel shuffle just by packing its
    weights in that order.
    """

    tensor: Features | Picture
    value: Field
    shuffle: int = 1
    reports_overflow: bool = False
    """True if a picture's value that is not finite sets the flag in OVERFLOW."""

    @property
    def group_size(self) -> int:
        return self.shuffle * self.tensor.channels if isinstance(self.tensor, Picture) else GROUP

    @property
    def group_sums(self) -> int:
        """Sums that a convolution keeps for a group: whole vectors."""
        return round_up(self.group_size, 4)

    @property
    def groups(self) -> int:
        if isinstance(self.tensor, Picture):
            return self.shuffle
        return self.shuffle**2 * ceil_div(self.tensor.channels, GROUP)

    @property
    def run(self) -> int:
        """The fewest neighbouring pixels whose groups fill whole words: 1, 2 or 4."""
        return 4 // gcd(4, self.shuffle * self.tensor.pixel_bytes)

    def extent(self) -> tuple[Value, Value]:
        """The width and height of the kernel's own grid."""
        width, height, _ = self.tensor.extent()
        return width // self.shuffle, height // self.shuffle

    def channels(self, group: Index) -> list[Index]:
        """List the channels of a group's members, where there is no shuffle."""
        return [self._place(group, member)[2] for member in range(self.group_size)]

    def read_extents(self) -> None:
        """Load every tensor's size now, rather than in each branch and loop that needs it."""
        for field in (self.tensor, *self.value.walk()):
            if isinstance(field, Tensor):
                field.extent()

    def _place(self, group: Index, member: int) -> tuple[Index, Index, Index]:
        """Return where a member of a group goes: x and y within the pixel's block, and channel."""
        if isinstance(self.tensor, Picture):
            x, channel = divmod(member, self.tensor.channels)
            return Index.of(x), group, Index.of(channel)
        per_pixel = ceil_div(self.tensor.channels, GROUP)
        if self.shuffle == 1:
            return Index(), Index(), group * GROUP + member
        block_pixel = group // per_pixel
        return block_pixel % self.shuffle, block_pixel // self.shuffle, group % per_pixel * GROUP + member

    def channel_order(self) -> list[int | None]:
        """List the output channel of each sum that a convolution keeps, or None for padding."""
        order: list[int | None] = []
        for group in range(self.groups):
            for member in range(self.group_sums):
                x, y, channel = (part.offset for part in self._place(Index.of(group), member))
                is_real = member < self.group_size and channel < self.tensor.channels
                order.append((channel * self.shuffle + y) * self.shuffle + x if is_real else None)
        return order

    def write(self, x: Index, y: Index, group: Index, sums: Sequence[Sequence[Value]] = ()) -> None:
        """Store a group for the run from (x, y) on. `sums` has each pixel's, by member."""
        self.store(*self.evaluate(x, y, group, sums))

    def evaluate(
        self, x: Index, y: Index, group: Index, sums: Sequence[Sequence[Value]]
    ) -> tuple[Site, list[Value]]:
        """Return where a group starts in the tensor, and its values."""
        sites = []
        for pixel in range(self.run):
            for member in range(self.group_size):
                dx, dy, channel = self._place(group, member)
                known: dict[Field, Value] = {Sum(): sums[pixel][member]} if sums else {}
                sites.append(Site((x + pixel) * self.shuffle + dx, y * self.shuffle + dy, channel, known))
        if isinstance(self.tensor, Picture):
            return sites[0], [self.value.at(site) for site in sites]
        return sites[0], [zero_past_end(self.value, site, self.tensor.channels) for site in sites]

    def store(self, first: Site, values: Sequence[Value]) -> None:
        if isinstance(self.tensor, Picture):
            self.tensor.write(first.x, first.y, values)
            if self.reports_overflow:
                with when(is_beyond(reduce(Value.__add__, values))):
                    OVERFLOW[0] = 1
        else:
            self.tensor.write(first.x, first.y, first.channel // GROUP, values)
