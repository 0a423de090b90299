"""Lowers a graph to stages, and places their tensors."""

from dataclasses import replace

from d4r.compiler import pictures
from d4r.compiler.buffers import place
from d4r.compiler.lowering import Picker, first
from d4r.compiler.plan import Plan, Precision, Samples
from d4r.graph import Graph
from d4r_shaders import Target


def make_plan(
    graph: Graph, target: Target, precision: Precision, samples: Samples, pick: Picker = first
) -> Plan:
    if precision == "f32":
        target = replace(target, matrix=None)
    if graph.is_temporal:
        from d4r.compiler import temporal  # Its kernels are slow to import, and pictures need none of them.

        stages, stored = temporal.lower(graph, target, samples, pick)
    else:
        stages, stored = pictures.lower(graph, target, precision, samples, pick)
    outputs = {name: stored[name] for name in graph.outputs[1:]} | {graph.output: stages[-1].results[0]}
    state = {stored[previous]: stored[source] for previous, source in graph.state.items()}
    placement = place(
        stages, [*(stored[name] for name in graph.inputs if name in stored), *outputs.values()], state
    )
    return Plan(tuple(stages), stored, outputs, placement, graph.value_names, graph.state)
