"""Graph + a target's capabilities → launches and buffers."""

from d4r.plan.plan import LEAST_RATIOS, Layout, Plan, Precision, Samples, Stage, least_ratio
from d4r.plan.planner import make_plan

__all__ = ["LEAST_RATIOS", "Layout", "Plan", "Precision", "Samples", "Stage", "least_ratio", "make_plan"]
