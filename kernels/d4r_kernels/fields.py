"""Fields: tensors as functions from a place to a value. Fusing operations is composing fields.

Fields are frozen and compare by content, so layers that differ only in their weights share one kernel.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from d4r_kernels.elementwise import FUNCTIONS
from d4r_kernels.index import Index, ceil_div
from d4r_shaders import Buffer, Value, f32x4, select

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
    """Stands for the convolution that an epilogue follows."""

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


@dataclass(frozen=True)
class Apply(Field):
    function: str
    operands: tuple[Field, ...]

    @property
    def parts(self) -> tuple[Field, ...]:
        return self.operands

    def _compute(self, site: Site) -> Value:
        return FUNCTIONS[self.function](*(operand.at(site) for operand in self.operands))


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
class Enlarged(Field, ABC):
    """A field `factor` times as wide and high as its source."""

    source: Field
    factor: int

    @property
    def parts(self) -> tuple[Field, ...]:
        return (self.source,)


class Nearest(Enlarged):
    def _compute(self, site: Site) -> Value:
        return self.source.at(site._replace(x=site.x // self.factor, y=site.y // self.factor))


class Shuffled(Enlarged):
    """Pixel shuffle, in PyTorch's order."""

    def _compute(self, site: Site) -> Value:
        x, y, channel, known = site
        factor = self.factor
        source_channel = (channel * factor + y % factor) * factor + x % factor
        return self.source.at(Site(x // factor, y // factor, source_channel, known))
