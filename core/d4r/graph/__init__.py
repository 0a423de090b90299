"""The stage graph: what a network computes, with nothing said about how."""

from d4r.graph.graph import Graph, GraphBuilder, Node
from d4r.graph.ops import OPS, Conv, Elementwise, Input, Op, PixelShuffle, Resize, Shape

__all__ = [
    "OPS",
    "Conv",
    "Elementwise",
    "Graph",
    "GraphBuilder",
    "Input",
    "Node",
    "Op",
    "PixelShuffle",
    "Resize",
    "Shape",
]
