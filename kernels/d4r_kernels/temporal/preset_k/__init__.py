"""The kernels round preset K's layers."""

from d4r_kernels.temporal.preset_k.exposure import ChooseExposure, SumLogarithms
from d4r_kernels.temporal.preset_k.input_stage import GatherTokens
from d4r_kernels.temporal.preset_k.output_stage import OUTPUT_BINDINGS, BlendPixels

__all__ = ["OUTPUT_BINDINGS", "BlendPixels", "ChooseExposure", "GatherTokens", "SumLogarithms"]
