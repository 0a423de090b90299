"""Convolution, and the choice of a schedule for it."""

from d4r_kernels.convolution.base import Convolution, ConvolutionSchedule
from d4r_kernels.convolution.choice import candidates

__all__ = ["Convolution", "ConvolutionSchedule", "candidates"]
