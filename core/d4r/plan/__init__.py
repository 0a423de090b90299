"""Graph + a target's capabilities → launches and buffers."""

from d4r.plan.plan import Layout, Plan, Precision, Samples, Stage
from d4r.plan.planner import make_plan

__all__ = ["Layout", "Plan", "Precision", "Samples", "Stage", "make_plan"]
