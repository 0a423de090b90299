"""Three pixels to two along each axis, in f16 steps, and back to linear light."""

import struct
from dataclasses import dataclass
from functools import reduce

from d4r_kernels.frame import FRAME
from d4r_kernels.rounding import is_finite, nearest_f16
from d4r_kernels.temporal.stage import ACROSS, THREADS, Light, PixelStage, is_within, quotient, rgb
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
    select,
    typed,
    u32,
    u32x2,
    vector,
    when,
)

_TAPS = struct.unpack("<5e", struct.pack("<5H", 0xA94B, 0x2D96, 0x38F6, 0x35F4, 0xA8E7))
_HEIGHT = 16
_SOURCE_ROWS = _HEIGHT * 3 // 2 + 4


def _filter_pair(sources: list[Value]) -> list[Value]:
    """Seven sources, from two before the even result's centre → the even and the odd result."""
    shared = sources[2:5]
    least, most = reduce(minimum, shared), reduce(maximum, shared)
    results = []
    for own, taps, weights in ((sources[:2], sources[:5], _TAPS), (sources[5:], sources[2:], _TAPS[::-1])):
        total = typed(0.0, least.type)
        for tap, weight in zip(taps, weights, strict=True):
            total = nearest_f16(fma(tap, weight, total))
        results.append(clamp(total, reduce(minimum, own, least), reduce(maximum, own, most)))
    return results


@dataclass(frozen=True, kw_only=True)
class DownsamplePixels(PixelStage):
    """Rows are filtered into workgroup memory, and then columns out of it."""

    block = (ACROSS, _HEIGHT)

    output: Texels
    packed: Texels
    color: Texels
    exposure: Texels | None = None

    def trace(self) -> Kernel:
        @kernel(self.target, workgroup_size=THREADS)
        def downsample() -> None:
            light = Light(self.exposure)
            rows = Shared("rows", u32x2, _SOURCE_ROWS * ACROSS)
            origin = (self.corner() * 3 // 2).to(i32) - 2
            for item in loop(_SOURCE_ROWS * ACROSS // 2, start=local_index(), step=THREADS):
                pair, row = item % (ACROSS // 2), item // (ACROSS // 2)
                places = (
                    self.packed.inside(origin + vector(pair * 3 + tap, row).to(i32)) for tap in range(7)
                )
                sources = [
                    nearest_f16(narrow(vector(*self.packed.load(*place), 0.0) * light.range))
                    for place in places
                ]
                for step, result in enumerate(_filter_pair(sources)):
                    rows[2 * item + step] = vector(
                        pack_exact(result[0], result[1]), pack_exact(result[2], result[3])
                    )
            barrier()

            for item in loop(_HEIGHT // 2 * ACROSS, start=local_index(), step=THREADS):
                column, pair = item % ACROSS, item // ACROSS
                upper = self.corner() + vector(column, 2 * pair)
                with when(is_within(upper, FRAME.output)):
                    taps = (rows[(pair * 3 + tap) * ACROSS + column] for tap in range(7))
                    sources = [vector(*narrow_pair(low), *narrow_pair(high)) for low, high in taps]
                    for step, result in enumerate(_filter_pair(sources)):
                        x, y = upper[0], upper[1] + step
                        linear = light.expand(rgb(result).to(f32)) * (1.0 / light.exposure)
                        self.output.store(x, y, vector(*linear, self._alpha(x, y)))

        return downsample

    def _alpha(self, x: Value, y: Value) -> Value:
        # One texel is added and taken away again, to stay unsigned.
        source = (
            quotient((2 * at + 1) * render + 2 * output + jitter.to(u32), 2 * output)
            for at, render, output, jitter in zip(
                (x, y), FRAME.render, FRAME.output, FRAME.output_steps, strict=True
            )
        )
        alpha = self.color.load(*self.color.inside(vector(*source).to(i32) - 1))[3]
        return select(is_finite(alpha), alpha, 0.0)
