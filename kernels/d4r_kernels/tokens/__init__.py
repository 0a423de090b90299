"""The kernels for window attention, which also merge and expand tokens."""

from d4r_kernels.tokens.choice import candidates, wide_candidates
from d4r_kernels.tokens.layer import TokenLayer
from d4r_kernels.tokens.wide_layer import WideTokenLayer

__all__ = ["TokenLayer", "WideTokenLayer", "candidates", "wide_candidates"]
