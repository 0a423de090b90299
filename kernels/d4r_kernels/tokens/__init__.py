"""The kernel for window attention, which also merges and expands tokens."""

from d4r_kernels.tokens.choice import candidates
from d4r_kernels.tokens.layer import TokenLayer

__all__ = ["TokenLayer", "candidates"]
