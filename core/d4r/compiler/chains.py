"""Gathers runs of light layers into chains, each of which becomes one kernel and stores only what others read."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from d4r.compiler.fusion import Part, spread_axes
from d4r.graph import Conv, Elementwise, Graph, Resize
from d4r_kernels.convolution.chain import Chain, Link, Plane
from d4r_kernels.convolution.chained import KNOBS, chain_cost, suits_chains
from d4r_kernels.elementwise import PARTIAL
from d4r_kernels.index import ceil_div
from d4r_shaders import MatrixUnits, Target

_MOST_CHANNELS = 64
"""A layer with more outputs waits on its products, which the other schedules do faster."""
_OTHER_BINDINGS = 3
"""These are the sizes, constants and weights."""


@dataclass(frozen=True, eq=False)
class ChainedParts:
    parts: Sequence[Part]
    chain: Chain
    """It has a link for each part."""
    planes: Mapping[str, Plane]
    reads: Collection[str]
    results: Sequence[str]
    """These are the names of the kept planes. The last part's comes first."""


class _Layer(NamedTuple):
    """A part that can be a link. Its operands are stored tensors, or its own resizes of such."""

    part: Part
    sources: Sequence[str]
    operands: Sequence[str]
    reach: int


def with_chains(
    graph: Graph, parts: Sequence[Part], target: Target, in_f16: Collection[str]
) -> list[Part | ChainedParts]:
    """Find the quickest way to cut the parts, in their order, into chains and parts that stay alone.

    Only those that read and write features `in_f16` are chained.
    """
    assert target.matrix
    tile, layers = target.matrix.n, chainable(graph, parts, target.matrix, in_f16)
    last_read = {name: at for at, part in enumerate(parts) for name in part.reads}
    # Each entry has the least cost of the parts before it, and the start and content of their last kernel.
    best: list[tuple[float, int, Part | ChainedParts | None]] = [(0, 0, None)]
    for stop, part in enumerate(parts, start=1):
        options: list[tuple[float, int, Part | ChainedParts | None]] = []
        run: list[_Layer] = []
        for start in range(stop - 1, max(stop - KNOBS["links"], 0) - 1, -1):
            if not (layer := layers.get(parts[start])):
                break
            run = [layer, *run]
            kept = [each.part.root for each in reversed(run) if last_read[each.part.root] >= stop]
            if chained := _chained(graph, run, kept, tile, target.bindings):
                alone = len(run) == 1 and not layer.reach and not KNOBS["lone"]
                cost = chain_cost(chained.chain, target)
                if "cuts" in KNOBS and cost < math.inf:
                    cost = KNOBS["cuts"]([each.part for each in run], cost)
                if cost < math.inf:
                    options.append((best[start][0] + cost, start, part if alone else chained))
        best.append(min(options, key=lambda each: each[0], default=(best[-1][0], stop - 1, part)))
    chosen, stop = [], len(parts)
    while stop:
        _, stop, last = best[stop]
        chosen.append(last)
    return chosen[::-1]


def chainable(
    graph: Graph, parts: Sequence[Part], units: MatrixUnits, in_f16: Collection[str]
) -> dict[Part, _Layer]:
    """Return the parts that can be links. They read and write only features `in_f16`."""
    return {
        part: layer
        for part in parts
        if suits_chains(units)
        and not part.writes_picture
        and all(name in in_f16 for name in (part.root, *part.reads))
        and (layer := _layer(graph, part, units.n))
    }


def _layer(graph: Graph, part: Part, tile: int) -> _Layer | None:
    if not (part.core and isinstance(op := part.core.op, Conv)) or part.repeats > 1 or part.prologue:
        return None
    shape, reach = graph.shapes[part.root], int(op.is_depthwise)
    window = op.taps, op.stride, op.dilation, op.lead, op.trail, op.border
    if window != ((2 * reach + 1,) * 2, (1, 1), (1, 1), (reach, reach), (reach, reach), "constant"):
        return None
    sources = list(dict.fromkeys(name for name, _ in part.sources))
    read = shape.channels if reach else len(set(part.sources))
    if shape.channels > _MOST_CHANNELS or read != sum(graph.shapes[name].channels for name in sources):
        return None
    operands = []
    for node in part.nodes.values():
        match node.op:
            case Elementwise(function) if function not in PARTIAL or shape.channels % tile == 0:
                if any(any(spread_axes(graph, node, name)) for name in node.inputs):
                    return None
                operands += [name for name in node.inputs if name not in part.nodes]
            case Resize() if node.inputs[0] not in part.nodes:
                operands.append(node.name)
            case _ if node is not part.core:
                return None
    if any(graph.shapes[name].grid != shape.grid for name in (*sources, *operands)):
        return None
    return _Layer(part, sources, list(dict.fromkeys(operands)), reach)


def _chained(
    graph: Graph, run: Sequence[_Layer], kept: Sequence[str], tile: int, bindings: int
) -> ChainedParts | None:
    parts = [each.part for each in run]
    roots, reads = {part.root for part in parts}, {name for part in parts for name in part.reads}
    resized = {
        node.inputs[0] for part in parts for node in part.nodes.values() if isinstance(node.op, Resize)
    }
    if (
        len({graph.shapes[name].grid for name in roots}) > 1
        or resized & roots
        or len(reads - roots) + len(kept) + _OTHER_BINDINGS > bindings
    ):
        return None
    planes: dict[str, Plane] = {}

    def of(names: Iterable[str]) -> tuple[Plane, ...]:
        return tuple(
            planes.setdefault(name, Plane(len(planes), ceil_div(graph.shapes[name].channels, tile)))
            for name in names
        )

    links = tuple(
        Link(of(each.sources), of(each.operands), *of([each.part.root]), each.reach) for each in run
    )
    return ChainedParts(parts, Chain(links, of(kept)), planes, reads - roots, kept)
