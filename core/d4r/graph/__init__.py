"""The stage graph: what a network computes, with nothing said about how."""

# mypy: implicit-reexport
# ruff: noqa: F401
from d4r.graph.attention import Condense, GlobalAttention, LayerNorm, WindowAttention
from d4r.graph.axes import Length
from d4r.graph.builder import GraphBuilder
from d4r.graph.channel_attention import ChannelProducts, ChannelSoftmax, MixChannels
from d4r.graph.cnn2 import Cnn2Inputs, Cnn2Layer
from d4r.graph.effects import Effects, Setting
from d4r.graph.frame import FrameValues
from d4r.graph.geometry import Canvas, Interleave, PixelShuffle, PixelUnshuffle, Resize
from d4r.graph.graph import Graph, Node
from d4r.graph.ops import Channels, Concat, Elementwise, Input, Op, Previous, Reduce
from d4r.graph.preset_k import KExposure, KInput, KOutput
from d4r.graph.shapes import Shape, Sizes
from d4r.graph.temporal import Downsample, Exposure, Heads, InputFeatures, Reconstruct
from d4r.graph.tokens import TokenExpand, TokenMerge, WindowLayer
from d4r.graph.warping import Coordinates, Warp
from d4r.graph.wide_layer import WideLayer
from d4r.graph.windows import Conv, Pool

OPS: dict[str, type[Op]] = {
    op.kind: op
    for op in (
        *(Input, Previous),
        *(Conv, Pool, Reduce, Elementwise, Concat, Channels),
        *(LayerNorm, WindowAttention, GlobalAttention, Condense),
        *(ChannelProducts, ChannelSoftmax, MixChannels),
        *(Interleave, Coordinates, Warp, Setting),
        *(PixelShuffle, PixelUnshuffle, Resize, Canvas),
        *(Effects, Cnn2Inputs, Cnn2Layer),
        *(TokenMerge, TokenExpand, WindowLayer, WideLayer),
        *(Exposure, InputFeatures, Heads, Reconstruct, Downsample),
        *(KExposure, KInput, KOutput),
    )
}
