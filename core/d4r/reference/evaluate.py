"""Runs one node, or a whole graph, holding only the tensors that are still needed."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from d4r.graph import (
    Canvas,
    Cnn2Inputs,
    Cnn2Layer,
    Conv,
    Downsample,
    Effects,
    Exposure,
    FrameValues,
    Graph,
    Heads,
    InputFeatures,
    Node,
    Op,
    Pool,
    Reconstruct,
    Resize,
    Sizes,
    TokenExpand,
    TokenMerge,
    WindowLayer,
)
from d4r.graph.conversions import FromPlanes, Rescale, ToPlane
from d4r.graph.ops import Floats
from d4r.graph.temporal import TemporalStage
from d4r.reference.cnn2 import cnn2_inputs, cnn2_layer
from d4r.reference.conversions import from_planes, rescale, to_plane
from d4r.reference.effects import effects
from d4r.reference.features import input_features
from d4r.reference.geometry import canvas, resize
from d4r.reference.heads import heads
from d4r.reference.light import exposure
from d4r.reference.ops import apply
from d4r.reference.reconstruction import downsample, reconstruct
from d4r.reference.samples import to_unit
from d4r.reference.tokens import token_expand, token_merge, window_layer
from d4r.reference.windows import convolve, pool

Watch = Callable[[str, Floats], Floats]
"""Sees each result by its tensor's name, and returns what to go on with."""


def run_node(
    op: Op, inputs: Sequence[Floats], frame: FrameValues, *, exact: bool = False
) -> tuple[Floats, ...]:
    """The op's results, in order. `exact` gives window layers stepped arithmetic."""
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
            case Conv():
                return (convolve(op, *inputs),)
            case Pool():
                return (pool(op, *inputs),)
            case Canvas():
                return (canvas(op, inputs[0], frame.sizes),)
            case Resize():
                return (resize(op, inputs[0], frame.sizes),)
            case FromPlanes():
                return (from_planes(op, *inputs),)
            case ToPlane():
                return (to_plane(op, *inputs),)
            case Rescale():
                return (rescale(op, inputs[0], frame),)
        return (apply(op, *inputs),)


def _with_last_uses(graph: Graph) -> Iterator[tuple[Node, set[str]]]:
    last_reader = {name: node for node in graph.nodes for name in node.inputs}
    for node in graph.steps:
        yield node, {name for name in node.inputs if last_reader[name] is node}


def run(
    graph: Graph,
    inputs: Mapping[str, Floats],
    frame: FrameValues,
    *,
    exact: bool = False,
    watch: Watch | None = None,
) -> dict[str, Floats]:
    """One frame: the outputs, the last node's other results, and the state's sources.

    State that `inputs` lacks is zeros, and an optional input ones.
    """
    tensors = dict(inputs)
    for name in {*graph.state, *graph.optional} - inputs.keys():
        width, height = graph.shapes[name].grid.size(frame.sizes)
        tensors[name] = np.full(
            (height, width, graph.shapes[name].channels), name in graph.optional, np.float32
        )
    wanted = (*graph.results[graph.output], *graph.outputs, *graph.state.values())
    with np.errstate(all="ignore"):
        for node, finished in _with_last_uses(graph):
            results = run_node(node.op, [tensors[name] for name in node.inputs], frame, exact=exact)
            for name, result in zip(graph.results[node.name], results, strict=True):
                tensors[name] = watch(name, result) if watch else result
            for name in finished.difference(wanted):
                del tensors[name]
    return {name: tensors[name] for name in wanted}


def evaluate(graph: Graph, image: Floats, watch: Watch | None = None, **keywords: Any) -> Floats:
    """A picture network's output. `keywords` are its further inputs and all of its named values."""
    height, width, _ = image.shape
    values = {name: keywords[name] for name in graph.value_names}
    frame = FrameValues(Sizes((width, height), (width * graph.scale, height * graph.scale)), values=values)
    further = {name: to_unit(np.atleast_3d(keywords[name])) for name in graph.inputs if name in keywords}
    return run(graph, {graph.input: image, **further}, frame, watch=watch)[graph.output]


def peak_bytes(graph: Graph, sizes: Sizes) -> int:
    """An upper bound on what `evaluate` holds at once."""
    pixels = {shape.lengths: shape.grid for shape in graph.shapes.values()}
    counts = {lengths: math.prod(grid.size(sizes)) for lengths, grid in pixels.items()}
    size = {name: 4 * shape.channels * counts[shape.lengths] for name, shape in graph.shapes.items()}
    held = peak = sum(size[name] for name in graph.inputs)
    for node, finished in _with_last_uses(graph):
        held += size[node.name]
        temporaries = 2 * max(size[name] for name in (node.name, *node.inputs))
        peak = max(peak, held + temporaries)
        held -= sum(size[name] for name in finished)
    return peak
