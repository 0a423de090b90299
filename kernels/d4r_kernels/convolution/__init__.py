"""Convolution, and the choice of a schedule for it."""

from d4r_kernels.convolution.base import Convolution, ConvolutionSchedule
from d4r_kernels.convolution.choice import can_compute_sources, candidates, linear_candidates
from d4r_kernels.convolution.computed import Computed
from d4r_kernels.convolution.source import JoinedInput, Run

__all__ = [
    "Computed",
    "Convolution",
    "ConvolutionSchedule",
    "JoinedInput",
    "Run",
    "can_compute_sources",
    "candidates",
    "linear_candidates",
]
