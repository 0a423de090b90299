"""Slices that end at a fixed row or column, which a small picture ends sooner. No Length can say that.

Such a slice keeps its full size in the graph, and a mask says how much of it the picture fills. The mask is
carried through what follows, until the axis is pooled. Where it cannot be, the network gets a minimum size.
"""

from bisect import bisect_left
from dataclasses import replace
from typing import NamedTuple, TypeVar

from d4r.errors import InputError
from d4r.graph import (
    Canvas,
    Conv,
    Graph,
    GraphBuilder,
    LayerNorm,
    Length,
    Node,
    PixelShuffle,
    Pool,
    Reduce,
    Resize,
)
from d4r.graph.axes import MAX_LENGTH_TERM
from d4r.graph.ops import Channels, Concat, Elementwise

_LARGEST_MINIMUM = 256
"""A larger minimum would change the results of ordinary pictures, and not only of tiny ones."""
_POINT = Length.fixed(1)

_PerPixel = Elementwise | Channels | Concat | LayerNorm
_Member = TypeVar("_Member")


class Overhangs:
    """What an importer knows of its slices, beyond what their nodes say."""

    def __init__(self) -> None:
        self.fixed_ends: dict[str, int] = {}
        """This gives the axis of each cut whose end is counted from the top or left."""
        self.measured: set[str] = set()
        """The lengths of these tensors went into the settings of other nodes."""

    def build(self, net: GraphBuilder, output: str) -> Graph:
        """Build the graph for pictures of any size."""
        if not self.fixed_ends:
            return net.build(output)
        masking = _Masking(net, self, {node.name for node in net.graph(output).nodes})
        net, output = masking.net, masking.names[output]
        if masking.minimum > 1:
            net, output = _with_minimum(net, output, masking.minimum)
        return net.build(output)


class _Mask(NamedTuple):
    tensor: str
    """It is one row or column, of 1 where the picture reaches and 0 beyond."""
    cut: str
    filled_at: int
    """A picture of this length or more leaves no zeros."""


def _pair(axis: int, own: _Member, other: _Member) -> tuple[_Member, _Member]:
    return (other, own) if axis else (own, other)


