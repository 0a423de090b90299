"""Video's planes, and resampling to any size. The settings are those of the graph's operations."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from d4r_kernels.fields import Field, Site
from d4r_kernels.index import Index
from d4r_kernels.output import Output
from d4r_kernels.pointwise import Gather
from d4r_kernels.tensors import Anchor, Tensor, mix
from d4r_shaders import (
    Value,
    Variable,
    clamp,
    f32,
    floor,
    fma,
    i32,
    loop,
    maximum,
    minimum,
    select,
    typed,
    u32,
)


def _dot(weights: Sequence[float], values: Sequence[Value]) -> Value:
    total = typed(weights[3], f32)
    for weight, value in zip(weights, values, strict=False):
        total = fma(value, weight, total)
    return total


@dataclass(frozen=True)
class _Subsampling(Field):
    sources: tuple[Tensor, ...]
    steps: tuple[int, int]
    cosited: tuple[bool, bool]

    @property
    def parts(self) -> tuple[Field, ...]:
        return self.sources

    def _filtered(self, source: Tensor, site: Site, channel: int) -> Value:
        def at(x: Index, y: Index) -> Value:
            return source.at(Site(x, y.at_most(source.extent()[1] - 1), Index.of(channel)))

        def along(axis: int, pixel: Index, read: Callable[[Index], Value]) -> Value:
            return read(pixel) if self.steps[axis] == 1 else self._filter(pixel, self.cosited[axis], read)

        return along(0, site.y, lambda y: along(1, site.x, lambda x: at(x, y)))

    def _filter(self, pixel: Index, is_cosited: bool, read: Callable[[Index], Value]) -> Value:
        raise NotImplementedError


@dataclass(frozen=True)
class Joined(_Subsampling):
    matrix: Sequence[Sequence[float]]

    def _filter(self, pixel: Index, is_cosited: bool, read: Callable[[Index], Value]) -> Value:
        own = read(pixel // 2)
        if is_cosited:
            return mix(own, read((pixel + 1) // 2), typed(0.5, f32))
        neighbour = maximum((pixel // 2 + pixel % 2 * 2).value, 1) - 1
        return mix(own, read(Index(neighbour)), typed(0.25, f32))

    def _compute(self, site: Site) -> Value:
        luma, *chroma = self.sources
        planes = [
            luma.at(site._replace(channel=Index())),
            *(self._filtered(each, site, 0) for each in chroma),
        ]
        if site.channel.known is not None:
            return _dot(self.matrix[min(site.channel.known, 2)], planes)
        red, green, blue = (_dot(row, planes) for row in self.matrix)
        return select(site.channel.value < 1, red, select(site.channel.value < 2, green, blue))


@dataclass(frozen=True)
class Plane(_Subsampling):
    weights: Sequence[float]
    largest: float | None

    def _filter(self, pixel: Index, is_cosited: bool, read: Callable[[Index], Value]) -> Value:
        second = read(pixel * 2 + 1)
        if is_cosited:
            second = (second + read((pixel * 2).beyond(1))) * 0.5
        return (read(pixel * 2) + second) * 0.5

    def _compute(self, site: Site) -> Value:
        value = _dot(self.weights, [self._filtered(self.sources[0], site, channel) for channel in range(3)])
        return value if self.largest is None else minimum(value, self.largest)


@dataclass(frozen=True)
class Rescaling(Gather):
    """Places count from the whole picture's corner, so that a tile gets the very same weights."""

    source: Tensor
    axis: int
    source_anchor: Anchor
    anchor: Anchor

    def sums(self, output: Output, x: Index, y: Index, group: Index) -> Sequence[Value]:
        side = 1 - self.axis
        old, new = self.source_anchor.whole[side], self.anchor.whole[side]
        pixel = (x, y)[side].value + self.anchor.origin[side]
        step = old.to(f32) / new.to(f32)
        # The numerator may wrap, but what is left of it after a guess in floats is small, and so is right.
        whole = floor(fma(pixel.to(f32) + 0.5, step, -0.5)).to(i32)
        rest = ((2 * pixel + 1) * old - new - whole.to(u32) * 2 * new).to(i32)
        fraction, width = rest.to(f32) / (2 * new).to(f32), maximum(step, 1.0)
        radius = maximum((2 * old + new - 1) // new, 2)
        start = whole - self.source_anchor.origin[side].to(i32)
        last = self.source.extent()[side].to(i32) - 1
        channels = output.channels(group)
        *totals, weights = (Variable(typed(0.0, f32)) for _ in range(len(channels) + 1))
        for tap in loop(2 * radius):
            offset = (tap + 1 - radius).to(i32)
            away = minimum(maximum(offset.to(f32) - fraction, fraction - offset.to(f32)) / width, 2.0)
            near = fma(fma(away, 1.5, -2.5), away * away, 1.0)
            weight = select(away < 1.0, near, (away - 2.0) * (away - 2.0) * fma(away, -0.5, 0.5))
            place = Index(clamp(start + offset, 0, last).to(u32))
            for total, channel in zip(totals, channels, strict=True):
                site = Site(x, place, channel) if side else Site(place, y, channel)
                total.value = fma(self.source.at(site), weight, total.value)
            weights.value += weight
        return [total.value / weights.value for total in totals]
