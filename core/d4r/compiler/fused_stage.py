"""Turns a fused part into a stage: its fields, its schedule and its packed weights."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np
from numpy.typing import ArrayLike

from d4r.compiler.attention import attention_schedule
from d4r.compiler.fusion import Channel, Part, spread_axes
from d4r.compiler.lowering import Picker, Slots, picked
from d4r.compiler.plan import Stage, Stored
from d4r.errors import InputError
from d4r.graph import (
    Canvas,
    Channels,
    ChannelSoftmax,
    Concat,
    Condense,
    Conv,
    Coordinates,
    Elementwise,
    Graph,
    Interleave,
    LayerNorm,
    Node,
    PixelShuffle,
    PixelUnshuffle,
    Pool,
    Reduce,
    Resize,
    Setting,
    Warp,
)
from d4r.graph.conversions import FromPlanes, Rescale, ToPlane
from d4r.graph.ops import Floats
from d4r.graph.shapes import Grid
from d4r_kernels import fields
from d4r_kernels.attention.across_channels import ShareChannels
from d4r_kernels.attention.condensing import Condensing
from d4r_kernels.borders import Window
from d4r_kernels.conversions import Joined, Plane, Rescaling
from d4r_kernels.convolution import (
    Computed,
    Convolution,
    ConvolutionSchedule,
    JoinedInput,
    Run,
    candidates,
    linear_candidates,
)
from d4r_kernels.depthwise import Depthwise, FilterColumns
from d4r_kernels.elementwise import PASS_OVERFLOW
from d4r_kernels.fields import Apply, Field
from d4r_kernels.frame import Named
from d4r_kernels.layer_norm import Normalise
from d4r_kernels.output import Output
from d4r_kernels.pointwise import Pointwise
from d4r_kernels.pooling import Pooling
from d4r_kernels.reductions import Accumulator, AlongLines, OverChannels
from d4r_kernels.resampling import Interleaved, Padded, Resampled
from d4r_kernels.schedule import Schedule
from d4r_kernels.tensors import GROUP, Features, Tensor
from d4r_kernels.warping import Located, Warped
from d4r_shaders import Target

_UNROLLED_TAPS, _MOST_TAPS_IN_COLUMNS = 9, 9
_MAX_SPREAD_WEIGHTS = 1 << 27
"""A convolution may have so many weights once its groups are spelt out with zeros."""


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
        self._graph, self._part, self._stored, self._guarded = graph, part, stored, guarded
        self._shown_anyway = _passing_overflow(part)
        self._slots = Slots([result])
        self._constants: list[Floats] = []
        self._fields: dict[str, Field] = {}
        self._data: dict[str, bytes] = {}

    def build(self, pick: Picker) -> Stage:
        part, target = self._part, self._target
        reports = self._guarded and part.writes_picture
        output = Output(self._slots.results[0], self._field(part.root), part.shuffle, reports)
        schedule = self._schedule(part.core, output, target, pick) if part.core else Pointwise(target, output)
        if self._constants:
            self._data["constants"] = b"".join(each.tobytes() for each in self._constants)
        grid = Grid(*(length // part.shuffle for length in self._graph.shapes[part.root].grid))
        flops = part.core.op.pixel_flops if part.core else 0
        return self._slots.stage(reversed(part.nodes), schedule, grid, self._data, flops)

    def _schedule(self, node: Node, output: Output, target: Target, pick: Picker) -> Schedule:
        op, name, shapes = node.op, node.inputs[0], self._graph.shapes
        match op:
            case Conv() if op.is_depthwise:
                depthwise = self._depthwise(op, self._part.sources[0])
                rows = 1 if op.taps[0] > _MOST_TAPS_IN_COLUMNS else 2 if target.software else 4
                columns = FilterColumns(target, output=output, filter=depthwise, rows=rows)
                return picked(pick, (columns, replace(columns, rows=1)), node.name, target)
            case Conv():
                return self._convolution(node.name, op, output, pick)
            case Pool():
                pooling = Pooling(
                    source=self._tensor(name),
                    window=_window(op),
                    unrolled=0 if target.software else _UNROLLED_TAPS,
                    accumulator=Accumulator(op.function, self._guarded),
                    counted_padding=tuple(map(int.__add__, op.lead, op.trail)) if op.counts_padding else None,
                )
                return Pointwise(target, output, pooling)
            case Reduce(over="channels"):
                accumulator = Accumulator(op.function, self._guarded)
                return Pointwise(
                    target, output, OverChannels(self._field(name), shapes[name].channels, accumulator)
                )
            case Reduce():
                return AlongLines(
                    target,
                    source=self._field(name),
                    size=self._slots.extent(shapes[name].grid),
                    over=op.over,
                    accumulator=Accumulator(op.function, self._guarded),
                    output=output,
                    every=op.every or 1,
                )
            case Rescale():
                anchors = (self._slots.anchor(shapes[each].grid) for each in (name, node.name))
                return Pointwise(target, output, Rescaling(self._tensor(name), op.axis, *anchors))
            case LayerNorm():
                source, channels = self._field(name), shapes[name].channels
                return Normalise(target, source=source, channels=channels, epsilon=op.epsilon, output=output)
            case Condense():
                taps = np.vstack([op.weight.reshape(len(op.bias), -1).T, op.bias])
                weights = self._constant(np.pad(taps, ((0, 0), (0, -len(op.bias) % GROUP))).ravel())
                return Pointwise(target, output, Condensing(self._tensor(name), weights.start))
            case ChannelSoftmax():
                return ShareChannels(
                    target,
                    source=self._tensor(name),
                    temperatures=self._constant(op.temperatures),
                    heads=len(op.temperatures),
                    width=op.width,
                    used=op.used,
                    result=self._slots.results[0],
                )
        sources = [(self._tensor(each), first) for each, first in self._part.sources]
        schedule, data = attention_schedule(self._graph, node, sources, self._slots, output, target, pick)
        self._data |= data
        return schedule

    def _depthwise(self, op: Conv, source: Channel) -> Depthwise:
        return Depthwise(
            source=self._tensor(source[0]),
            first=source[1],
            channels=op.groups,
            window=_window(op),
            weights=self._constant(Depthwise.ordered(op.weight)).start,
            is_unrolled=math.prod(op.taps) <= _UNROLLED_TAPS and not self._target.software,
        )

    def _convolution(self, name: str, op: Conv, output: Output, pick: Picker) -> Schedule:
        offered: Iterable[ConvolutionSchedule]
        if self._part.prologue:
            computed = self._computed(self._part.nodes[self._part.prologue])
            unstored = Features(channels=computed.channels, depth=computed.groups * GROUP, half=True)
            source, places = JoinedInput((Run(unstored, 0, computed.groups),)), list(range(computed.channels))
            offered = linear_candidates(Convolution(source, _window(op), output), self._target, computed)
        else:
            source, places = self._source()
            offered = candidates(Convolution(source, _window(op), output), self._target)
        chosen = picked(pick, offered, name, self._target)
        with np.errstate(over="ignore"):
            packed = chosen.pack(_spread(name, op, places, source.channels))
        if not np.isfinite(packed).all():
            raise InputError(f"layer {name!r} has weights too large for f16; use precision f32")
        self._data["weights"] = packed.tobytes()
        return chosen

    def _computed(self, last: Node) -> Computed:
        channels = self._graph.shapes[last.name].channels
        if isinstance(last.op, LayerNorm):
            return Computed(self._field(last.inputs[0]), channels, last.op.epsilon)
        return Computed(self._field(last.name), channels)

    def _source(self) -> tuple[JoinedInput, list[int]]:
        """Return what the convolution reads, and where each of its input channels lies in that."""
        wanted: dict[str, list[int]] = {}
        for name, channel in self._part.sources:
            wanted.setdefault(name, []).append(channel // GROUP)
        runs = [Run(self._tensor(name), min(own), max(own) - min(own) + 1) for name, own in wanted.items()]
        source = JoinedInput(tuple(runs), self._part.repeats)
        shifts = {
            name: start - run.first for name, run, start in zip(wanted, runs, source.starts, strict=True)
        }
        return source, [channel + GROUP * shifts[name] for name, channel in self._part.sources]

    def _constant(self, values: ArrayLike) -> fields.PerChannel:
        start, floats = sum(map(len, self._constants)) // 4, np.array(values, np.float32, ndmin=1)
        self._constants.append(np.pad(floats, (0, -len(floats) % fields.CONSTANT_PADDING)))
        return fields.PerChannel(start, len(floats))

    def _operand(self, values: Floats) -> Field:
        if (values == values[0]).all():
            return fields.Uniform(self._constant(values[0]).start)
        return self._constant(values)

    def _tensor(self, name: str) -> Tensor:
        tensor: Tensor = self._slots.bind(self._stored[name])
        return tensor

    def _field(self, name: str) -> Field:
        if name not in self._fields:
            node = self._part.nodes.get(name)
            self._fields[name] = self._compose(node) if node else self._tensor(name)
        return self._fields[name]

    def _compose(self, node: Node) -> Field:
        op, source, shapes = node.op, node.inputs[0], self._graph.shapes
        match op:
            case Conv():
                filtered = self._part.filters.get(node.name)
                sums = self._depthwise(op, filtered) if filtered else fields.Sum()
                return sums if op.bias is None else Apply("add", (sums, self._constant(op.bias)))
            case _ if node is self._part.core:
                return fields.Sum()
            case Elementwise():
                operands = [
                    fields.Spread(self._field(name), along) if any(along) else self._field(name)
                    for name in node.inputs
                    for along in [spread_axes(self._graph, node, name)]
                ]
                guarded = self._guarded and not self._shown_anyway.issuperset(node.inputs)
                if op.function == "prelu" and op.constant is not None:
                    return Apply("bend", (*operands, self._operand(op.constant - 1)), guarded)
                return Apply(op.function, (*operands, *map(self._operand, op.arrays.values())), guarded)
            case Concat():
                starts = accumulate((shapes[each].channels for each in node.inputs[:-1]), initial=0)
                return fields.Concatenated(tuple(map(self._field, node.inputs)), tuple(starts))
            case Channels(indices=indices) if indices == tuple(range(indices[0], indices[0] + len(indices))):
                return fields.Offset(self._field(source), channel=indices[0])
            case Channels():
                return fields.Picked(self._field(source), self._constant(op.indices))
            case PixelShuffle():
                return fields.Shuffled(self._field(source), op.factor)
            case PixelUnshuffle():
                return fields.Unshuffled(self._field(source), op.factor)
            case Canvas() if op.stays_within(shapes[source]):
                return (
                    fields.Offset(self._field(source), *op.origin) if any(op.origin) else self._field(source)
                )
            case Canvas():
                return Padded(
                    self._tensor(source), op.origin, op.border, fields.Uniform(self._constant(op.value).start)
                )
            case Resize() if op.repeats:
                return fields.Nearest(self._field(source), op.factor or 1)
            case Resize():
                steps = op.steps(shapes[source])
                placed = (source, node.name) if None in steps else ()
                anchors = tuple(self._slots.anchor(shapes[each].grid, with_margin=True) for each in placed)
                settings = (op.mode, op.alignment, op.rounding, float(op.cubic), op.border)
                return Resampled(self._tensor(source), anchors, steps, *settings)
            case Interleave():
                return Interleaved(self._tensor(source), op.over, op.parts, op.undoes)
            case Coordinates():
                return Located(self._slots.anchor(shapes[source].grid, with_margin=True))
            case Warp():
                return Warped(
                    source=self._tensor(source),
                    given=self._field(node.inputs[1]),
                    places=op.places,
                    factor=op.factor(*map(shapes.__getitem__, node.inputs)),
                    reach=op.reach,
                    mode=op.mode,
                    border=op.border,
                )
            case Setting():
                return Named(self._graph.value_names.index(op.name))
            case FromPlanes():
                return Joined(tuple(map(self._tensor, node.inputs)), *op.layout, op.matrix)
            case ToPlane():
                return Plane((self._tensor(source),), *op.layout, op.weights, op.largest)
        raise NotImplementedError(f"{op.kind} has no kernel")


def _window(op: Conv | Pool) -> Window:
    return Window(op.taps, op.stride, op.dilation, op.lead, getattr(op, "border", "constant"))


def _passing_overflow(part: Part) -> set[str]:
    """Return the values whose overflow reaches the part's result with no guard on its way."""
    passing = {part.root, part.prologue or part.root}
    for name, node in part.nodes.items():  # Readers come before what they read.
        if name in passing and isinstance(node.op, Elementwise) and node.op.function in PASS_OVERFLOW:
            passing.update(node.inputs)
    return passing


def _spread(name: str, op: Conv, places: Sequence[int], channels: int) -> Floats:
    """Return weights for a source of so many channels, with zeros for those that an output does not read."""
    if op.groups == 1 and list(places) == list(range(channels)):
        return op.weight
    outputs, inputs = op.weight.shape[:2]
    if op.weight.size // inputs * channels > _MAX_SPREAD_WEIGHTS:
        raise InputError(f"layer {name!r} has too many channels in groups for a GPU; use the cpu backend")
    weight = np.zeros((outputs, channels, *op.taps), np.float32)
    for channel, place in enumerate(places):
        group, member = divmod(channel, inputs)
        rows = slice(group * outputs // op.groups, (group + 1) * outputs // op.groups)
        weight[rows, place] += op.weight[rows, member]
    return weight
