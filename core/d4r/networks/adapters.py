"""Puts a network between the steps that suit it to a picture: another range, a residual's base, or colour."""

from collections.abc import Callable
from dataclasses import replace

from d4r.errors import InputError
from d4r.graph import Effects, Graph, GraphBuilder, Input, Resize
from d4r.graph.checks import check_choice
from d4r.graph.conversions import LUMA
from d4r.model import Conventions, Model
from d4r.networks.blocks import with_noise_level

BASES = ("none", "nearest", "bilinear", "bicubic")
"""These say how the input is enlarged, to be added to a residual."""

_Network = Callable[[str], str]


def _around(graph: Graph, channels: int, adapt: Callable[[GraphBuilder, _Network], str]) -> Graph:
    """`adapt` may use the network as often as it likes. Effects that followed the network follow that."""
    nodes, net = graph.nodes, GraphBuilder(channels)
    end = next(
        (at for at, node in enumerate(nodes) if at and isinstance(node.op, Effects | Input)), len(nodes)
    )

    def copy(first: int, stop: int, source: str) -> str:
        names = {nodes[first - 1].name: source}
        for node in nodes[first:stop]:
            if not names.keys() >= set(node.inputs):
                raise InputError(
                    "this model takes further inputs, so its range and channels cannot be changed"
                )
            net.label = node.name
            names[node.name] = source = net.add(node.op, *map(names.__getitem__, node.inputs))
        net.label = None
        return source

    if graph.is_temporal:
        raise InputError("a temporal model's range and channels cannot be changed")
    return net.build(copy(end, len(nodes), adapt(net, lambda source: copy(1, end, source))))


def with_conventions(model: Model, conventions: Conventions) -> Model:
    """Adapt a network that has another range than 0..1, or that gives only a residual."""
    takes, gives, residual, _ = conventions
    if (takes, gives, residual) == (1, 1, "none"):
        return replace(model, conventions=conventions)
    if residual != "none" and model.input_channels != model.output_channels:
        raise InputError("`residual` is for models that give as many channels as they take; leave it out")

    def adapt(net: GraphBuilder, network: _Network) -> str:
        result = net.affine(network(net.affine(net.input, takes, 0)), 1 / gives, 0)
        if residual == "none":
            return result
        return net.apply("add", result, net.add(Resize(model.scale, residual), net.input))

    graph = _around(model.graph, model.input_channels, adapt)
    return replace(model, graph=graph, f16_psnr=None, conventions=conventions, other_scales={})


def is_grey(graph: Graph) -> bool:
    """Tell whether a graph's network takes and gives one channel."""
    last = next((node.inputs[0] for node in graph.nodes if isinstance(node.op, Effects)), graph.output)
    return graph.input_channels == graph.shapes[last].channels == 1


def for_colour(model: Model, way: str | None = None) -> Model:
    """Adapt a one-channel model to RGB. By default an upscaler takes the luma, and others each channel."""
    if not is_grey(model.graph):
        raise InputError("`colour` is for models that take and give one channel; leave it out")
    way = way or ("luma" if model.scale > 1 else "channels")
    check_choice("way to treat colour", way, ("luma", "channels"))

    def adapt(net: GraphBuilder, network: _Network) -> str:
        if way == "channels":
            return net.concat(*(network(net.pick(net.input, [channel])) for channel in range(3)))
        luma = net.dense(net.input, LUMA[None])
        chroma = net.apply("sub", net.input, luma)
        enlarged = net.add(Resize(model.scale, "bicubic"), chroma) if model.scale > 1 else chroma
        return net.apply("add", enlarged, network(luma))

    return replace(model, graph=_around(model.graph, 3, adapt))


def takes_noise_plane(graph: Graph) -> bool:
    """Tell whether a network keeps the size, and takes one channel more than the grey or RGB it gives."""
    channels = graph.input_channels, graph.output_channels
    return channels in ((2, 1), (4, 3)) and graph.scale == 1 and not graph.inputs[1:]


def with_noise_setting(model: Model) -> Model:
    graph = _around(
        model.graph, model.output_channels, lambda net, network: network(with_noise_level(net, net.input))
    )
    return replace(model, graph=graph, f16_psnr=None)
