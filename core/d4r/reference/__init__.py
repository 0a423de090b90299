"""The meaning of every operation, in plain NumPy. It shares no maths with the kernels."""

from d4r.reference.evaluate import evaluate, run, run_node
from d4r.reference.primitives import activation, attention_weight
from d4r.reference.rounding import round_f16, round_fp8, stored
from d4r.reference.samples import from_unit, to_unit

__all__ = [
    "activation",
    "attention_weight",
    "evaluate",
    "from_unit",
    "round_f16",
    "round_fp8",
    "run",
    "run_node",
    "stored",
    "to_unit",
]
