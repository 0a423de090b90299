"""How far each step spoils a tile inward from its cut edges."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from d4r.compiler.plan import Step
from d4r.graph import Channels, Concat, Graph, Length, Shape
from d4r.graph.axes import Axis


class Halo(NamedTuple):
    """Along one axis, a step adds so many input pixels to what is spoilt in the tensors that it reads."""

    before: float = 0
    after: float = 0
    needs_whole: bool = False
    """A reduction or a wrapping border takes the axis's whole length."""


def halos(graph: Graph, steps: Sequence[Step]) -> list[tuple[Halo, ...]]:
    """Return each step's halo along x and along y."""
    nodes = {node.name: node for node in graph.nodes}

    def of(step: Step) -> tuple[Halo, ...]:
        if not all(nodes[name].op.is_local for name in step.nodes):
            return (Halo(needs_whole=True),) * 2
        known: dict[str, Shape] = {}
        stored = {each.name for each in step.reads}

        def shape(name: str) -> Shape:
            """Infer it anew, as if the tensors that the step reads were the graph's inputs."""
            if name not in known:
                node = nodes[name]
                if name in step.nodes or (name not in stored and isinstance(node.op, Concat | Channels)):
                    known[name] = node.op.results(*map(shape, node.inputs))[""]
                else:
                    known[name] = replace(
                        graph.shapes[name], axes=tuple(map(_sound, graph.shapes[name].grid))
                    )
            return known[name]

        computed = {step.name} | {each.name for each in step.results}.intersection(step.nodes)
        results = [map(_halo, reversed(shape(name).axes)) for name in computed]
        return tuple(Halo(*map(max, zip(*along, strict=True))) for along in zip(*results, strict=True))

    return [of(step) for step in steps]


def _halo(axis: Axis) -> Halo:
    if axis.length.of_output:
        return Halo()
    after = max(float(axis.after - _sound(axis.length).after), 0)
    return Halo(float(axis.before + axis.drift), after + float(axis.drift), not axis.is_local)


def _sound(length: Length) -> Axis:
    """Return an axis whose pixels are right wherever a tile has them."""
    return Axis(length, after=(1 - length.offset) / length.ratio - 1) if length.ratio else Axis(length)
