"""Pads a network's input and crops its output, so that any picture grows exactly `scale` times."""

import math
from dataclasses import replace
from fractions import Fraction
from typing import NamedTuple

from d4r.errors import InputError
from d4r.graph.axes import Length
from d4r.graph.geometry import Canvas, Resize
from d4r.graph.graph import Graph, Node
from d4r.graph.ops import Op

_PADDED, _CROPPED = "padded input", "cropped output"


class SizeRules(NamedTuple):
    """What is done to the input before the network sees it, by repeating its edge."""

    minimum: int = 1
    multiple: int = 1
    padding: int = 0


def size_rules(graph: Graph) -> SizeRules:
    if graph.is_temporal:
        return SizeRules()
    lengths = [axis.length for axis in graph.axes]
    pads = [
        -min(node.op.origin) for node in graph.nodes if node.name == _PADDED and isinstance(node.op, Canvas)
    ]
    return SizeRules(max(each.minimum for each in lengths), max(each.multiple for each in lengths), sum(pads))


def is_fitted(graph: Graph) -> bool:
    return graph.is_temporal or (
        graph.shapes[graph.output].grid == (Length(Fraction(graph.scale)),) * 2
        and all(axis.assumes == 1 for axis in graph.axes)
        and all(length.at(1) >= 1 for length in {axis.length for axis in graph.axes})
    )


def fitted(graph: Graph, needed_multiple: int = 1) -> Graph:
    """A network that loses a margin is taken to lose half of it at each edge."""
    if is_fitted(graph) and needed_multiple == 1:
        return graph
    output, scale = graph.shapes[graph.output], graph.scale
    if scale < 1 or any(each.ratio != scale for each in output.grid):
        raise InputError(
            f"its output has the size {output.size_text}, and d4r runs only networks that keep a picture's "
            "size or enlarge it a whole number of times"
        )
    lengths = {axis.length for axis in graph.axes if axis.length.ratio}
    lost = [-int(each.offset) for each in output.grid]
    lead = [max(0, math.ceil(pixels / (2 * scale))) for pixels in lost]
    assumed = math.lcm(needed_multiple, *{axis.assumes for axis in graph.axes})
    common = math.lcm(assumed, *(each.multiple for each in lengths))
    margin = 2 * max(lead) + -2 * max(lead) % common
    # A network that pads to a multiple itself is left to, if that is enough.
    multiple = common if assumed > 1 else 1
    shortest = max(_shortest(each) for each in lengths)
    minimum = max(1, shortest - margin)

    def rebased(length: Length) -> Length:
        offset = length.offset + length.ratio * margin
        return Length(length.ratio, offset, max(length.multiple, multiple), max(length.minimum, minimum))

    def moved(op: Op) -> Op:
        has_size = isinstance(op, Canvas | Resize) and op.size
        return replace(op, size=tuple(map(rebased, op.size))) if has_size else op  # type: ignore[call-arg,attr-defined]

    first, *nodes = graph.nodes
    if rebased(Length()) != Length():
        pad = Canvas((rebased(Length()),) * 2, tuple(-each for each in lead), "edge")
        padded = {name: f"{_PADDED} {name}" for name in graph.inputs} | {first.name: _PADDED}
        padded = {
            name: each
            for name, each in padded.items()
            if graph.shapes[name].scale == 1 and name not in graph.optional
        }
        earlier, nodes = nodes, [Node(_PADDED, pad, (first.name,))]
        for node in earlier:
            nodes.append(
                Node(node.name, moved(node.op), tuple(padded.get(name, name) for name in node.inputs))
            )
            nodes += [Node(padded[node.name], pad, (node.name,))] if node.name in padded else []
    origin = tuple(pad * scale - pixels // 2 for pad, pixels in zip(lead, lost, strict=True))
    size = (Length(Fraction(scale)),) * 2
    if any(origin) or tuple(map(rebased, output.grid)) != size:
        nodes.append(Node(_CROPPED, Canvas(size, origin, "edge"), (graph.output,)))
    result = Graph([first, *nodes])
    if not is_fitted(result):
        raise InputError("no padding of the input makes the sizes of its layers fit together")
    return result


def _shortest(length: Length) -> int:
    """The shortest input that leaves it a pixel."""
    return 1 if length.at(1) >= 1 else math.ceil((1 - length.offset) / length.ratio)
