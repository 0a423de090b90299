"""Convolution, and the choice of a schedule for it."""

from d4r_kernels.convolution.base import Convolution, ConvolutionSchedule
from d4r_kernels.convolution.choice import candidates
from d4r_kernels.convolution.source import JoinedInput, Run

__all__ = ["Convolution", "ConvolutionSchedule", "JoinedInput", "Run", "candidates"]
