"""Composes the nodes of a part into fields."""

import math
from collections.abc import Mapping
from itertools import accumulate

import numpy as np
from numpy.typing import ArrayLike

from d4r.compiler.fusion import Channel, Part, spread_axes
from d4r.compiler.lowering import Slots
from d4r.compiler.plan import Stored
from d4r.graph import (
    Canvas,
    Channels,
    Concat,
    Conv,
    Coordinates,
    Elementwise,
    Graph,
    Interleave,
    Node,
    PixelShuffle,
    PixelUnshuffle,
    Pool,
    Resize,
    Setting,
    Warp,
)
from d4r.graph.conversions import FromPlanes, ToPlane
from d4r.graph.ops import Floats
from d4r_kernels import fields
from d4r_kernels.borders import Window
from d4r_kernels.conversions import Joined, Plane
from d4r_kernels.depthwise import Depthwise
from d4r_kernels.elementwise import PASS_OVERFLOW
from d4r_kernels.fields import Apply, Field
from d4r_kernels.frame import Named
from d4r_kernels.resampling import Interleaved, Padded, Resampled
from d4r_kernels.tensors import Tensor
from d4r_kernels.warping import Located, Warped
from d4r_shaders import Target

UNROLLED_TAPS = 9


class Constants:
    """The content of a stage's `constants` buffer."""

    def __init__(self) -> None:
        self._runs: list[Floats] = []

    @property
    def data(self) -> dict[str, bytes]:
        return {"constants": b"".join(each.tobytes() for each in self._runs)} if self._runs else {}

    def add(self, values: ArrayLike) -> fields.PerChannel:
        start, floats = sum(map(len, self._runs)) // 4, np.array(values, np.float32, ndmin=1)
        self._runs.append(np.pad(floats, (0, -len(floats) % fields.CONSTANT_PADDING)))
        return fields.PerChannel(start, len(floats))

    def operand(self, values: Floats) -> Field:
        return fields.Uniform(self.add(values[0]).start) if (values == values[0]).all() else self.add(values)


class Composer:
    """If it is `guarded`, an overflow of f16 passes through its fields. `given` ones replace tensors."""

    def __init__(
        self,
        graph: Graph,
        part: Part,
        stored: Mapping[str, Stored],
        slots: Slots,
        constants: Constants,
        *,
        guarded: bool,
        target: Target,
        given: Mapping[str, Field] = {},
    ) -> None:
        self._graph, self._part, self._stored, self._target = graph, part, stored, target
        self._slots, self._constants, self._fields = slots, constants, dict(given)
        self._guarded, self._shown_anyway = guarded, _passing_overflow(part)

    def depthwise(self, op: Conv, source: Channel) -> Depthwise:
        return Depthwise(
            source=self.tensor(source[0]),
            first=source[1],
            channels=op.groups,
            window=window_of(op),
            weights=self._constants.add(Depthwise.ordered(op.weight)).start,
            is_unrolled=math.prod(op.taps) <= UNROLLED_TAPS and not self._target.software,
        )

    def tensor(self, name: str) -> Tensor:
        tensor: Tensor = self._slots.bind(self._stored[name])
        return tensor

    def field(self, name: str) -> Field:
        if name not in self._fields:
            node = self._part.nodes.get(name)
            self._fields[name] = self._compose(node) if node else self.tensor(name)
        return self._fields[name]

    def _compose(self, node: Node) -> Field:
        op, source, shapes = node.op, node.inputs[0], self._graph.shapes
        match op:
            case Conv():
                filtered = self._part.filters.get(node.name)
                sums = self.depthwise(op, filtered) if filtered else fields.Sum()
                return sums if op.bias is None else Apply("add", (sums, self._constants.add(op.bias)))
            case _ if node is self._part.core:
                return fields.Sum()
            case Elementwise():
                operands = [
                    fields.Spread(self.field(name), along) if any(along) else self.field(name)
                    for name in node.inputs
                    for along in [spread_axes(self._graph, node, name)]
                ]
                guarded = self._guarded and not self._shown_anyway.issuperset(node.inputs)
                if op.function == "prelu" and op.constant is not None:
                    return Apply("bend", (*operands, self._constants.operand(op.constant - 1)), guarded)
                return Apply(
                    op.function, (*operands, *map(self._constants.operand, op.arrays.values())), guarded
                )
            case Concat():
                starts = accumulate((shapes[each].channels for each in node.inputs[:-1]), initial=0)
                return fields.Concatenated(tuple(map(self.field, node.inputs)), tuple(starts))
            case Channels(indices=indices) if indices == tuple(range(indices[0], indices[0] + len(indices))):
                return fields.Offset(self.field(source), channel=indices[0])
            case Channels():
                return fields.Picked(self.field(source), self._constants.add(op.indices))
            case PixelShuffle():
                return fields.Shuffled(self.field(source), op.factor)
            case PixelUnshuffle():
                return fields.Unshuffled(self.field(source), op.factor)
            case Canvas() if op.stays_within(shapes[source]):
                return fields.Offset(self.field(source), *op.origin) if any(op.origin) else self.field(source)
            case Canvas():
                return Padded(
                    self.tensor(source),
                    op.origin,
                    op.border,
                    fields.Uniform(self._constants.add(op.value).start),
                )
            case Resize() if op.repeats:
                return fields.Nearest(self.field(source), op.factor or 1)
            case Resize():
                steps = op.steps(shapes[source])
                placed = (source, node.name) if None in steps else ()
                anchors = tuple(self._slots.anchor(shapes[each].grid, with_margin=True) for each in placed)
                settings = (op.mode, op.alignment, op.rounding, float(op.cubic), op.border)
                return Resampled(self.tensor(source), anchors, steps, *settings)
            case Interleave():
                return Interleaved(self.tensor(source), op.over, op.parts, op.undoes)
            case Coordinates():
                return Located(self._slots.anchor(shapes[source].grid, with_margin=True))
            case Warp():
                return Warped(
                    source=self.tensor(source),
                    given=self.field(node.inputs[1]),
                    places=op.places,
                    factor=op.factor(*map(shapes.__getitem__, node.inputs)),
                    reach=op.reach,
                    mode=op.mode,
                    border=op.border,
                )
            case Setting():
                return Named(self._graph.value_names.index(op.name))
            case FromPlanes():
                return Joined(tuple(map(self.tensor, node.inputs)), *op.layout, op.matrix)
            case ToPlane():
                return Plane((self.tensor(source),), *op.layout, op.weights, op.largest)
        raise NotImplementedError(f"{op.kind} has no kernel")


def window_of(op: Conv | Pool) -> Window:
    return Window(op.taps, op.stride, op.dilation, op.lead, getattr(op, "border", "constant"))


def _passing_overflow(part: Part) -> set[str]:
    """Return the values whose overflow reaches the part's result with no guard on its way."""
    passing = {part.root, part.prologue or part.root}
    for name, node in part.nodes.items():  # Readers come before what they read.
        if name in passing and isinstance(node.op, Elementwise) and node.op.function in PASS_OVERFLOW:
            passing.update(node.inputs)
    return passing
