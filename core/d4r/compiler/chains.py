"""Gathers runs of light layers into chains. Each becomes one kernel, which stores only what others read."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

from d4r.compiler.fusion import Part, spread_axes
from d4r.graph import Conv, Elementwise, Graph, Resize
from d4r_kernels.convolution.chain import Chain, Link, Slab
from d4r_kernels.convolution.chain_choice import chain_cost, suits_chains
from d4r_kernels.elementwise import PARTIAL
from d4r_kernels.index import ceil_div
from d4r_shaders import MatrixUnits, Target

_MOST_CHANNELS = 64
"""A layer with more outputs waits on its products, which the other schedules do faster."""
_MOST_LINKS = 8
_OTHER_BINDINGS = 3
"""These are the sizes, constants and weights."""


@dataclass(frozen=True, eq=False)
class ChainedParts:
    parts: Sequence[Part]
    chain: Chain
    """It has a link for each part."""
    slabs: Mapping[str, Slab]
    results: Sequence[str]
    """These are the names of the kept slabs. The last part's comes first."""


class _Layer(NamedTuple):
    """A part that can be a link. Its operands are stored tensors, or its own resizes of such."""

    part: Part
    sources: Sequence[str]
    operands: Sequence[str]
    reach: int


class _Choice(NamedTuple):
    """A way to run all parts up to some one: its cost, and the start and content of its last kernel."""

    cost: float
    start: int
    kernel: Part | ChainedParts


def with_chains(
    graph: Graph, parts: Sequence[Part], target: Target, in_f16: Collection[str]
) -> list[Part | ChainedParts]:
    """Find the quickest way to cut the parts, in their order, into chains and parts that stay alone."""
    units = target.matrix
    assert units
    layers, best = chainable(graph, parts, units, in_f16), list[_Choice]()
    last_read = {name: at for at, part in enumerate(parts) for name in part.reads}

    def cost_before(at: int) -> float:
        return best[at - 1].cost if at else 0

    def choices(last: int) -> Iterator[_Choice]:
        for start in reversed(range(last + 1)[-_MOST_LINKS:]):
            if parts[start] not in layers:
                return
            run = parts[start : last + 1]
            kept = [each.root for each in reversed(run) if last_read[each.root] > last]
            chained = _chained(graph, [layers[each] for each in run], kept, units.n, target.bindings)
            if chained and (cost := chain_cost(chained.chain, target)):
                # A lone layer is about as quick in its own schedule.
                yield _Choice(cost_before(start) + cost, start, chained if run[1:] else run[0])

    for at, part in enumerate(parts):
        best.append(min(choices(at), key=attrgetter("cost"), default=_Choice(cost_before(at), at, part)))
    kernels, stop = [], len(parts)
    while stop:
        _, stop, kernel = best[stop - 1]
        kernels.append(kernel)
    return kernels[::-1]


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
    if any(graph.shapes[name].channels != shape.channels for name in operands):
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
    slabs: dict[str, Slab] = {}

    def slab(name: str) -> Slab:
        return slabs.setdefault(name, Slab(len(slabs), ceil_div(graph.shapes[name].channels, tile)))

    links = tuple(
        Link(
            tuple(map(slab, each.sources)), tuple(map(slab, each.operands)), slab(each.part.root), each.reach
        )
        for each in run
    )
    return ChainedParts(parts, Chain(links, tuple(map(slab, kept))), slabs, kept)
