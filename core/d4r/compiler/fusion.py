"""Cuts a graph into the parts that each become one kernel."""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import chain

from d4r.graph import (
    Canvas,
    ChannelProducts,
    Channels,
    ChannelSoftmax,
    Cnn2Inputs,
    Cnn2Layer,
    Concat,
    Condense,
    Conv,
    Coordinates,
    Effects,
    Elementwise,
    GlobalAttention,
    Graph,
    Interleave,
    LayerNorm,
    MixChannels,
    Node,
    PixelShuffle,
    PixelUnshuffle,
    Pool,
    Reduce,
    Resize,
    Setting,
    Warp,
    WindowAttention,
)
from d4r.graph.conversions import FromPlanes, Rescale, ToPlane
from d4r_kernels.tensors import GROUP

_ByHeads = WindowAttention | GlobalAttention | ChannelProducts | MixChannels
_ByGroups = _ByHeads | ChannelSoftmax | LayerNorm | Condense
"""These write whole groups of their own channels."""
Core = Conv | Pool | Reduce | Rescale | _ByGroups
_Statistic = Reduce | ChannelProducts | ChannelSoftmax

_MAX_NODES = 12
"""A part's expression is a tree, which doubles with each node that is used twice."""
_OTHER_BINDINGS = 4
"""These are the sizes, constants, weights and result. A picture also has the flag for overflow."""
_MAX_FUSED_GROUP = 32
"""One row of a picture's shuffled block may have so many sums, since a thread holds them all."""
_MAX_RESAMPLED_CHANNELS = 16
"""A resampled picture may have so many channels, since a thread holds the taps of them all."""
_MAX_ROUTING_DEPTH = 32

Channel = tuple[str, int]
"""This names a tensor, and one of its channels."""


@dataclass(eq=False)
class Part:
    """Nodes of which only the root's result is stored: at most one core, and what follows it."""

    root: str
    nodes: dict[str, Node] = field(default_factory=dict)
    reads: set[str] = field(default_factory=set)
    """It needs these stored tensors."""
    core: Node | None = None
    """The core is a convolution, a pooling, a reduction, a rescaling, a norm or attention."""
    sources: list[Channel] = field(default_factory=list)
    """A convolution finds its input channels here. It reads straight through concatenations and slices.
    A depthwise one, and attention, find the first channel of each of their inputs."""
    repeats: int = 1
    """A convolution's sources lie before an enlargement that repeats each pixel so many times."""
    prologue: str | None = None
    """A 1×1 convolution computes this tensor as it reads it. Its nodes are among the part's."""
    filters: dict[str, Channel] = field(default_factory=dict)
    """Each depthwise convolution of the prologue finds its first input channel here."""
    shuffle: int = 1
    """A pixel shuffle of this factor lies between the core and the root."""
    is_last: bool = False
    """A last part writes an output picture. It has no nodes if all it does is convert its root."""
    is_sampled: bool = False
    """A sampled part writes a picture for effects or a resize to sample. Features would be larger."""
    keeps_f32: bool = False
    """Statistics are few, and a variance soon leaves f16's range."""

    @property
    def whole_kernel(self) -> Node | None:
        """This is its only node, if that is an operation that does not fuse."""
        return next((node for node in self.nodes.values() if not _fuses(node)), None)

    @property
    def writes_picture(self) -> bool:
        return self.is_last or (self.is_sampled and not self.whole_kernel)


_Route = tuple[Part, tuple[Node, ...]]
"""A route is a part, and the nodes that move values between a node and the part's root."""


def fuse(graph: Graph, bindings: int = 8) -> list[Part]:
    """Return the parts in running order, for kernels with so many bindings."""
    return _Fusion(graph, bindings).parts()


def most_reads(part: Part, bindings: int) -> int:
    """Count the stored tensors that a part may read. A concatenation always fits, for it has no weights."""
    has_setting = any(isinstance(node.op, Setting) for node in part.nodes.values())
    return bindings - _OTHER_BINDINGS - (part.is_last or part.is_sampled) - has_setting


def is_dense(node: Node) -> bool:
    return isinstance(node.op, Conv) and not node.op.is_depthwise


