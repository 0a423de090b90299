"""The meaning of the stages round preset K's layers."""

from d4r.reference.preset_k.exposure import k_exposure
from d4r.reference.preset_k.input_stage import k_input
from d4r.reference.preset_k.output_stage import k_output

__all__ = ["k_exposure", "k_input", "k_output"]
