"""Models in series, as one graph: several that follow one another, or one that runs again on its result."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from d4r.errors import InputError, error_context
from d4r.graph import Canvas, Cnn2Layer, Effects, Graph, GraphBuilder, Input, Length, Node, Op, Resize
from d4r.model import Model
from d4r.networks.adapters import for_colour, is_grey

_PLACE = re.compile(r"((model|pass) \d+/)*")
"""A node's name begins with its place in the series, so that a package keeps that too."""


def has_styling(nodes: Sequence[Node]) -> bool:
    return any(isinstance(node.op, Effects | Cnn2Layer) for node in nodes)


class Section(NamedTuple):
    """One network of a graph, or one chain of effects. It reads only its source and further inputs."""

    source: str
    nodes: Sequence[Node]
    scale: int

    @classmethod
    def of(cls, model: Model) -> "Section":
        return cls(model.graph.input, model.graph.nodes[1:], model.scale)

    @property
    def is_effects(self) -> bool:
        return isinstance(self.nodes[-1].op, Effects)

    @property
    def only_interpolates(self) -> bool:
        return all(isinstance(node.op, Resize) and node.op.mode == "bicubic" for node in self.nodes)

    @property
    def is_styling(self) -> bool:
        return has_styling(self.nodes)

    def add_to(self, net: GraphBuilder, source: str, place: str = "", larger: float = 1) -> str:
        """Add it after `source`, which is so many times `larger` than the picture that it was made for."""
        names = {self.source: source}
        for node in self.nodes:
            op = _for_larger(node.op, larger)
            if not isinstance(op, Input):
                net.label = place + node.name
                names[node.name] = net.add(op, *(names.get(name, name) for name in node.inputs))
            elif node.name not in net.nodes:
                net.add(op, name=node.name)
        net.label = None
        return names[self.nodes[-1].name]


def _for_larger(op: Op, factor: float) -> Op:
    def rebased(length: Length) -> Length:
        whole = int(factor)
        multiple = length.multiple // math.gcd(length.multiple, whole)
        return Length(length.ratio * whole, length.offset, multiple, math.ceil(length.minimum / whole))

    if factor != 1 and isinstance(op, Input):
        return replace(op, scale=round((op.scale or 1) * factor))
    if factor != 1 and isinstance(op, Canvas | Resize) and op.size:
        return replace(op, size=tuple(map(rebased, op.size)))
    return op


def sections(graph: Graph) -> list[Section]:
    nodes = graph.nodes
    last_read = {name: at for at, node in enumerate(nodes) for name in node.inputs}

    def place(at: int) -> object:
        reader = nodes[last_read[nodes[at].name]] if isinstance(nodes[at].op, Input) else nodes[at]
        found = _PLACE.match(reader.name)
        return reader.name if isinstance(reader.op, Effects) else found and found[0]

    cuts, needed_until = [1], 0
    for at in range(2, len(nodes)):
        if at == 2 or not isinstance(nodes[at - 2].op, Input):
            needed_until = max(needed_until, last_read[nodes[at - 2].name])
        if needed_until < at and place(at) != place(at - 1):
            cuts.append(at)
    scales = {at: graph.shapes[nodes[at - 1].name].scale for at in (*cuts, len(nodes))}
    return [
        Section(nodes[first - 1].name, nodes[first:stop], scales[stop] // max(1, scales[first]))
        for first, stop in pairwise(scales)
    ]


def in_series(models: Sequence[Model]) -> Model:
    """One model that runs these in order. Among colour models, a one-channel one takes colour as usual."""
    if len(models) == 1:
        return models[0]
    for each in models:
        if each.is_temporal:
            raise InputError(f"{each.name} is a temporal model, which cannot run in series; run it alone")
    if any(each.input_channels == 3 for each in models):
        models = [for_colour(each) if is_grey(each.graph) else each for each in models]
    net = GraphBuilder(models[0].input_channels)
    picture, scale = net.input, 1
    for number, each in enumerate(models, 1):
        with error_context(f"{each.name} cannot follow {models[number - 2].name}"):
            if (given := net.channels(picture)) != each.input_channels:
                raise InputError(f"it takes {each.input_channels} channels, and would be given {given}")
            picture = Section.of(each).add_to(net, picture, f"model {number}/", scale)
            scale *= each.scale
    licences = [each.licence for each in models if each.licence]
    return Model(
        name="+".join(each.name for each in models),
        architecture=", then ".join(each.architecture for each in models),
        graph=net.build(picture),
        licence=" AND ".join(dict.fromkeys(licences)) if len(licences) == len(models) else None,
        kernels={name: code for each in models for name, code in each.kernels.items()},
        value_places={name: place for each in models for name, place in each.value_places.items()},
        other_scales=models[-1].other_scales,
    )


def with_passes(graph: Graph, scales: tuple[int, ...], others: Mapping[int, Callable[[], Model]]) -> Graph:
    """Run the last network that enlarges once for each of the `scales`, as far as a graph's limits allow.

    The `others` stand in for it at scales that are not its own. All else runs once, so that a denoiser or an
    effect is not doubled. Only effects may follow no pass.
    """
    parts = sections(graph)
    upscaler = _upscaler(parts)
    if upscaler is None or scales == (upscaler.scale,):
        return graph
    net = GraphBuilder(graph.input_channels)
    picture, larger = net.input, 1.0
    passes = [upscaler if scale == upscaler.scale else Section.of(others[scale]()) for scale in scales]
    with suppress(InputError):
        for part in parts:
            if part is not upscaler:
                picture = part.add_to(net, picture, larger=larger)
                continue
            for count, each in enumerate(passes):
                place = f"pass {count + 1}/" * bool(count)
                picture = each.add_to(net, picture, place, math.prod(scales[:count]))
            larger = math.prod(scales) / part.scale
        return net.build(picture)
    return with_passes(graph, scales[:-1], others) if scales[1:] else graph


def can_sharpen_alpha(graph: Graph) -> bool:
    """Alpha can go through networks that give as many channels as they take."""
    networks = [each for each in sections(graph) if not each.is_styling]
    ends = (name for each in networks for name in (each.source, each.nodes[-1].name))
    return {graph.shapes[name].channels for name in ends} in ({1}, {3}) and graph.output_channels != 4


def for_alpha(graph: Graph) -> Graph:
    """Keep the networks and the effects that move pixels, and leave out what only styles the colour."""
    net = GraphBuilder(graph.input_channels)
    picture = net.input
    for part in sections(graph):
        if isinstance(op := part.nodes[-1].op, Effects):
            picture = net.add(op.geometry, picture)
        elif not part.is_styling:
            picture = part.add_to(net, picture)
    return net.build(picture)


def pass_scale(graph: Graph) -> int:
    """Each further pass enlarges so many times. It is 1 if there is nothing to gain by one."""
    upscaler = _upscaler(sections(graph))
    return upscaler.scale if upscaler else 1


def _upscaler(parts: Sequence[Section]) -> Section | None:
    return next((each for each in reversed(parts) if each.scale > 1 and not each.only_interpolates), None)