def spread_axes(graph: Graph, node: Node, name: str) -> tuple[bool, bool, bool]:
    """Say whether an element-wise node repeats this input along x, y and channels."""
    own, result = graph.shapes[name], graph.shapes[node.name]
    y, x = (axis.is_point and not whole.is_point for axis, whole in zip(own.axes, result.axes, strict=True))
    return x, y, own.channels < result.channels


def _fuses(node: Node) -> bool:
    moves = Concat | Channels | PixelShuffle | PixelUnshuffle | Resize | Canvas | FromPlanes | ToPlane
    return isinstance(node.op, Core | Elementwise | moves | Interleave | Warp | Coordinates | Setting)


class _Fusion:
    """Working back from the output, a node joins its readers if they are all in one part and want it at
    the same places. Otherwise it is stored, as the root of a new part."""

    def __init__(self, graph: Graph, bindings: int) -> None:
        self._graph, self._bindings = graph, bindings
        self._nodes = {node.name: node for node in graph.nodes}

    def parts(self) -> list[Part]:
        graph = self._graph
        parts = [Part(name, reads={name}, is_last=True) for name in graph.outputs]
        wanted: dict[str, set[_Route | None]] = defaultdict(set)  # None: a reader needs it stored.
        for part in parts:
            wanted[part.root].add((part, ()))
        sampled = {
            node.inputs[0]
            for node in graph.nodes
            if isinstance(node.op, Effects | Rescale | ToPlane)
            or (isinstance(node.op, Resize) and not node.op.repeats and graph.shapes[node.name].channels <= 4)
        } | {node.name for node in graph.nodes if isinstance(node.op, FromPlanes)}
        places = _places(graph)
        for node in reversed(graph.steps):
            if not wanted[node.name]:  # Convolutions read through it.
                continue
            route = next(iter(wanted[node.name])) if len(wanted[node.name]) == 1 else None
            if route is None or not self._can_join(node, route):
                is_point = all(axis.is_point for axis in graph.shapes[node.name].axes)
                parts.append(
                    Part(
                        node.name, is_sampled=node.name in sampled, keeps_f32=is_point or node.name in places
                    )
                )
                route = (parts[-1], ())
            part, moves = route
            part.nodes[node.name] = node
            part.reads.discard(node.name)
            inputs = set(node.inputs)
            if isinstance(node.op, Coordinates | Setting):  # They need only their input's size.
                inputs = set()
            if isinstance(node.op, Cnn2Layer):
                inputs = self._cnn2_reads(node)
            if isinstance(node.op, Core):
                part.core, part.shuffle = node, _shuffle(moves) or 1
                part.keeps_f32 |= isinstance(node.op, _Statistic)
            if is_dense(node):
                part.sources = self._sources(node, part)
            elif isinstance(node.op, _ByHeads | Conv):
                multiple = 1 if isinstance(node.op, Conv) else GROUP
                part.sources = [self._first_channel(name, multiple) for name in node.inputs]
            if node is part.core and part.sources:
                inputs = {name for name, _ in part.sources}
            part.reads |= inputs
            onward = (part, moves if self._stays_in_place(node) else (*moves, node))
            for name in inputs:
                wanted[name].add(None if self._needs_stored(node, name) else onward)
        return parts[::-1]

    def _crops(self, node: Node) -> bool:
        return isinstance(node.op, Canvas) and node.op.stays_within(self._graph.shapes[node.inputs[0]])

    def _stays_in_place(self, node: Node) -> bool:
        is_trim = isinstance(node.op, Canvas) and not any(node.op.origin) and self._crops(node)
        return is_trim or isinstance(node.op, Elementwise)

    def _needs_stored(self, node: Node, name: str) -> bool:
        match node.op:
            case Elementwise():
                return any(spread_axes(self._graph, node, name))
            case Resize(repeats=repeats):
                return not repeats
            case Canvas():
                return not self._crops(node)
            case Warp():
                return name == node.inputs[0]
            case Reduce() | LayerNorm():
                return False
        return isinstance(node.op, Core | FromPlanes | ToPlane | Interleave) or not _fuses(node)

    def _can_join(self, node: Node, route: _Route) -> bool:
        part, moves = route
        if not _fuses(node):
            return not part.nodes
        reads = part.reads - {node.name} | set(node.inputs)
        if len(part.nodes) >= _MAX_NODES or len(reads) > most_reads(part, self._bindings):
            return False
        root, shuffle = self._graph.shapes[part.root], _shuffle(moves)
        if not isinstance(node.op, Core):
            resamples = isinstance(node.op, Resize) and not node.op.repeats
            return not (resamples and part.writes_picture and root.channels > _MAX_RESAMPLED_CHANNELS)
        if part.core or not shuffle or (shuffle > 1 and not is_dense(node)):
            return False
        if isinstance(node.op, Reduce) and node.op.over != "channels" and part.writes_picture:
            return False
        if isinstance(node.op, ChannelSoftmax):  # It stores value by value, and so has no epilogue.
            return False
        if isinstance(node.op, _ByGroups):
            own = self._graph.shapes[node.name]
            return not part.writes_picture and (root.grid, root.channels) == (own.grid, own.channels)
        # A crop may have cut into the last block.
        has_whole_blocks = shuffle == 1 or all(
            (length // shuffle).even_at == 1 and length // shuffle * shuffle == length for length in root.grid
        )
        return has_whole_blocks and not (part.writes_picture and root.channels * shuffle > _MAX_FUSED_GROUP)

    def _sources(self, convolution: Node, part: Part) -> list[Channel]:
        given = self._nodes[convolution.inputs[0]]
        sources = self._channels_of(given.name)
        if isinstance(given.op, Resize) and given.op.repeats and self._graph.only_reader(given.name):
            part.nodes[given.name], part.repeats = given, given.op.factor or 1
            sources = self._channels_of(given.inputs[0])
        for _ in range(_MAX_ROUTING_DEPTH):
            for name in dict.fromkeys(name for name, _ in sources):
                if behind := self._behind(self._nodes[name]):
                    deeper = [
                        behind[channel] if each == name else (each, channel) for each, channel in sources
                    ]
                    if len(part.reads | {each for each, _ in deeper}) <= most_reads(part, self._bindings):
                        sources = deeper
                        break
            else:
                break
        return sources

    def _cnn2_reads(self, layer: Node) -> set[str]:
        """Read through images that only put the graph's inputs side by side, if the bindings allow it.

        A computed colour is still gathered, for that also finds an overflow in it.
        """
        reads = set(layer.inputs[2:])
        for image in (self._nodes[name] for name in layer.inputs[:2]):
            is_plain = isinstance(image.op, Cnn2Inputs) and not image.op.mip_level
            is_given = set(image.inputs) <= set(self._graph.inputs)
            reads.update(image.inputs if is_plain and is_given else [image.name])
        return reads if len(reads) < self._bindings - _OTHER_BINDINGS else set(layer.inputs)

    def _first_channel(self, name: str, multiple: int) -> Channel:
        """Read through a slice that starts at such a multiple."""
        op, inputs = self._nodes[name].op, self._nodes[name].inputs
        if isinstance(op, Channels) and op.indices == tuple(
            range(first := op.indices[0], first + len(op.indices))
        ):
            return (name, 0) if first % multiple else (inputs[0], first)
        return name, 0

    def _channels_of(self, name: str) -> list[Channel]:
        return [(name, channel) for channel in range(self._graph.shapes[name].channels)]

    def _behind(self, node: Node) -> list[Channel]:
        """Say where its channels come from, if all that it does is arrange them."""
        if isinstance(node.op, Channels):
            return [(node.inputs[0], channel) for channel in node.op.indices]
        return list(chain(*map(self._channels_of, node.inputs))) if isinstance(node.op, Concat) else []


def _places(graph: Graph) -> set[str]:
    """Return the tensors that hold places in the picture, for which f16 is too coarse."""
    places: set[str] = set()
    for node in graph.steps:
        if isinstance(node.op, Warp):
            places.update(node.inputs[1:] if node.op.places != "offsets" else ())
        elif isinstance(node.op, Coordinates) or (places.intersection(node.inputs) and not is_dense(node)):
            places.add(node.name)
    return places


def _shuffle(moves: tuple[Node, ...]) -> int | None:
    """Return the factor of the one pixel shuffle that these come to, if they do."""
    match moves:
        case ():
            return 1
        case (Node(op=PixelShuffle(factor=factor)),):
            return factor
    return None
