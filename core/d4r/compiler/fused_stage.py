"""Turns a fused part into a stage: its fields, its schedule and its packed weights."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from d4r.compiler.attention import attention_schedule
from d4r.compiler.composing import UNROLLED_TAPS, Composer, Constants, window_of
from d4r.compiler.fusion import Part
from d4r.compiler.lowering import Picker, Slots, picked
from d4r.compiler.plan import Stage, Stored
from d4r.compiler.weights import packed_bytes, spread
from d4r.graph import (
    ChannelSoftmax,
    Condense,
    Conv,
    Graph,
    LayerNorm,
    Node,
    Pool,
    Reduce,
)
from d4r.graph.conversions import Rescale
from d4r.graph.shapes import Grid
from d4r_kernels.attention.across_channels import ShareChannels
from d4r_kernels.attention.condensing import Condensing
from d4r_kernels.conversions import Rescaling
from d4r_kernels.convolution import (
    Computed,
    Convolution,
    ConvolutionSchedule,
    JoinedInput,
    Run,
    candidates,
    linear_candidates,
)
from d4r_kernels.depthwise import FilterColumns
from d4r_kernels.layer_norm import Normalise
from d4r_kernels.output import Output
from d4r_kernels.pointwise import Pointwise
from d4r_kernels.pooling import Pooling
from d4r_kernels.reductions import Accumulator, AlongLines, OverChannels
from d4r_kernels.schedule import Schedule
from d4r_kernels.tensors import GROUP, Features
from d4r_shaders import Target

_MOST_TAPS_IN_COLUMNS = 9


class FusedStage:
    """If it is `guarded`, an overflow of f16 passes through it, and is reported if it writes a picture."""

    def __init__(
        self,
        graph: Graph,
        part: Part,
        stored: dict[str, Stored],
        result: Stored,
        guarded: bool,
        target: Target,
    ) -> None:
        self._target = target
        self._graph, self._part, self._guarded = graph, part, guarded
        self._slots, self._constants = Slots([result]), Constants()
        self._composer = Composer(
            graph, part, stored, self._slots, self._constants, guarded=guarded, target=target
        )
        self._data: dict[str, bytes] = {}

    def build(self, pick: Picker) -> Stage:
        part, target = self._part, self._target
        reports = self._guarded and part.writes_picture
        output = Output(self._slots.results[0], self._composer.field(part.root), part.shuffle, reports)
        schedule = self._schedule(part.core, output, target, pick) if part.core else Pointwise(target, output)
        grid = Grid(*(length // part.shuffle for length in self._graph.shapes[part.root].grid))
        flops = part.core.op.pixel_flops if part.core else 0
        return self._slots.stage(
            reversed(part.nodes), schedule, grid, self._data | self._constants.data, flops
        )

    def _schedule(self, node: Node, output: Output, target: Target, pick: Picker) -> Schedule:
        op, name, shapes = node.op, node.inputs[0], self._graph.shapes
        match op:
            case Conv() if op.is_depthwise:
                depthwise = self._composer.depthwise(op, self._part.sources[0])
                rows = 1 if op.taps[0] > _MOST_TAPS_IN_COLUMNS else 2 if target.software else 4
                columns = FilterColumns(target, output=output, filter=depthwise, rows=rows)
                return picked(pick, (columns, replace(columns, rows=1)), node.name, target)
            case Conv():
                return self._convolution(node.name, op, output, pick)
            case Pool():
                pooling = Pooling(
                    source=self._composer.tensor(name),
                    window=window_of(op),
                    unrolled=0 if target.software else UNROLLED_TAPS,
                    function=op.function,
                    guarded=self._guarded,
                    is_padded=any(op.lead + op.trail + op.overhang),
                    counted_padding=tuple(map(int.__add__, op.lead, op.trail)) if op.counts_padding else None,
                )
                return Pointwise(target, output, pooling)
            case Reduce(over="channels"):
                accumulator = Accumulator(op.function, self._guarded)
                return Pointwise(
                    target,
                    output,
                    OverChannels(self._composer.field(name), shapes[name].channels, accumulator),
                )
            case Reduce():
                return AlongLines(
                    target,
                    source=self._composer.field(name),
                    size=self._slots.extent(shapes[name].grid),
                    over=op.over,
                    accumulator=Accumulator(op.function, self._guarded),
                    output=output,
                    every=op.every or 1,
                )
            case Rescale():
                anchors = (self._slots.anchor(shapes[each].grid) for each in (name, node.name))
                return Pointwise(target, output, Rescaling(self._composer.tensor(name), op.axis, *anchors))
            case LayerNorm():
                source, channels = self._composer.field(name), shapes[name].channels
                return Normalise(target, source=source, channels=channels, epsilon=op.epsilon, output=output)
            case Condense():
                taps = np.vstack([op.weight.reshape(len(op.bias), -1).T, op.bias])
                weights = self._constants.add(np.pad(taps, ((0, 0), (0, -len(op.bias) % GROUP))).ravel())
                return Pointwise(target, output, Condensing(self._composer.tensor(name), weights.start))
            case ChannelSoftmax():
                return ShareChannels(
                    target,
                    source=self._composer.tensor(name),
                    temperatures=self._constants.add(op.temperatures),
                    heads=len(op.temperatures),
                    width=op.width,
                    used=op.used,
                    result=self._slots.results[0],
                )
        sources = [(self._composer.tensor(each), first) for each, first in self._part.sources]
        schedule, data = attention_schedule(self._graph, node, sources, self._slots, output, target, pick)
        self._data |= data
        return schedule

    def _convolution(self, name: str, op: Conv, output: Output, pick: Picker) -> Schedule:
        offered: Iterable[ConvolutionSchedule]
        if self._part.prologue:
            computed = self._computed(self._part.nodes[self._part.prologue])
            unstored = Features(channels=computed.channels, depth=computed.groups * GROUP, half=True)
            source, places = JoinedInput((Run(unstored, 0, computed.groups),)), list(range(computed.channels))
            offered = linear_candidates(Convolution(source, window_of(op), output), self._target, computed)
        else:
            source, places = self._source()
            offered = candidates(Convolution(source, window_of(op), output), self._target)
        chosen = picked(pick, offered, name, self._target)
        weight = spread(name, op, places, source.channels)
        self._data["weights"] = packed_bytes(name, lambda: chosen.pack(weight))
        return chosen

    def _computed(self, last: Node) -> Computed:
        channels = self._graph.shapes[last.name].channels
        if isinstance(last.op, LayerNorm):
            return Computed(self._composer.field(last.inputs[0]), channels, last.op.epsilon)
        return Computed(self._composer.field(last.name), channels)

    def _source(self) -> tuple[JoinedInput, list[int]]:
        """Return what the convolution reads, and where each of its input channels lies in that."""
        wanted: dict[str, list[int]] = {}
        for name, channel in self._part.sources:
            wanted.setdefault(name, []).append(channel // GROUP)
        runs = [
            Run(self._composer.tensor(name), min(own), max(own) - min(own) + 1)
            for name, own in wanted.items()
        ]
        source = JoinedInput(tuple(runs), self._part.repeats)
        shifts = {
            name: start - run.first for name, run, start in zip(wanted, runs, source.starts, strict=True)
        }
        return source, [channel + GROUP * shifts[name] for name, channel in self._part.sources]
