"""Lowers a graph to stages."""

from collections.abc import Set
from dataclasses import replace

from d4r.compiler import pictures
from d4r.compiler.bypassing import bypassed
from d4r.compiler.lowering import Picker, first
from d4r.compiler.plan import IoTypes, Plan, Precision
from d4r.compiler.regrouping import regrouped
from d4r.graph import Graph, Op
from d4r_shaders import Target


def make_plan(
    graph: Graph,
    target: Target,
    precision: Precision,
    io: IoTypes,
    pick: Picker = first,
    wide: Set[Op] = frozenset(),
    exact: bool = False,
) -> Plan:
    """A stage that has one of the `wide` operations reads, computes and stores in f32.

    With `exact`, a temporal graph's layers have stepped arithmetic.
    """
    if precision == "f32":
        target = replace(target, matrix=None)
    if graph.is_temporal:
        from d4r.compiler import temporal  # Its kernels are slow to import, and pictures need none of them.

        stages, stored = temporal.lower(graph, target, io, pick, exact)
    else:
        if target.matrix:
            graph = bypassed(regrouped(graph, target.matrix, wide), wide)
        stages, stored = pictures.lower(graph, target, precision, dict(io.samples), pick, wide)
    return Plan(graph, tuple(stages), stored)
