"""Turns a graph into an executable for one target and one size. Nothing here needs a device."""

from d4r.compiler.compiler import Compiler
from d4r.compiler.plan import IoTypes, Plan, Precision, Stage
from d4r.compiler.planner import make_plan
from d4r.compiler.signature import ArraySpec, Signature
from d4r.compiler.tiling import Limits

__all__ = [
    "ArraySpec",
    "Compiler",
    "IoTypes",
    "Limits",
    "Plan",
    "Precision",
    "Signature",
    "Stage",
    "make_plan",
]
