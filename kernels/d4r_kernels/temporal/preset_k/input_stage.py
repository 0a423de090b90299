"""Preset K's input stage. A thread gives the four features of a quad of 2×2 output pixels."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import product
from typing import ClassVar

from d4r_kernels.rounding import finite_or_zero
from d4r_kernels.schedule import Grid, Schedule
from d4r_kernels.temporal.preset_k.scene import Exposed, Scene, away, in_texels, is_usable
from d4r_kernels.temporal.stage import quotient, rgb
from d4r_kernels.tensors import Features
from d4r_kernels.texels import Texels
from d4r_shaders import (
    Buffer,
    Kernel,
    Shared,
    Value,
    Variable,
    barrier,
    clamp,
    exp2,
    f32,
    f32x4,
    fma,
    i32,
    kernel,
    local_index,
    log2,
    loop,
    maximum,
    minimum,
    pack_half,
    select,
    typed,
    u32,
    u32x2,
    vector,
    when,
    workgroup_id,
)
from d4r_shaders.types import f32x2

_ACROSS = 16
_PITCH = 2 * _ACROSS + 2
"""A block's quads look at so many texels across, at most."""
_SQUARE = ((0, 0), (1, 0), (0, 1), (1, 1))


def _contrasted(light: Exposed, colour: Value) -> Value:
    if not light.is_hdr:
        return colour * fma(colour[0], 3.0, 1.0)
    luma = maximum(colour[0], 0.0)
    return colour * (log2(fma(luma, 12.0, 1.0)) * math.log(2) / (luma + 1e-6))


def _tone(light: Exposed, luma: Value) -> Value:
    level = luma * light.gain if light.is_hdr else luma / maximum(1.0 - luma, 0.2)
    x = clamp(level * maximum(1.0 / (1.0 + level), 1e-4), 0.0, 1.0)
    return select(x <= 0.0031308, 12.92 * x, fma(exp2(log2(x) * (1 / 2.4)), 1.055, -0.055))


def _chosen(values: Sequence[Value], a: Value, b: Value) -> Value:
    """Of a quad's four pixels, take the one that stands for quad (a, b) of a token."""
    upper, lower = (select(b.equals(0), values[at + 1], values[at]) for at in (0, 2))
    return select(a.equals(0), upper, lower)


