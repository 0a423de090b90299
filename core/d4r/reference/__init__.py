"""The meaning of every operation, in plain NumPy. It shares no maths with the kernels."""

from d4r.reference.evaluate import evaluate, peak_bytes
from d4r.reference.samples import from_unit, to_unit

__all__ = ["evaluate", "from_unit", "peak_bytes", "to_unit"]
