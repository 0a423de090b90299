"""The meaning of every operation, in plain NumPy. It shares no maths with the kernels."""

# mypy: implicit-reexport
# ruff: noqa: F401
from d4r.reference.evaluate import evaluate, run, run_node
from d4r.reference.primitives import activation, attention_weight
from d4r.reference.rounding import round_f16, round_fp8, stored
from d4r.reference.samples import from_unit, to_unit
