"""The exposure, from the mean luminance of a grid of samples: partial sums, and then their total."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from d4r_kernels.frame import FRAME
from d4r_kernels.rounding import cut_f16, is_nan
from d4r_kernels.schedule import Grid, Schedule
from d4r_kernels.temporal.stage import THREADS
from d4r_kernels.texels import Texels
from d4r_shaders import (
    Kernel,
    Shared,
    Value,
    Variable,
    barrier,
    clamp,
    f32,
    floor,
    kernel,
    local_index,
    loop,
    maximum,
    select,
    typed,
    vector,
    when,
    workgroup_id,
)

PARTIAL_SIDE = 32
"""The partial sums are a square image. A negative one stands for a sample that is NaN."""
_POISON = -1e20
_TARGET = 0.23547087609767914


def _sample_counts() -> list[Value]:
    return [
        select(output // 2 <= render, output // 2, maximum(render // 2, 256))
        for render, output in zip(FRAME.render, FRAME.output, strict=True)
    ]


def _workgroup_sum(value: Value) -> Value:
    """Sum over the workgroup. Only the first thread gets the right result."""
    sums = Shared("sums", f32, THREADS)
    sums[local_index()] = value
    for count in (THREADS >> shift for shift in range(1, THREADS.bit_length())):
        barrier()
        with when(local_index() < count):
            sums[local_index()] += sums[local_index() + count]
    return sums[local_index()]


def _term(luminance: Value) -> Value:
    return select(is_nan(luminance), _POISON, clamp(luminance, 0.0, 10000.0))


def sum_samples(
    color: Texels, partial: Texels, counts: Sequence[Value], term: Callable[[Value], Value]
) -> None:
    """Store this workgroup's partial sum of a function of the luminance, over a grid of so many samples."""
    (across, down), (width, height) = counts, FRAME.render
    column, row, _ = workgroup_id()

    def texel(sample: Value, count: Value, length: Value) -> Value:
        return (2 * sample * (length - 1) + count - 1) // (2 * count - 2)

    total = Variable(typed(0.0, f32))
    for y in loop(down, start=row * PARTIAL_SIDE + column, step=PARTIAL_SIDE**2):
        for x in loop(across, start=local_index(), step=THREADS):
            red, green, blue, _ = color.load(texel(x, across, width), texel(y, down, height))
            total.value += term((red + 2.0 * green + blue) * 0.25)
    result = _workgroup_sum(total.value)
    with when(local_index().equals(0)):
        partial.store(column, row, result)


def total_of(partial: Texels) -> Value:
    """Add up the partial sums. Only the first thread gets the right result."""
    places = (local_index() + first for first in range(0, PARTIAL_SIDE**2, THREADS))
    parts = (partial.load(at % PARTIAL_SIDE, at // PARTIAL_SIDE) for at in places)
    return _workgroup_sum(sum(parts, typed(0.0, f32)))


def cut_to_f16(value: Value) -> Value:
    """Round a positive value toward zero, for f16's normal numbers and then for its subnormal ones."""
    return floor(cut_f16(value) * 2.0**24) * 2.0**-24


@dataclass(frozen=True, kw_only=True)
class SumLuminance(Schedule):
    partial: Texels
    color: Texels

    def grid(self, width: int, height: int) -> Grid:
        return PARTIAL_SIDE, PARTIAL_SIDE, 1

    def trace(self) -> Kernel:
        @kernel(self.target, workgroup_size=THREADS)
        def sum_luminance() -> None:
            sum_samples(self.color, self.partial, _sample_counts(), _term)

        return sum_luminance


@dataclass(frozen=True, kw_only=True)
class SetExposure(Schedule):
    exposure: Texels
    partial: Texels

    def grid(self, width: int, height: int) -> Grid:
        return 1, 1, 1

    def trace(self) -> Kernel:
        @kernel(self.target, workgroup_size=THREADS)
        def set_exposure() -> None:
            total = total_of(self.partial)
            across, down = vector(*_sample_counts()).to(f32)
            wanted = _TARGET / maximum(total / (across * down), 0.005)
            with when(local_index().equals(0)):
                self.exposure.store(0, 0, select(total < 0.0, 1.0, cut_to_f16(wanted)))

        return set_exposure
