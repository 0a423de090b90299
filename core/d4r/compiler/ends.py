"""Puts a network between the conversions that a frame needs, so that they run on the device with it."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from d4r.graph import Channels, Effects, Graph, Input, Node, Op, Resize
from d4r.graph.conversions import LUMA, ChromaInput, FromPlanes, Layout, Rescale, ToPlane, Yuv

PLANES_IN, PLANES_OUT = (tuple(f"<{plane} {end}>" for plane in "YUV") for end in ("in", "out"))


class Ends(NamedTuple):
    source: Yuv | None = None
    rescales: bool = False
    result: Yuv | None = None
    gives_grey: bool = False
    masks: int = 0
    """So many planes, such as alpha, go round the network. They are enlarged and moved as the picture is."""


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
    moves = [op.geometry for node in network.nodes if isinstance(op := node.op, Effects) and not op.is_local]
    masks = []
    for label in (f"mask {number}" for number in range(ends.masks)):
        nodes.append(Node(f"<{label}>", Input(1)))
        moved = [*moves, Channels((0,))] if moves else []
        masks.append(follow(f"<{label}>", label, [Resize(network.scale, "bicubic"), *moved, *rescaling]))
    greying = [ToPlane((*LUMA.tolist(), 0.0))] * ends.gives_grey
    picture = follow(network.output, "result", [*rescaling, *greying])
    if not (result := ends.result):
        return Graph(nodes, (picture, *masks))
    rows, layouts = result.from_rgb().tolist(), (Layout(), result.chroma, result.chroma)
    planes = [
        Node(name, ToPlane(tuple(row), layout, result.largest), (picture,))
        for name, row, layout in zip(PLANES_OUT, rows, layouts, strict=False)
    ]
    return Graph([*nodes, *planes], (*PLANES_OUT, *masks))
