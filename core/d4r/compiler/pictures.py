"""Turns a picture network into stages, and decides how the tensors between them are stored."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import replace
from math import lcm
from typing import cast

from d4r.compiler.chained_stage import chained_stage
from d4r.compiler.chains import ChainedParts, chainable, with_chains
from d4r.compiler.fused_stage import FusedStage
from d4r.compiler.fusion import Part, fuse
from d4r.compiler.lowering import Picker
from d4r.compiler.plan import Precision, Stage, Stored
from d4r.compiler.prologues import with_prologues
from d4r.compiler.whole_kernels import whole_kernel_stage
from d4r.graph import Graph, Op
from d4r_kernels.index import round_up
from d4r_kernels.tensors import GROUP, RUN, Features, Picture, Sample, Tensor
from d4r_kernels.texels import Texels
from d4r_shaders import Target


def lower(
    graph: Graph,
    target: Target,
    precision: Precision,
    samples: Mapping[str, str],
    pick: Picker,
    wide: Set[Op],
) -> tuple[list[Stage], dict[str, Stored]]:
    parts = fuse(graph, target.bindings)
    wide_parts = {part for part in parts if any(node.op in wide for node in part.nodes.values())}
    in_f32 = {name for part in wide_parts for name in (part.root, *part.reads)}
    in_f16 = {
        part.root
        for part in parts
        if precision == "f16" and not (part.writes_picture or part.whole_kernel or part.keeps_f32)
    } - in_f32
    kernels: Sequence[Part | ChainedParts] = parts
    if target.matrix:
        parts = with_prologues(graph, parts, target, in_f32, chainable(graph, parts, target.matrix, in_f16))
        kernels = with_chains(graph, parts, target, in_f16)
    sampled = {name for part in parts if part.whole_kernel for name in part.reads}
    stored = {
        name: Stored(name, _input(graph, name, samples[name], name in sampled), graph.shapes[name].grid)
        for name in graph.inputs
        if name in samples
    }
    # Only features and the operands of matrix units are f16.
    guarded = precision == "f16" and any(part.core or not part.writes_picture for part in parts)
    stages = []
    for part in kernels:
        if isinstance(part, ChainedParts):
            for name in part.results:
                shape = graph.shapes[name]
                stored[name] = Stored(name, _features(shape.channels, target, half=True), shape.grid)
            stages.append(chained_stage(graph, part, stored, target, pick))
            continue
        shape = graph.shapes[part.root]
        tensor: Tensor
        if part.writes_picture:
            sample = _sample(samples[part.root]) if part.is_last else "float32"
            tensor = Picture(channels=shape.channels, sample=sample, row_multiple=RUN * part.shuffle)
        elif part.whole_kernel:
            tensor = Texels(channels=shape.channels, storage=precision, reports_overflow=precision == "f16")
        else:
            tensor = _features(shape.channels, target, part.root in in_f16)
        result = Stored(part.root, tensor, shape.grid)
        if part.whole_kernel:
            stages.append(whole_kernel_stage(graph, part.whole_kernel, stored, result, target, pick))
        else:
            own = replace(target, matrix=None) if part in wide_parts else target
            stages.append(FusedStage(graph, part, stored, result, guarded, own).build(pick))
        stored[part.root] = result
    return stages, stored


def _sample(element: str) -> Sample:
    """Kernels read and write pictures of f16 through a copy in f32."""
    return cast(Sample, element if element.startswith("uint") else "float32")


def _input(graph: Graph, name: str, element: str, is_sampled: bool) -> Picture:
    picture = Picture(channels=graph.shapes[name].channels, sample=_sample(element))
    return replace(picture, row_multiple=RUN, slack=16) if is_sampled else picture


def _features(channels: int, target: Target, half: bool) -> Features:
    """Features are padded so that a matrix tile is always wholly inside. Only f16 is read in tiles."""
    across, deep = (target.matrix.m, target.matrix.n) if target.matrix else (1, 1)
    depth = round_up(channels, lcm(GROUP, deep))
    return Features(channels=channels, depth=depth, half=half, row_multiple=across if half else 1)
