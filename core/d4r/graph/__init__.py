"""The stage graph: what a network computes, with nothing said about how."""

from d4r.graph.cnn2 import Cnn2Inputs, Cnn2Layer
from d4r.graph.effects import Effects
from d4r.graph.frame import FrameValues
from d4r.graph.graph import Graph, GraphBuilder, Node
from d4r.graph.ops import Concat, Conv, Elementwise, Input, Op, PixelShuffle, Previous, Resize
from d4r.graph.shapes import Shape, Sizes
from d4r.graph.temporal import Downsample, Exposure, Heads, InputFeatures, Reconstruct
from d4r.graph.tokens import TokenExpand, TokenMerge, WindowLayer

OPS: dict[str, type[Op]] = {
    op.kind: op
    for op in (
        *(Input, Previous),
        *(Conv, Concat, Elementwise, PixelShuffle, Resize),
        *(Effects, Cnn2Inputs, Cnn2Layer),
        *(TokenMerge, TokenExpand, WindowLayer),
        *(Exposure, InputFeatures, Heads, Reconstruct, Downsample),
    )
}

__all__ = [
    "OPS",
    "Cnn2Inputs",
    "Cnn2Layer",
    "Concat",
    "Conv",
    "Downsample",
    "Effects",
    "Elementwise",
    "Exposure",
    "FrameValues",
    "Graph",
    "GraphBuilder",
    "Heads",
    "Input",
    "InputFeatures",
    "Node",
    "Op",
    "PixelShuffle",
    "Previous",
    "Reconstruct",
    "Resize",
    "Shape",
    "Sizes",
    "TokenExpand",
    "TokenMerge",
    "WindowLayer",
]
