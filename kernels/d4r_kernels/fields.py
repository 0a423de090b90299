"""Fields: tensors as functions from a place to a value. Fusing operations is composing fields.

Fields are frozen and compare by content, so layers that differ only in their weights share one kernel.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from d4r_kernels.elementwise import FUNCTIONS, PASS_OVERFLOW
from d4r_kernels.index import Index, ceil_div
from d4r_kernels.rounding import is_finite
from d4r_shaders import Buffer, Tile, Value, f32x4, load_tile, select, u32

CONSTANTS = Buffer("constants", f32x4)
CONSTANT_PADDING = 64
"""Each run of per-channel constants is padded with zeros to a multiple of this, so whole tiles exist."""


class Site(NamedTuple):
    x: Index
    y: Index
    channel: Index
    known: Mapping["Field", Value] = {}
    """Values that the kernel already holds, such as a convolution's sum."""


class Field(ABC):
    """Any x and channel may be asked for: past the end the value means nothing, but the read is safe."""

    def at(self, site: Site) -> Value:
        return site.known[self] if self in site.known else self._compute(site)

    @abstractmethod
    def _compute(self, site: Site) -> Value: ...

    @property
    def parts(self) -> tuple["Field", ...]:
        return ()

    def walk(self) -> Iterator["Field"]:
        yield self
        for part in self.parts:
            yield from part.walk()


@dataclass(frozen=True)
class Sum(Field):
    """Stands for the convolution, pooling or reduction that an epilogue follows."""

    def _compute(self, site: Site) -> Value:
        raise TypeError("only a convolution knows its sums")


@dataclass(frozen=True)
class PerChannel(Field):
    """One f32 a channel, starting at vector `start` of the constants."""

    start: int
    channels: int

    def _compute(self, site: Site) -> Value:
        vector = (site.channel // 4).at_most(ceil_div(self.channels, 4) - 1)
        return CONSTANTS[(vector + self.start).value][(site.channel % 4).value]

    def tile(self, channel: Index) -> Tile:
        """Load a tile of sums whose every row has the values from that channel on."""
        return load_tile("sum", CONSTANTS, (channel // 4 + self.start).value, 0, half=False)


@dataclass(frozen=True)
class Uniform(Field):
    """One f32 for all channels, in vector `start` of the constants."""

    start: int

    def _compute(self, site: Site) -> Value:
        return CONSTANTS[self.start][0]


def apply(function: str, operands: Sequence[Value], guarded: Sequence[Value]) -> Value:
    """If one of the `guarded` operands is not finite, neither is the result."""
    result = FUNCTIONS[function](*operands)
    for operand in () if function in PASS_OVERFLOW else guarded:
        result = select(is_finite(operand), result, operand)
    return result


@dataclass(frozen=True)
class Apply(Field):
    function: str
    operands: tuple[Field, ...]
    guarded: bool = False
    """True if values that are not finite are passed on, so that an overflow of f16 shows in the output."""

    @property
    def parts(self) -> tuple[Field, ...]:
        return self.operands

    def _compute(self, site: Site) -> Value:
        values = [operand.at(site) for operand in self.operands]
        computed = [
            value
            for value, field in zip(values, self.operands, strict=True)
            if not isinstance(field, PerChannel | Uniform)
        ]
        return apply(self.function, values, computed if self.guarded else ())


@dataclass(frozen=True)
class Concatenated(Field):
    sources: tuple[Field, ...]
    starts: tuple[int, ...]
    """Each source's first channel."""

    @property
    def parts(self) -> tuple[Field, ...]:
        return self.sources

    def _compute(self, site: Site) -> Value:
        value = self.sources[0].at(site)
        for source, start in zip(self.sources[1:], self.starts[1:], strict=True):
            later = source.at(site._replace(channel=site.channel.beyond(start)))
            value = select(site.channel.value < start, value, later)
        return value


@dataclass(frozen=True)
class Moved(Field, ABC):
    """A field that has its source's values, in other places."""

    source: Field

    @property
    def parts(self) -> tuple[Field, ...]:
        return (self.source,)


@dataclass(frozen=True)
class Offset(Moved):
    """A crop, or a run of channels."""

    y: int = 0
    x: int = 0
    channel: int = 0

    def _compute(self, site: Site) -> Value:
        return self.source.at(Site(site.x + self.x, site.y + self.y, site.channel + self.channel, site.known))


@dataclass(frozen=True)
class Picked(Moved):
    channels: PerChannel
    """The source's channel for each of its own."""

    def _compute(self, site: Site) -> Value:
        return self.source.at(site._replace(channel=Index(self.channels.at(site).to(u32))))


@dataclass(frozen=True)
class Spread(Moved):
    """A source with one column, row or channel, repeated."""

    along: tuple[bool, bool, bool]
    """The flags stand for x, y and channels."""

    def _compute(self, site: Site) -> Value:
        x, y, channel = (
            Index() if spreads else own for spreads, own in zip(self.along, site[:3], strict=True)
        )
        return self.source.at(Site(x, y, channel, site.known))


@dataclass(frozen=True)
class Rescaled(Moved, ABC):
    factor: int


class Unshuffled(Rescaled):
    def _compute(self, site: Site) -> Value:
        x, y, channel, known = site
        factor = self.factor
        x, y = x * factor + channel % factor, y * factor + channel // factor % factor
        return self.source.at(Site(x, y, channel // factor**2, known))


class Nearest(Rescaled):
    def _compute(self, site: Site) -> Value:
        return self.source.at(site._replace(x=site.x // self.factor, y=site.y // self.factor))


class Shuffled(Rescaled):
    """Pixel shuffle, in PyTorch's order."""

    def _compute(self, site: Site) -> Value:
        x, y, channel, known = site
        factor = self.factor
        source_channel = (channel * factor + y % factor) * factor + x % factor
        return self.source.at(Site(x // factor, y // factor, source_channel, known))
