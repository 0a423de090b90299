"""Puts a network between the conversions that a frame needs, so that they run on the device with it."""

from typing import NamedTuple

import numpy as np

from d4r.graph import Graph, Input, Node, Op
from d4r.graph.conversions import ChromaInput, FromPlanes, Layout, Rescale, ToPlane, Yuv
from d4r.networks.adapters import LUMA

PLANES_IN, PLANES_OUT = (tuple(f"<{plane} {end}>" for plane in "YUV") for end in ("in", "out"))


class Ends(NamedTuple):
    source: Yuv | None = None
    rescales: bool = False
    result: Yuv | None = None
    gives_grey: bool = False


def with_ends(network: Graph, ends: Ends) -> Graph:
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

    def follow(name: str, op: Op) -> None:
        nodes.append(Node(name, op, (nodes[-1].name,)))

    if ends.rescales:
        follow("<width>", Rescale(1, network.scale))
        follow("<height>", Rescale(0, network.scale))
    if ends.gives_grey:
        follow("<grey>", ToPlane((*LUMA.tolist(), 0.0)))
    if not (result := ends.result):
        return Graph(nodes)
    rows, layouts = result.from_rgb().tolist(), (Layout(), result.chroma, result.chroma)
    planes = [
        Node(name, ToPlane(tuple(row), layout, result.largest), (nodes[-1].name,))
        for name, row, layout in zip(PLANES_OUT, rows, layouts, strict=False)
    ]
    return Graph([*nodes, *reversed(planes)], PLANES_OUT[1:])
