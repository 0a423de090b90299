"""Stages for the operations of picture graphs that are whole kernels already: effects, and CNN2's."""

from collections.abc import Mapping, Sequence

import numpy as np

from d4r.compiler.lowering import Picker, Slots, picked
from d4r.compiler.plan import Stage, Stored
from d4r.graph import Cnn2Inputs, Cnn2Layer, Effects, Graph, Node
from d4r.graph.ops import Floats
from d4r.graph.signatures import EFFECTS
from d4r_kernels.cnn2 import ConvolveCnn2, GatherCnn2Inputs
from d4r_kernels.effects.chain import EffectChain, Step
from d4r_kernels.schedule import Schedule
from d4r_kernels.tensors import Tensor
from d4r_shaders import Target


def whole_kernel_stage(
    graph: Graph, node: Node, stored: Mapping[str, Stored], result: Stored, target: Target, pick: Picker
) -> Stage:
    op, slots = node.op, Slots([result])
    # Only an input that the user left out is not stored.
    inputs = [slots.bind(stored[name]) if name in stored else None for name in node.inputs]
    schedule: Schedule
    data, flops = {}, 0
    match op:
        case Effects():
            steps, constants = _apart(op)
            chain = EffectChain(
                target,
                result=slots.bind(result),
                source=_given(inputs[0]),
                other=_given(inputs[1]) if inputs[1:] else None,
                steps=steps,
                names=graph.value_names,
                anchor=slots.anchor(result.grid),
            )
            schedule = picked(pick, chain.variants(), node.name, target)
            data["constants"] = np.array([*constants, 0], "<f4").tobytes()
        case Cnn2Inputs():
            color, depth = _given(inputs[0]), inputs[1]
            schedule = GatherCnn2Inputs(
                target,
                result=slots.bind(result),
                anchor=slots.anchor(result.grid),
                color=color,
                depth=depth,
                mip_level=op.mip_level,
            )
        case Cnn2Layer():
            flat = _lack_depth(graph, stored)
            images = [
                (_given(tensor), 3 if name in flat else 4)
                for tensor, name in zip(inputs[:2], node.inputs, strict=False)
            ]
            weight, images = _without_repeats(op.weight, images)
            unrolled = ConvolveCnn2(
                target,
                result=slots.bind(result),
                anchor=slots.anchor(result.grid),
                images=tuple(images),
                original=_given(inputs[2]) if inputs[2:] else None,
                size=weight.shape[3],
                activation=op.activation,
                wave=op.wave,
                border=op.border,
                unrolled=weight.shape[3],
            )
            schedule = picked(pick, unrolled.variants(), node.name, target)
            data["weights"] = (
                weight.transpose(3, 2, 1, 0).tobytes() + np.full(4, op.blend or 0, "<f4").tobytes()
            )
            flops = 2 * op.weight.size
    return slots.stage([node.name], schedule, result.grid, data, flops)


def _given(tensor: Tensor | None) -> Tensor:
    assert tensor, "the graph lets only Cnn2Inputs read an optional input"
    return tensor


def _lack_depth(graph: Graph, stored: Mapping[str, Stored]) -> set[str]:
    return {
        node.name for node in graph.nodes if isinstance(node.op, Cnn2Inputs) and node.inputs[1] not in stored
    }


def _without_repeats(
    weight: Floats, images: list[tuple[Tensor, int]]
) -> tuple[Floats, list[tuple[Tensor, int]]]:
    """Adds up the weights of equal inputs: an image that comes twice, and a depth that is 1 like the last."""
    *parts, static = np.split(weight.copy(), 3, axis=1)
    if images[0] == images[1]:
        parts, images = [parts[0] + parts[1]], images[:1]
    for part, (_, channels) in zip(parts, images, strict=True):
        static[:, 3] += part[:, channels:].sum(axis=1)
    kept = [part[:, :channels] for part, (_, channels) in zip(parts, images, strict=True)]
    return np.concatenate([*kept, static], axis=1), images


def _apart(op: Effects) -> tuple[tuple[Step, ...], list[float]]:
    """Return a chain's structure, which decides its kernel, and its numbers, which do not."""

    def shape(expression: Sequence[str | float]) -> tuple[str | None, ...]:
        return tuple(term if isinstance(term, str) else None for term in expression)

    steps = tuple(
        Step(step["op"], tuple((name, shape(step[name])) for name in EFFECTS[step["op"]].defaults))
        for step in op.chain
    )
    return steps, [
        term for expression in op.expressions() for term in expression if not isinstance(term, str)
    ]
