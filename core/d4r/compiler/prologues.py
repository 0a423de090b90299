"""Moves the work before a 1×1 convolution into its kernel, where that spares a stored tensor."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

from d4r.compiler.fusion import Part, is_dense, most_reads
from d4r.graph import Conv, Elementwise, Graph, LayerNorm
from d4r_kernels.convolution import can_compute_sources
from d4r_shaders import Target

_MOST_CHANNELS = 512
"""Of wider pixels, too few fit workgroup memory at once."""
_MOST_TAPS = 9
"""A larger filter is quicker in a kernel of its own."""


def with_prologues(
    graph: Graph, parts: Sequence[Part], target: Target, in_f32: Collection[str], chainable: Collection[Part]
) -> list[Part]:
    """Merge parts. Those that touch a tensor in f32 stay as they are, as do filters that are `chainable`."""
    if not can_compute_sources(target, _MOST_CHANNELS):
        return list(parts)
    readers = Counter(name for part in parts for name in part.reads)
    merged: dict[Part, Part] = {part: part for part in parts}
    spare = {
        part.root: part
        for part in parts
        if readers[part.root] == 1
        and _can_lead(part)
        and part not in chainable
        and not any(each in in_f32 for each in (part.root, *part.reads))
    }
    for part in parts:
        if not (_is_linear(graph, part) and part.core) or part.root in in_f32:
            continue
        name, own = part.core.inputs[0], part
        others = (each for node in part.nodes.values() if node is not part.core for each in node.inputs)
        if name in others:
            continue
        waiting = [name]
        while waiting:
            earlier = spare.get(waiting.pop())
            if not earlier or earlier.root not in own.reads or (own.prologue and not _is_filter(earlier)):
                continue
            reads = own.reads - {earlier.root} | earlier.reads
            if len(reads) <= most_reads(own, target.bindings):
                sources = {
                    node.name: earlier.sources[0] for node in [earlier.core] if node and earlier.sources
                }
                own = replace(
                    own,
                    nodes=own.nodes | earlier.nodes,
                    reads=reads,
                    prologue=name,
                    filters=own.filters | sources,
                )
                del merged[earlier]
                waiting += _read_in_place(graph, earlier)
        merged[part] = own
    return list(merged.values())


def _is_linear(graph: Graph, part: Part) -> bool:
    if not (part.core and is_dense(part.core) and isinstance(op := part.core.op, Conv)):
        return False
    source, result = graph.shapes[part.core.inputs[0]], graph.shapes[part.root]
    return (
        (op.taps, op.stride, op.lead) == ((1, 1), (1, 1), (0, 0))
        and source.grid == result.grid
        and source.channels <= _MOST_CHANNELS
        and part.sources == [(part.core.inputs[0], channel) for channel in range(source.channels)]
        and not (part.writes_picture or part.keeps_f32)
    )


def _is_filter(part: Part) -> bool:
    op = part.core and part.core.op
    return isinstance(op, Conv) and op.is_depthwise and math.prod(op.taps) <= _MOST_TAPS


def _can_lead(part: Part) -> bool:
    if part.whole_kernel or part.writes_picture or part.keeps_f32:
        return False
    if part.core and isinstance(part.core.op, LayerNorm):
        return part.core.name == part.root
    return not part.core or _is_filter(part)


def _read_in_place(graph: Graph, part: Part) -> set[str]:
    """Return the stored tensors from which only element-wise functions lead to the part's result."""
    in_place, moved = {part.root}, {name for name, _ in part.sources}
    for name, node in part.nodes.items():  # Readers come before what they read.
        for each in node.inputs:
            own, its = graph.shapes[name], graph.shapes[each]
            stays = isinstance(node.op, Elementwise) and (own.grid, own.channels) == (its.grid, its.channels)
            (in_place if stays and name in in_place - moved else moved).add(each)
    return (in_place - moved) & part.reads