class _Masking:
    """Copies a network. Beyond its mask a tensor repeats its first pixel, which alters no extreme."""

    def __init__(self, source: GraphBuilder, overhangs: Overhangs, needed: set[str]) -> None:
        self.net, self.minimum = GraphBuilder(source.channels(source.input)), 1
        self.net.multiple = source.multiple
        self.names = {source.input: self.net.input}
        self._fixed_ends = overhangs.fixed_ends
        masks: dict[str, dict[int, _Mask]] = {source.input: {}}
        for node in list(source.nodes.values())[1:]:
            self.net.label = node.name
            given = {axis: mask for name in node.inputs for axis, mask in masks[name].items()}
            inputs = [self.names[name] for name in node.inputs]
            kept = {axis: mask for axis, mask in given.items() if self._can_carry(node, inputs[0], axis)}
            self.names[node.name], masks[node.name] = self._copy(node, inputs, kept)
            if node.name in needed:
                self._require([given[axis] for axis in given.keys() - kept.keys()])
            if node.name in overhangs.measured:
                self._require(list(masks[node.name].values()))
        self.net.label = None

    def _require(self, masks: list[_Mask]) -> None:
        for mask in masks:
            if mask.filled_at > _LARGEST_MINIMUM:
                raise InputError(
                    f"its slice {mask.cut!r:.80} ends at a fixed row or column, which pictures below "
                    f"{mask.filled_at} pixels do not reach, and what follows depends on its size; "
                    "count its end from the picture's"
                )
            self.minimum = max(self.minimum, mask.filled_at)

    def _length(self, tensor: str, axis: int) -> Length:
        return self.net.shapes[tensor].grid[axis]

    def _growth(self, op: Canvas, source: str, axis: int) -> int:
        return int(op.size[axis].offset - self._length(source, axis).offset)

    def _can_carry(self, node: Node, source: str, axis: int) -> bool:
        match op := node.op:
            case Canvas() if self._fixed_ends.get(node.name) == axis:
                return True
            case Canvas():
                growth = self._growth(op, source, axis)
                is_crop = op.origin[axis] >= 0 >= growth + op.origin[axis]
                return not op.size[axis].ratio and (is_crop or op.border == "constant")
            case Conv():
                return op.border == "constant" or not (op.lead[axis] or op.trail[axis])
            case Pool():
                is_plain = op.function == "max" or op.counts_padding or not op.trail[axis]
                return is_plain and not op.rounds_up
            case Resize():
                return op.repeats
        return isinstance(op, _PerPixel | Reduce | PixelShuffle)

    def _copy(self, node: Node, inputs: list[str], masks: dict[int, _Mask]) -> tuple[str, dict[int, _Mask]]:
        """Return the node's result and its masks."""
        net, op, source = self.net, node.op, inputs[0]
        if isinstance(op, Reduce) and (over := "yx".find(op.over)) in masks:
            others = {axis: mask for axis, mask in masks.items() if axis != over}
            return self._reduced(op, source, masks[over].tensor), others
        end_axis = self._fixed_ends.get(node.name)
        moved = {
            axis: mask._replace(tensor=self._moved(node, source, axis, mask.tensor))
            for axis, mask in masks.items()
            if axis != end_axis
        }
        if end_axis is not None and isinstance(op, Canvas):
            moved |= self._cut(node.name, op, source, end_axis, masks.get(end_axis))
            op = replace(op, border="edge")
        elif isinstance(op, Canvas | Conv | Pool):
            for axis, mask in masks.items():
                source = self._as_padding(op, source, axis, mask.tensor)
        result = net.add(op, source, *inputs[1:])
        moved = {axis: mask for axis, mask in moved.items() if self._length(result, axis) != _POINT}
        if not isinstance(op, _PerPixel | Reduce):
            for axis, mask in moved.items():
                first = _pair(axis, _POINT, self._length(result, 1 - axis))
                result = self._filled(result, mask.tensor, net.add(Canvas(first), result))
        return result, moved

    def _cut(self, name: str, op: Canvas, source: str, axis: int, mask: _Mask | None) -> dict[int, _Mask]:
        net, length = self.net, self._length(source, axis)
        if not mask:
            end = op.origin[axis] + int(op.size[axis].offset)
            if not length.ratio or length.at(1) >= end:
                return {}
            line = net.add(Canvas(_pair(axis, length, _POINT)), net.pick(source, [0]))
            filled_at = bisect_left(range(MAX_LENGTH_TERM**2), end, lo=1, key=length.at)
            mask = _Mask(net.affine(line, 0, 1), name, filled_at)
        cut = Canvas(_pair(axis, op.size[axis], _POINT), _pair(axis, op.origin[axis], 0))
        return {axis: mask._replace(tensor=net.add(cut, mask.tensor))}

    def _moved(self, node: Node, source: str, axis: int, mask: str) -> str:
        """Return the mask of a node's result, from that of its input."""
        net, length, growth, stride = self.net, self._length(mask, axis), 0, 1
        match op := node.op:
            case PixelShuffle() | Resize():
                larger = net.add(Resize(op.factor), mask)
                return net.add(Canvas(_pair(axis, self._length(larger, axis), _POINT)), larger)
            case Canvas():
                growth = self._growth(op, source, axis)
            case Conv() | Pool():
                growth, stride = op.lead[axis] + op.trail[axis] + 1 - op.spans[axis], op.stride[axis]
        if growth:
            mask = net.add(
                Canvas(_pair(axis, length + growth, _POINT), _pair(axis, -growth, 0), "edge"), mask
            )
        return net.add(Pool("mean", (1, 1), stride=_pair(axis, stride, 1)), mask) if stride > 1 else mask

    def _as_padding(self, op: Canvas | Conv | Pool, source: str, axis: int, mask: str) -> str:
        """Put beyond the mask what the operation would find beyond the picture."""
        net = self.net
        if isinstance(op, Pool) and op.function == "max":
            return self._filled(source, mask, net.reduce(source, "min", "yx"[axis]))
        zeroed = net.apply("mul", source, mask)
        if isinstance(op, Canvas) and op.value:
            return net.apply("add", zeroed, net.affine(mask, -op.value, op.value))
        return zeroed

    def _filled(self, source: str, mask: str, beyond: str) -> str:
        net = self.net
        return net.apply(
            "add", net.apply("mul", source, mask), net.apply("mul", beyond, net.affine(mask, -1, 1))
        )

    def _reduced(self, op: Reduce, source: str, mask: str) -> str:
        net = self.net
        if op.function not in ("sum", "mean"):
            return net.add(op, source)
        result = net.add(op, net.apply("mul", source, mask))
        if op.function == "sum":
            return result
        # A slice that begins beyond the picture is empty, and its mean is taken as 0.
        one_pixel = 1 / int(self._length(mask, "yx".index(op.over)).offset)
        return net.apply("div", result, net.clip(net.add(op, mask), one_pixel, None))


def _with_minimum(source: GraphBuilder, output: str, minimum: int) -> tuple[GraphBuilder, str]:
    """Copy a network behind a step that repeats a small picture's edge."""
    net = GraphBuilder(source.channels(source.input))
    net.multiple = source.multiple
    names = {source.input: net.add(Canvas((Length(minimum=minimum),) * 2, border="edge"), net.input)}
    for node in list(source.nodes.values())[1:]:
        op, net.label = node.op, node.name
        if isinstance(op, Canvas | Resize) and op.size:
            op = replace(
                op, size=tuple(replace(each, minimum=max(each.minimum, minimum)) for each in op.size)
            )
        names[node.name] = net.add(op, *map(names.__getitem__, node.inputs))
    net.label = None
    return net, names[output]
