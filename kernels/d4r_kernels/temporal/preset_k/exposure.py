"""Preset K's exposure: partial sums of the samples' logarithms, and then the factors that the stages take."""

from dataclasses import dataclass

from d4r_kernels.frame import FRAME
from d4r_kernels.rounding import LARGEST_F16, is_finite
from d4r_kernels.schedule import Grid, Schedule
from d4r_kernels.temporal.exposure import PARTIAL_SIDE, cut_to_f16, sum_samples, total_of
from d4r_kernels.temporal.stage import THREADS
from d4r_kernels.texels import Texels
from d4r_shaders import Kernel, Value, exp2, f32, kernel, local_index, log2, minimum, select, vector, when

_TARGET = 0.18 / 0.82


def _measures() -> Value:
    """A frame that brings no exposure has it measured, if its number is even or it resets."""
    is_wanted: Value = (FRAME.given_exposure[0] + FRAME.own_exposure).equals(0.0)
    return is_wanted & select(FRAME.has_history, FRAME.number & 1, 0).equals(0)


def _term(luminance: Value) -> Value:
    level = luminance / FRAME.pre_exposure
    return select(is_finite(level) & (level > 0.0), log2(level + 1e-6), 0.0)


@dataclass(frozen=True, kw_only=True)
class SumLogarithms(Schedule):
    partial: Texels
    color: Texels

    def grid(self, width: int, height: int) -> Grid:
        return PARTIAL_SIDE, PARTIAL_SIDE, 1

    def trace(self) -> Kernel:
        @kernel(self.target, workgroup_size=THREADS)
        def sum_logarithms() -> None:
            with when(_measures()):
                sum_samples(self.color, self.partial, list(FRAME.output // 2), _term)

        return sum_logarithms


@dataclass(frozen=True, kw_only=True)
class ChooseExposure(Schedule):
    exposure: Texels
    previous_exposure: Texels
    partial: Texels

    def grid(self, width: int, height: int) -> Grid:
        return 1, 1, 1

    def trace(self) -> Kernel:
        @kernel(self.target, workgroup_size=THREADS)
        def choose_exposure() -> None:
            across, down = (FRAME.output // 2).to(f32)
            wanted = _TARGET * exp2(-total_of(self.partial) / (across * down))
            stored = select(FRAME.has_history, self.previous_exposure.load(0, 0)[3], 0.0)
            measured, before = (cut_to_f16(minimum(each, LARGEST_F16)) for each in (wanted, stored))
            value = select(_measures(), measured, before)
            value = select(FRAME.own_exposure > 0.0, FRAME.own_exposure, select(value > 0.0, value, 1.0))
            ratio = select((before > 0.0) & (abs(value - before) > 0.0), value / before, 1.0)
            found = vector(value * FRAME.exposure_factor, ratio, 1.0, value)
            given = vector(*FRAME.given_exposure, FRAME.given_exposure[0] / FRAME.exposure_factor)
            with when(local_index().equals(0)):
                self.exposure.store(0, 0, select(given[0] > 0.0, given, found))

        return choose_exposure
