"""A 1×1 convolution's input that is never stored: the kernel works it out as it stages it."""

from dataclasses import dataclass

from d4r_kernels.depthwise import Depthwise
from d4r_kernels.fields import Field, Site
from d4r_kernels.index import Index, ceil_div
from d4r_kernels.tensors import GROUP, pack_group, zero_past_end
from d4r_shaders import Value


@dataclass(frozen=True)
class Computed:
    value: Field
    """Only element-wise functions lie between this and any depthwise filter in it."""
    channels: int
    epsilon: float | None = None
    """If this is given, each pixel's channels are brought to mean 0 and variance 1."""

    @property
    def groups(self) -> int:
        return ceil_div(self.channels, GROUP)

    @property
    def filters(self) -> list[Depthwise]:
        return [each for each in dict.fromkeys(self.value.walk()) if isinstance(each, Depthwise)]

    def column(self, x: Index, top: Index, rows: int, group: Index, height: Value) -> list[Value]:
        """Return a group of so many pixels from (x, top) down, as f16 and before any norm."""
        channels = [group * GROUP + member for member in range(GROUP)]
        filtered = {each: each.column(x, top, rows, channels) for each in self.filters}
        vectors = []
        for row in range(rows):
            y = (top + row).at_most(height - 1)
            sites = (
                Site(x, y, channel, {each: sums[row][member] for each, sums in filtered.items()})
                for member, channel in enumerate(channels)
            )
            vectors.append(pack_group([zero_past_end(self.value, site, self.channels) for site in sites]))
        return vectors
