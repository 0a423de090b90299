"""Turns each fused part of a picture network into a stage: its fields, schedule and packed weights."""

from dataclasses import replace
from fractions import Fraction
from itertools import accumulate
from math import lcm
from typing import cast

import numpy as np

from d4r.errors import InputError
from d4r.graph import Concat, Conv, Elementwise, Graph, PixelShuffle, Resize
from d4r.graph.ops import Floats
from d4r.graph.shapes import Grid
from d4r.plan.fusion import Part, fuse
from d4r.plan.lowering import Picker, Slots, picked
from d4r.plan.plan import Precision, Samples, Stage, Stored
from d4r.plan.whole_kernels import whole_kernel_stage
from d4r_kernels.bicubic import Bicubic
from d4r_kernels.convolution import Convolution, candidates
from d4r_kernels.fields import (
    CONSTANT_PADDING,
    Apply,
    Concatenated,
    Field,
    Nearest,
    PerChannel,
    Shuffled,
    Sum,
)
from d4r_kernels.index import round_up
from d4r_kernels.output import Output
from d4r_kernels.pointwise import Pointwise
from d4r_kernels.schedule import Schedule
from d4r_kernels.tensors import GROUP, RUN, Features, Picture, Sample, Tensor
from d4r_kernels.texels import Texels
from d4r_shaders import Target


def lower(
    graph: Graph, target: Target, precision: Precision, samples: Samples, pick: Picker
) -> tuple[list[Stage], dict[str, Stored]]:
    parts = fuse(graph)
    sampled = {name for part in parts if part.whole_kernel for name in part.reads}
    stored = {
        name: Stored(name, _input(graph, name, samples, name in sampled), graph.shapes[name].grid)
        for name in graph.inputs
        if name not in samples.absent
    }
    stages = []
    for part in parts:
        shape = graph.shapes[part.root]
        tensor: Tensor
        if part.is_last or (part.feeds_effects and not part.whole_kernel):
            sample = cast(Sample, samples.picture if part.is_last else "float32")
            tensor = Picture(channels=shape.channels, sample=sample, row_multiple=RUN * part.shuffle)
        elif part.whole_kernel:
            tensor = Texels(channels=shape.channels, storage=precision)
        else:
            tensor = _features(shape.channels, target, precision)
        result = Stored(part.root, tensor, shape.grid)
        if part.whole_kernel:
            stages.append(whole_kernel_stage(graph, part.whole_kernel, stored, result, target, pick))
        else:
            stages.append(_StageBuilder(graph, part, stored, result).build(target, pick))
        stored[part.root] = result
    return stages, stored


def _input(graph: Graph, name: str, samples: Samples, is_sampled: bool) -> Picture:
    sample = cast(Sample, samples.picture if name == graph.input else samples.further)
    picture = Picture(channels=graph.shapes[name].channels, sample=sample)
    return replace(picture, row_multiple=RUN, slack=16) if is_sampled else picture


def _features(channels: int, target: Target, precision: Precision) -> Features:
    """Padded so that a matrix tile is always wholly inside."""
    across, deep = (target.matrix.m, target.matrix.n) if target.matrix else (1, 1)
    depth = round_up(channels, lcm(GROUP, deep))
    return Features(channels=channels, depth=depth, half=precision == "f16", row_multiple=across)


class _StageBuilder:
    def __init__(self, graph: Graph, part: Part, stored: dict[str, Stored], result: Stored) -> None:
        self._graph, self._part, self._stored = graph, part, stored
        self._slots = Slots([result])
        self._constants: list[Floats] = []
        self._fields: dict[str, Field] = {}

    def build(self, target: Target, pick: Picker) -> Stage:
        part = self._part
        output = Output(self._slots.results[0], self._field(part.root), part.shuffle)
        data = {"constants": b"".join(each.tobytes() for each in self._constants)} if self._constants else {}
        schedule: Schedule = Pointwise(target, output)
        if node := part.convolution:
            assert isinstance(node.op, Conv)
            weight = node.op.weight
            source = self._slots.bind(self._stored[node.inputs[0]])
            convolution = Convolution(source, weight.shape[2], weight.shape[3], output)
            chosen = picked(pick, candidates(convolution, target), node.name, target)
            with np.errstate(over="ignore"):
                packed = chosen.pack(weight)
            if not np.isfinite(packed).all():
                raise InputError(f"layer {node.name!r} has weights too large for f16; use precision f32")
            schedule, data["weights"] = chosen, packed.tobytes()
        scale = self._graph.shapes[part.root].scale // part.shuffle
        flops = sum(map(self._graph.flops, part.nodes.values())) // scale**2
        return self._slots.stage(reversed(part.nodes), schedule, Grid(ratio=Fraction(scale)), data, flops)

    def _per_channel(self, values: Floats) -> Field:
        start = sum(map(len, self._constants)) // 4
        self._constants.append(np.pad(values, (0, -len(values) % CONSTANT_PADDING)))
        return PerChannel(start, len(values))

    def _field(self, name: str) -> Field:
        if name not in self._fields:
            fused = name in self._part.nodes
            self._fields[name] = self._compose(name) if fused else self._slots.bind(self._stored[name])
        return self._fields[name]

    def _compose(self, name: str) -> Field:
        node = self._part.nodes[name]
        match node.op:
            case Conv(bias=bias):
                return Sum() if bias is None else Apply("add", (Sum(), self._per_channel(bias)))
            case Elementwise(function=function):
                constants = map(self._per_channel, node.op.arrays.values())
                return Apply(function, (*map(self._field, node.inputs), *constants))
            case Concat():
                starts = accumulate(
                    (self._graph.shapes[each].channels for each in node.inputs[:-1]), initial=0
                )
                return Concatenated(tuple(map(self._field, node.inputs)), tuple(starts))
            case PixelShuffle(factor=factor):
                return Shuffled(self._field(node.inputs[0]), factor)
            case Resize(factor=factor, mode=mode):
                return (Nearest if mode == "nearest" else Bicubic)(self._field(node.inputs[0]), factor)
        raise NotImplementedError(f"{node.op.kind} has no kernel")
