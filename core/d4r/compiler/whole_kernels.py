"""Stages for the operations of picture graphs that are whole kernels already: effects, and CNN2's."""

from collections.abc import Mapping, Sequence

import numpy as np

from d4r.compiler.lowering import Picker, Slots, picked
from d4r.compiler.plan import Stage, Stored
from d4r.graph import Cnn2Inputs, Cnn2Layer, Effects, Graph, Node
from d4r.graph.ops import Floats
from d4r.graph.signatures import EFFECTS
from d4r_kernels.cnn2 import ConvolveCnn2, GatherCnn2Inputs, Image
from d4r_kernels.effects.chain import EffectChain, Step
from d4r_kernels.schedule import Schedule
from d4r_kernels.tensors import Tensor
from d4r_shaders import Target


def whole_kernel_stage(
    graph: Graph, node: Node, stored: Mapping[str, Stored], result: Stored, target: Target, pick: Picker
) -> Stage:
    op, slots = node.op, Slots([result])
    # Inputs that the user left out are not stored, nor are those that a CNN2 layer reads through.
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
            images = [_image(graph, name, stored, slots) for name in node.inputs[:2]]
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
            data = unrolled.data(weight, op.blend or 0)
            flops = 2 * op.weight.size
    return slots.stage([node.name], schedule, result.grid, data, flops)


def _given(tensor: Tensor | None) -> Tensor:
    assert tensor, "the graph lets only Cnn2Inputs read an optional input"
    return tensor


def _image(graph: Graph, name: str, stored: Mapping[str, Stored], slots: Slots) -> Image:
    """Return an input of a CNN2 layer. Colour and depth that were not gathered are read where they lie."""
    node = next(each for each in graph.nodes if each.name == name)
    lacks_depth = isinstance(node.op, Cnn2Inputs) and node.inputs[1] not in stored
    names = [name] if name in stored else [each for each in node.inputs if each in stored]
    return Image(tuple(slots.bind(stored[each]) for each in names), 3 if lacks_depth else 4)


def _without_repeats(weight: Floats, images: list[Image]) -> tuple[Floats, list[Image]]:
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