@dataclass(frozen=True, kw_only=True)
class GatherTokens(Schedule):
    """A workgroup takes sixteen quads across. All that depends only on a render texel is found once."""

    tokens: Features
    scene: Scene
    previous_history: Texels
    previous_feature: Texels
    rows: int = 8
    """A workgroup takes so many rows of quads."""
    choices: ClassVar[Mapping[str, Sequence[int]]] = {"rows": (4, 8, 16)}

    @property
    def _threads(self) -> int:
        return _ACROSS * self.rows

    @property
    def _texels(self) -> int:
        return _PITCH * (2 * self.rows + 2)

    @property
    def fits(self) -> bool:
        memory = 32 * self._texels + 16 * self._threads
        return memory <= self.target.workgroup_memory and self._threads <= self.target.workgroup_size

    @property
    def _staged(self) -> tuple[Shared, Shared, Shared]:
        """Each texel has its contrasted colour and its compressed Y; its compressed chroma; its motion."""
        return (
            Shared("contrasted", f32x4, self._texels),
            Shared("chromas", f32x2, self._texels),
            Shared("ways", f32x2, self._texels),
        )

    def grid(self, width: int, height: int) -> Grid:
        return 2 * width // _ACROSS, 2 * height // self.rows, 1

    def trace(self) -> Kernel:
        @kernel(self.target, workgroup_size=self._threads)
        def gather_tokens() -> None:
            light = Exposed(self.scene)
            first = vector(workgroup_id()[0] * _ACROSS, workgroup_id()[1] * self.rows)
            origin = self._stage(light, (2 * first).to(f32))
            barrier()

            def staged_at(position: Value) -> Value:
                x, y = (away(in_texels(position)) - origin).to(u32)
                return y * _PITCH + x

            quad = first + vector(local_index() % _ACROSS, local_index() // _ACROSS)
            corner, (a, b) = (2 * quad).to(f32), quad & 1
            centres = [vector(corner[0] + (x + 0.5), corner[1] + (y + 0.5)) for x, y in _SQUARE]
            if self.scene.depth:
                ways = [self._staged[2][staged_at(each)] for each in centres]
            else:
                ways = [self.scene.way_of_pixel(2 * quad + vector(*step)) for step in _SQUARE]
            earlier = [centre + way for centre, way in zip(centres, ways, strict=True)]
            color = self.scene.color
            now = light.ycc(color.load(*color.inside(away(in_texels(_chosen(centres, a, b))))))[0]

            before, mismatch = Variable(now), Variable(typed(0.0, f32))
            recurrent = Variable(vector(0.0, 0.0, 0.0, 0.0))
            with when(is_usable(reduce(minimum, earlier)) & is_usable(reduce(maximum, earlier))):
                kept = [rgb(self.previous_history.bilinear(each)) for each in earlier]
                place = fma(_chosen(ways, a, b), 0.25, (quad >> 1).to(f32) + 0.5)
                recurrent.value = self.previous_feature.bilinear(place)
                olds = [each * (light.up(each[0]) * light.ratio) for each in kept]
                before.value = _chosen([each[0] for each in olds], a, b)
                mismatch.value = self._mismatch(light, staged_at(corner + 1.0), olds)

            tones = _tone(light, now), _tone(light, before.value)
            values = finite_or_zero(vector(*tones, self._mean(recurrent.value, a + 2 * b), mismatch.value))
            x, y = quad >> 1
            words = vector(pack_half(values[0], values[1]), pack_half(values[2], values[3]))
            at = (y * self.tokens.extent()[2] + x) * 4 + (a + 2 * b)
            Buffer(self.tokens.binding, u32x2, writable=True)[at] = words

        return gather_tokens

    def _stage(self, light: Exposed, corner: Value) -> Value:
        """Stage the texels round the quads' middles, and return the first one's signed place."""
        origin = away(in_texels(corner + 1.0)) - 1
        last = away(in_texels(corner + vector(2.0 * _ACROSS - 1, 2.0 * self.rows - 1))) + 1
        width, height = (last - origin + 1).to(u32)
        (contrasted, chromas, ways), color = self._staged, self.scene.color
        for item in loop(width * height, start=local_index(), step=self._threads):
            row = quotient(item, width)
            column = item - row * width
            texel, at = origin + vector(column, row).to(i32), row * _PITCH + column
            colour = light.ycc(color.load(*color.inside(texel)))
            if self.scene.depth:
                ways[at] = self.scene.way_of_texel(texel)
            y, co, cg = colour * maximum(1.0 / (1.0 + colour[0]), 1e-4) if light.is_hdr else colour
            contrasted[at], chromas[at] = vector(*_contrasted(light, colour), y), vector(co, cg)
        return origin

    def _mismatch(self, light: Exposed, middle: Value, olds: Sequence[Value]) -> Value:
        """Say how far a quad's history lies outside the nine colours round its middle."""
        (contrasted, chromas, _), first = self._staged, middle - (_PITCH + 1)
        places = [first + (y * _PITCH + x) for y, x in product(range(3), repeat=2)]
        texels = [contrasted[at] for at in places]
        compressed = (vector(each[3], *chromas[at]) for each, at in zip(texels, places, strict=True))
        mean = reduce(Value.__add__, compressed) * (1 / 9)
        centre = _contrasted(light, mean * (1.0 / maximum(1.0 - mean[0], 1e-4)) if light.is_hdr else mean)
        span = reduce(maximum, map(rgb, texels)) - reduce(minimum, map(rgb, texels))
        weights = vector(2.0, 0.5, 0.5) / fma(span, 8.0, 1.0)

        def of_pixel(old: Value) -> Value:
            y, co, cg = maximum(fma(span, -0.5, abs(centre - _contrasted(light, old))), 0.0)
            return minimum(fma(y, weights[0], fma(co, weights[1], cg * weights[2])), 1.0)

        return reduce(Value.__add__, map(of_pixel, olds)) * 0.25

    def _mean(self, recurrent: Value, channel: Value) -> Value:
        """Return one channel's mean over the token's four quads."""
        shared = Shared("recurrent", f32, 4 * self._threads)
        for at, value in enumerate(recurrent):
            shared[local_index() + at * self._threads] = value
        barrier()
        first = channel * self._threads + (local_index() & (self._threads - 1 ^ (_ACROSS | 1)))
        return reduce(Value.__add__, (shared[first + (y * _ACROSS + x)] for x, y in _SQUARE)) * 0.25
