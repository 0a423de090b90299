"""Runs one node, or a whole graph, holding only the tensors that are still needed."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from d4r.graph import (
    Canvas,
    Cnn2Inputs,
    Cnn2Layer,
    Conv,
    Coordinates,
    Downsample,
    Effects,
    Exposure,
    FrameValues,
    GlobalAttention,
    Graph,
    Heads,
    InputFeatures,
    KExposure,
    KInput,
    KOutput,
    Node,
    Op,
    Pool,
    Reconstruct,
    Resize,
    Setting,
    Sizes,
    TokenExpand,
    TokenMerge,
    Warp,
    WideLayer,
    WindowLayer,
)
from d4r.graph.conversions import FromPlanes, Rescale, ToPlane
from d4r.graph.frame import Region
from d4r.graph.ops import Floats
from d4r.graph.shapes import Grid
from d4r.graph.temporal import TemporalStage
from d4r.reference.attention import global_attention
from d4r.reference.cnn2 import cnn2_inputs, cnn2_layer
from d4r.reference.conversions import from_planes, rescale, to_plane
from d4r.reference.effects import effects
from d4r.reference.features import input_features
from d4r.reference.geometry import canvas, resize
from d4r.reference.heads import heads
from d4r.reference.light import exposure
from d4r.reference.ops import apply
from d4r.reference.preset_k import k_exposure, k_input, k_output
from d4r.reference.reconstruction import downsample, reconstruct
from d4r.reference.samples import to_unit
from d4r.reference.tokens import token_expand, token_merge, window_layer
from d4r.reference.warping import coordinates, warp
from d4r.reference.wide_layer import wide_layer
from d4r.reference.windows import convolve, pool

Watch = Callable[[str, Floats], Floats]
"""A watch sees each result by its tensor's name, and returns what to go on with."""


def run_node(
    op: Op, inputs: Sequence[Floats], frame: FrameValues, *, exact: bool = False, grids: Sequence[Grid] = ()
) -> tuple[Floats, ...]:
    """Return the op's results, in order. `exact` gives window layers stepped arithmetic.

    A tile also needs the `grids` of the first input and of the result.
    """
    images = dict(zip(op.roles, inputs, strict=True)) if isinstance(op, TemporalStage) else {}
    with np.errstate(all="ignore"):
        match op:
            case Effects():
                return (effects(op, inputs, frame),)
            case Cnn2Inputs():
                return (cnn2_inputs(op, list(inputs), frame),)
            case Cnn2Layer():
                return (cnn2_layer(op, list(inputs), frame),)
            case WindowLayer():
                return window_layer(op, *inputs, frame_number=frame.number, exact=exact)
            case WideLayer():
                return wide_layer(op, *inputs, frame_number=frame.number, exact=exact)
            case TokenMerge():
                return (token_merge(op, *inputs),)
            case TokenExpand():
                return (token_expand(op, *inputs),)
            case Exposure():
                return (exposure(images["color"], frame),)
            case InputFeatures():
                return input_features(op, images, frame)
            case Heads():
                return heads(op, images, frame)
            case Reconstruct():
                return reconstruct(op, images, frame)
            case Downsample():
                return (downsample(images, frame),)
            case KExposure():
                return (k_exposure(images["color"], images["previous_exposure"], frame),)
            case KInput():
                return (k_input(op, images, frame),)
            case KOutput():
                return k_output(op, images, frame, exact)
            case Conv():
                return (convolve(op, *inputs),)
            case Pool():
                return (pool(op, *inputs),)
            case GlobalAttention():
                return (global_attention(op, _region(inputs[0], frame, grids).whole, *inputs),)
            case Coordinates():
                return (coordinates(inputs[0], _region(inputs[0], frame, grids)),)
            case Warp():
                return (warp(op, *inputs),)
            case Setting():
                size = inputs[0].shape[:2] if op.is_plane else (1, 1)
                return (np.full((*size, 1), frame.values[op.name], np.float32),)
            case Canvas():
                return (canvas(op, inputs[0], frame.sizes),)
            case Resize():
                regions = [frame.tile.region(each, with_margin=True) for each in grids] if frame.tile else []
                return (resize(op, inputs[0], frame.sizes, regions),)
            case FromPlanes():
                return (from_planes(op, *inputs),)
            case ToPlane():
                return (to_plane(op, *inputs),)
            case Rescale():
                return (rescale(op, inputs[0], frame),)
        return (apply(op, *inputs),)


def _region(source: Floats, frame: FrameValues, grids: Sequence[Grid]) -> Region:
    """Say where an op's first input lies in the whole of that tensor."""
    if frame.tile:
        return frame.tile.region(grids[0], with_margin=True)
    return Region((0, 0), (source.shape[1], source.shape[0]))


def run(
    graph: Graph,
    inputs: Mapping[str, Floats],
    frame: FrameValues,
    *,
    exact: bool = False,
    watch: Watch | None = None,
    steps: Sequence[Node] = (),
    wanted: Collection[str] = (),
) -> dict[str, Floats]:
    """Run one frame, or only some of its `steps`, and return the `wanted` tensors.

    By default those are the outputs, the last node's other results, and the state's sources. State that
    `inputs` lacks is zeros, and an optional input is ones.
    """
    tensors = dict(inputs)
    for name in {*graph.state, *graph.optional} - inputs.keys():
        width, height = graph.shapes[name].grid.size(frame.sizes)
        tensors[name] = np.full(
            (height, width, graph.shapes[name].channels), name in graph.optional, np.float32
        )
    steps = steps or graph.steps
    wanted = wanted or (*graph.results[graph.output], *graph.outputs, *graph.state.values())
    last_reader = {name: node for node in steps for name in node.inputs}
    with np.errstate(all="ignore"):
        for node in steps:
            grids = [graph.shapes[name].grid for name in (node.inputs[0], node.name)]
            results = run_node(
                node.op, [tensors[name] for name in node.inputs], frame, exact=exact, grids=grids
            )
            for name, result in zip(graph.results[node.name], results, strict=True):
                tensors[name] = watch(name, result) if watch else result
            for name in set(node.inputs).difference(wanted):
                if last_reader[name] is node:
                    del tensors[name]
    return {name: tensors[name] for name in wanted}


def evaluate(graph: Graph, image: Floats, watch: Watch | None = None, **keywords: Any) -> Floats:
    """Return a picture network's output. `keywords` are its extra inputs and its named values."""
    height, width, _ = image.shape
    values = {name: (graph.defaults | keywords)[name] for name in graph.value_names}
    frame = FrameValues(Sizes((width, height), (width * graph.scale, height * graph.scale)), values=values)
    extra_inputs = {name: to_unit(np.atleast_3d(keywords[name])) for name in graph.inputs if name in keywords}
    return run(graph, {graph.input: image, **extra_inputs}, frame, watch=watch)[graph.output]
