"""Graph + a target's capabilities → launches and buffers."""

from d4r.compiler.plan import LEAST_RATIOS, Layout, Plan, Precision, Samples, Stage, least_ratio
from d4r.compiler.planner import make_plan

__all__ = ["LEAST_RATIOS", "Layout", "Plan", "Precision", "Samples", "Stage", "least_ratio", "make_plan"]
