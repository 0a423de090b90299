"""Three pixels to two along each axis, in f16 steps, and back to linear light."""

import struct
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

from d4r_kernels.frame import FRAME
from d4r_kernels.rounding import finite_or_zero, nearest_f16
from d4r_kernels.temporal.stage import ACROSS, DOWN, THREADS, Light, PixelStage, is_within, quotient
from d4r_kernels.texels import Texels
from d4r_shaders import (
    Kernel,
    Shared,
    Value,
    barrier,
    clamp,
    f32,
    fma,
    i32,
    kernel,
    local_index,
    loop,
    maximum,
    minimum,
    narrow,
    narrow_pair,
    pack_exact,
    typed,
    u32,
    u32x4,
    vector,
    when,
)

_TAPS = struct.unpack("<5e", struct.pack("<5H", 0xA94B, 0x2D96, 0x38F6, 0x35F4, 0xA8E7))
_PITCH = ACROSS + 1
"""It is odd, so that runs in different rows are stored to different banks."""
_RUN = 4
"""A thread makes so many results in a line, from sources that it decodes once."""
_HEIGHT = DOWN * _RUN
_SOURCE_ROWS = _HEIGHT * 3 // 2 + 4
_ADVANCE = _RUN * 3 // 2
_SOURCES = _ADVANCE + 4
_HALVES = (0, ACROSS)
_ROWS = Shared("rows", u32x4, _SOURCE_ROWS * _PITCH)
"""An entry has a pair of f16 for red, green and blue."""


def _filter_pair(sources: list[Value]) -> list[Value]:
    """Seven sources, from two before the even result's centre → the even and the odd result."""
    shared, results = sources[2:5], []
    for own, taps, weights in ((sources[:2], sources[:5], _TAPS), (sources[5:], sources[2:], _TAPS[::-1])):
        total = typed(0.0, taps[0].type)
        for tap, weight in zip(taps, weights, strict=True):
            total = nearest_f16(fma(tap, weight, total))
        least, most = (end(reduce(end, shared), end(*own)) for end in (minimum, maximum))
        results.append(clamp(total, least, most))
    return results


def _filter(sources: list[Value]) -> list[Value]:
    """Give two results for each three sources, beyond four."""
    return [each for at in range(0, len(sources) - 4, 3) for each in _filter_pair(sources[at : at + 7])]


@dataclass(frozen=True, kw_only=True)
class DownsamplePixels(PixelStage):
    """Rows are filtered into workgroup memory, and then columns out of it.

    A block's left and right half go through the same steps, as the two lanes of pairs of f16.
    """

    output: Texels
    packed: Texels
    color: Texels
    exposure: Texels | None = None

    @property
    def block(self) -> tuple[int, int]:
        return 2 * ACROSS, _HEIGHT

    def trace(self) -> Kernel:
        @kernel(self.target, workgroup_size=THREADS)
        def downsample() -> None:
            light, corner = Light(self.exposure), self.corner_from_below(FRAME.output[1])
            origin, size = (corner * 3 // 2).to(i32) - 2, FRAME.reconstruction
            last = origin + vector(typed(self.block[0] * 3 // 2 + 3, i32), _SOURCE_ROWS - 1)
            left, top = first = corner + self.thread() * vector(1, _RUN)
            alphas = [[self._alpha(left + half, top + step) for step in range(_RUN)] for half in _HALVES]
            with when(is_inner := is_within(origin.to(u32), size) & is_within(last.to(u32), size)):
                self._filter_rows(light, origin, self.packed.load_from)
            with when(~is_inner):
                self._filter_rows(light, origin, self.packed.load_clamped_from)
            barrier()
            self._filter_columns(light, first, alphas)

        return downsample

    def _filter_rows(self, light: Light, origin: Value, load: Callable[..., list[Value]]) -> None:
        runs = ACROSS // _RUN
        for item in loop(_SOURCE_ROWS * runs, start=local_index(), step=THREADS):
            place, row = item % runs, item // runs
            first = origin + vector(place * _ADVANCE, row).to(i32)
            halves = (load(first, [(half * 3 // 2 + tap, 0) for tap in range(_SOURCES)]) for half in _HALVES)
            texels = list(zip(*halves, strict=True))
            channels = [
                _filter([nearest_f16(narrow(vector(a[at], b[at]) * light.range)) for a, b in texels])
                for at in range(3)
            ]
            for step, pairs in enumerate(zip(*channels, strict=True)):
                _ROWS[row * _PITCH + place * _RUN + step] = vector(*(pack_exact(*each) for each in pairs), 0)

    def _filter_columns(self, light: Light, first: Value, alphas: list[list[Value]]) -> None:
        column, place = self.thread()
        taps = [_ROWS[place * (_ADVANCE * _PITCH) + column + tap * _PITCH] for tap in range(_SOURCES)]
        channels = [_filter([narrow_pair(each[at]) for each in taps]) for at in range(3)]
        for step, pairs in enumerate(zip(*channels, strict=True)):
            for lane, half in enumerate(_HALVES):
                linear = light.unexposed(light.expand(vector(*(each[lane] for each in pairs)).to(f32)))
                with when(is_within(pixel := first + vector(half, step), FRAME.output)):
                    self.output.store(pixel[0], pixel[1], vector(*linear, alphas[lane][step]))

    def _alpha(self, x: Value, y: Value) -> Value:
        # One texel is added and taken away again, to stay unsigned.
        source = (
            quotient((2 * at + 1) * render + 2 * output + jitter.to(u32), 2 * output)
            for at, render, output, jitter in zip(
                (x, y), FRAME.render, FRAME.output, FRAME.output_steps, strict=True
            )
        )
        return finite_or_zero(self.color.load(*self.color.inside(vector(*source).to(i32) - 1))[3])
