"""Turns a fused part into a stage: its fields, its schedule and its packed weights."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import ArrayLike

from d4r.compiler.fusion import Part, spread_axes
from d4r.compiler.lowering import Picker, Slots, picked
from d4r.compiler.plan import Stage, Stored
from d4r.errors import InputError
from d4r.graph import (
    Canvas,
    Channels,
    Concat,
    Conv,
    Elementwise,
    Graph,
    Node,
    PixelShuffle,
    PixelUnshuffle,
    Pool,
    Reduce,
    Resize,
)
from d4r.graph.conversions import FromPlanes, Rescale, ToPlane
from d4r.graph.ops import Floats
from d4r.graph.shapes import Grid
from d4r_kernels import fields
from d4r_kernels.borders import Window
from d4r_kernels.conversions import Joined, Plane, Rescaling
from d4r_kernels.convolution import Convolution, JoinedInput, Run, candidates
from d4r_kernels.elementwise import PASS_OVERFLOW
from d4r_kernels.fields import Apply, Field
from d4r_kernels.filters import Depthwise, Pooling
from d4r_kernels.output import Output
from d4r_kernels.pointwise import Pointwise
from d4r_kernels.reductions import Accumulator, AlongLines, OverChannels
from d4r_kernels.resampling import Padded, Resampled
from d4r_kernels.schedule import Schedule
from d4r_kernels.tensors import GROUP, Tensor
from d4r_shaders import Target

_MAX_SPREAD_WEIGHTS = 1 << 27
"""A convolution may have so many weights once its groups are spelt out with zeros."""


class FusedStage:
    """If it is `guarded`, an overflow of f16 passes through it, and is reported if it writes a picture."""

    def __init__(
        self, graph: Graph, part: Part, stored: dict[str, Stored], result: Stored, guarded: bool
    ) -> None:
        self._graph, self._part, self._stored, self._guarded = graph, part, stored, guarded
        self._shown_anyway = _passing_overflow(part)
        self._slots = Slots([result])
        self._constants: list[Floats] = []
        self._fields: dict[str, Field] = {}
        self._data: dict[str, bytes] = {}

    def build(self, target: Target, pick: Picker) -> Stage:
        part = self._part
        reports = self._guarded and part.writes_picture
        output = Output(self._slots.results[0], self._field(part.root), part.shuffle, reports)
        schedule = self._schedule(part.core, output, target, pick) if part.core else Pointwise(target, output)
        if self._constants:
            self._data["constants"] = b"".join(each.tobytes() for each in self._constants)
        grid = Grid(*(length // part.shuffle for length in self._graph.shapes[part.root].grid))
        flops = part.core.op.pixel_flops if part.core else 0
        return self._slots.stage(reversed(part.nodes), schedule, grid, self._data, flops)

    def _schedule(self, node: Node, output: Output, target: Target, pick: Picker) -> Schedule:
        op, (name,) = node.op, node.inputs
        if isinstance(op, Reduce):
            shape, accumulator = self._graph.shapes[name], Accumulator(op.function, self._guarded)
            if op.over == "channels":
                return Pointwise(target, output, OverChannels(self._field(name), shape.channels, accumulator))
            size = self._slots.extent(shape.grid)
            return AlongLines(
                target,
                source=self._field(name),
                size=size,
                over=op.over,
                accumulator=accumulator,
                output=output,
            )
        if isinstance(op, Rescale):
            anchors = (self._slots.anchor(self._graph.shapes[each].grid) for each in (name, node.name))
            return Pointwise(target, output, Rescaling(self._tensor(name), op.axis, *anchors))
        assert isinstance(op, Conv | Pool)
        window = Window(op.taps, op.stride, op.dilation, op.lead, getattr(op, "border", "constant"))
        unrolled = 0 if target.software else 9
        if isinstance(op, Pool):
            pooling = Pooling(
                source=self._tensor(name),
                window=window,
                unrolled=unrolled,
                accumulator=Accumulator(op.function, self._guarded),
                counted_padding=tuple(map(int.__add__, op.lead, op.trail)) if op.counts_padding else None,
            )
            return Pointwise(target, output, pooling)
        if op.is_depthwise:
            depthwise = Depthwise(source=self._tensor(name), window=window, unrolled=unrolled)
            self._data["weights"] = depthwise.pack(op.weight).tobytes()
            return Pointwise(target, output, depthwise)
        source, places = self._source()
        chosen = picked(pick, candidates(Convolution(source, window, output), target), node.name, target)
        with np.errstate(over="ignore"):
            packed = chosen.pack(_spread(node.name, op, places, source.channels))
        if not np.isfinite(packed).all():
            raise InputError(f"layer {node.name!r} has weights too large for f16; use precision f32")
        self._data["weights"] = packed.tobytes()
        return chosen

    def _source(self) -> tuple[JoinedInput, list[int]]:
        """Return what the convolution reads, and where each of its input channels lies in that."""
        wanted: dict[str, list[int]] = {}
        for name, channel in self._part.sources:
            wanted.setdefault(name, []).append(channel // GROUP)
        runs = [Run(self._tensor(name), min(own), max(own) - min(own) + 1) for name, own in wanted.items()]
        source = JoinedInput(tuple(runs))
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
            case Conv() if op.bias is not None:
                return Apply("add", (fields.Sum(), self._constant(op.bias)))
            case Conv() | Pool() | Reduce() | Rescale():
                return fields.Sum()
            case Elementwise():
                operands = [
                    fields.Spread(self._field(name), along) if any(along) else self._field(name)
                    for name in node.inputs
                    for along in [spread_axes(self._graph, node, name)]
                ]
                guarded = self._guarded and not self._shown_anyway.issuperset(node.inputs)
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
            case FromPlanes():
                return Joined(tuple(map(self._tensor, node.inputs)), *op.layout, op.matrix)
            case ToPlane():
                return Plane((self._tensor(source),), *op.layout, op.weights, op.largest)
        raise NotImplementedError(f"{op.kind} has no kernel")


def _passing_overflow(part: Part) -> set[str]:
    """Return the values whose overflow reaches the part's result with no guard on its way."""
    passing = {part.root}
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
