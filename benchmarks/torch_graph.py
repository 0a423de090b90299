"""A picture network's graph as PyTorch calls, as its authors would have written them."""

from collections.abc import Callable

import numpy as np
import torch
from torch.nn import functional

from d4r.graph import (
    Canvas,
    Channels,
    Concat,
    Conv,
    Elementwise,
    Graph,
    LayerNorm,
    Node,
    PixelShuffle,
    Pool,
    Resize,
    Sizes,
)

Layer = Callable[..., torch.Tensor]


def on_gpu(array: np.ndarray) -> torch.Tensor:
    tensor = torch.tensor(array, dtype=torch.half, device="cuda")
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor


def _elementwise(op: Elementwise) -> Layer:
    function = getattr(functional, op.function, None) or getattr(torch, op.function)
    if op.constant is None:
        return function
    if (op.constant == op.constant[0]).all():
        function, operand = (
            functional.leaky_relu if op.function == "prelu" else function,
            float(op.constant[0]),
        )
    else:
        operand = on_gpu(op.constant if op.function == "prelu" else op.constant[:, None, None])
    return lambda x: function(x, operand)


def _layer(graph: Graph, node: Node, sizes: Sizes) -> Layer:
    op = node.op
    width, height = graph.shapes[node.name].grid.size(sizes)
    match op:
        case Conv() if op.lead == op.trail and op.border == "constant":
            weight, bias = on_gpu(op.weight), None if op.bias is None else on_gpu(op.bias)
            # The compiler fails on NumPy arrays in a closure, so `op` must stay out of it.
            settings = op.stride, op.lead, op.dilation, op.groups
            return lambda x: functional.conv2d(x, weight, bias, *settings)
        case Pool(function="max"):
            return lambda x: functional.max_pool2d(x, op.size, op.stride, op.lead)
        case Elementwise():
            return _elementwise(op)
        case LayerNorm(epsilon=epsilon):
            return lambda x: functional.layer_norm(x.movedim(1, 3), x.shape[1:2], eps=epsilon).movedim(3, 1)
        case Concat():
            return lambda *parts: torch.cat(parts, dim=1)
        case Channels():
            indices = torch.tensor(op.indices, device="cuda")
            return lambda x: x[:, indices]
        case PixelShuffle():
            return lambda x: functional.pixel_shuffle(x, op.factor)
        case Resize(factor=int(factor), mode=mode):
            return lambda x: functional.interpolate(x, scale_factor=factor, mode=mode)
        case Resize():
            return lambda x: functional.interpolate(x, (height, width), mode=op.mode)
        case Canvas() if graph.shapes[node.inputs[0]].grid.size(sizes) == (width, height):
            return lambda x: x
    raise NotImplementedError(f"this peer has no form of {node.name}")


def as_function(graph: Graph, width: int, height: int) -> Layer:
    sizes = Sizes((width, height), (width * graph.scale, height * graph.scale))
    last_reader = {name: node.name for node in graph.steps for name in node.inputs}
    steps = [(node.name, node.inputs, _layer(graph, node, sizes)) for node in graph.steps]
    first, last = graph.input, graph.output

    def network(image: torch.Tensor) -> torch.Tensor:
        tensors = {first: image}
        for name, inputs, layer in steps:
            tensors[name] = layer(*[tensors[each] for each in inputs])
            for each in inputs:
                if last_reader[each] == name:
                    tensors.pop(each, None)
        return tensors[last]

    return network
