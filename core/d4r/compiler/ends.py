"""Puts a network between the conversions that a frame needs, so that they run on the device with it."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from d4r.graph import Channels, Effects, Elementwise, Graph, Input, Node, Op, Resize
from d4r.graph.conversions import LUMA, ChromaInput, FromPlanes, Layout, Rescale, ToPlane, Yuv

PLANES_IN, PLANES_OUT = (tuple(f"<{plane} {end}>" for plane in "YUV") for end in ("in", "out"))


class Ends(NamedTuple):
    source: Yuv | None = None
    rescales: bool = False
    result: Yuv | None = None
    gives_grey: bool = False
    masks: int = 0
    """So many planes, such as alpha, go round the network. They are enlarged and moved as the picture is."""
    stays_positive: bool = False
    """If this is set, resampling may not ring below 0."""


def _for_mask(network: Graph) -> list[Op]:
    """Effects count in pixels, so each moves a mask at the size at which it moves the picture."""
    ops: list[Op] = []
    scale = 1
    for node in network.nodes:
        if isinstance(node.op, Effects) and not node.op.is_local:
            factor = max(1, network.shapes[node.name].scale // scale)
            ops += [Resize(factor, "bicubic")] * (factor > 1 or not ops)
            ops += [node.op.geometry, Channels((0,))]
            scale *= factor
    return ops + [Resize(network.scale // scale, "bicubic")] * (network.scale > scale or not ops)


def with_ends(network: Graph, ends: Ends) -> Graph:
    """The masks are its last inputs, and its outputs are the picture or the planes, and then the masks."""
    if ends == Ends():
        return network
    nodes = list(network.nodes)
    if source := ends.source:
        matrix = tuple(map(tuple, np.linalg.inv(source.from_rgb())[:3].tolist()))
        nodes[:1] = [
            Node(PLANES_IN[0], Input(1)),
            *(Node(name, ChromaInput(1, layout=source.chroma)) for name in PLANES_IN[1:]),
            Node(network.input, FromPlanes(matrix, source.chroma), PLANES_IN),
        ]

    def follow(source: str, label: str, ops: Iterable[Op]) -> str:
        for number, op in enumerate(ops):
            nodes.append(Node(f"<{label} {number}>", op, (source,)))
            source = nodes[-1].name
        return source

    rescaling = [Rescale(1, network.scale), Rescale(0, network.scale)] * ends.rescales
    masks = []
    for label in (f"mask {number}" for number in range(ends.masks)):
        nodes.append(Node(f"<{label}>", Input(1)))
        masks.append(follow(f"<{label}>", label, [*_for_mask(network), *rescaling]))
    greying = [ToPlane((*LUMA.tolist(), 0.0))] * ends.gives_grey
    flooring = [Elementwise("relu")] * ends.stays_positive
    picture = follow(network.output, "result", [*rescaling, *flooring, *greying])
    if not (result := ends.result):
        return Graph(nodes, (picture, *masks))
    rows, layouts = result.from_rgb().tolist(), (Layout(), result.chroma, result.chroma)
    planes = [
        Node(name, ToPlane(tuple(row), layout, result.largest), (picture,))
        for name, row, layout in zip(PLANES_OUT, rows, layouts, strict=False)
    ]
    return Graph([*nodes, *planes], (*PLANES_OUT, *masks))
