"""Compact (SRVGGNetCompact): convolutions with PReLU, a pixel shuffle, and the input added back."""

import math
from collections.abc import Mapping

from d4r.errors import InputError
from d4r.graph import Conv, Elementwise, GraphBuilder, PixelShuffle, Resize
from d4r.graph.ops import Floats
from d4r.model import Model

NAME = "Compact"


def _names(convolutions: int) -> set[str]:
    """`body.0`, `body.2`, ... are convolutions, and each odd index between them is a PReLU."""
    last = 2 * (convolutions - 1)
    return {f"body.{at}.weight" for at in range(last + 1)} | {
        f"body.{at}.bias" for at in range(0, last + 1, 2)
    }


def build(weights: Mapping[str, Floats]) -> Model | None:
    """The model for these weights, or None if they are another architecture's."""
    convolutions = sum(name.endswith(".bias") for name in weights)
    if convolutions < 2 or weights.keys() != _names(convolutions):
        return None
    last = 2 * (convolutions - 1)
    if any(weights[f"body.{at}.weight"].ndim != (1 if at % 2 else 4) for at in range(last + 1)):
        return None

    channels, outputs = weights["body.0.weight"].shape[1], len(weights[f"body.{last}.weight"])
    scale = math.isqrt(outputs // max(channels, 1))
    if outputs != channels * scale**2:
        raise InputError(
            f"it looks like {NAME}, but {outputs} outputs are no enlargement of {channels} channels"
        )
    builder = GraphBuilder(channels)
    features = builder.input
    for at in range(last + 1):
        name = f"body.{at}"
        weight = weights[f"{name}.weight"]
        op = Elementwise("prelu", weight) if at % 2 else Conv(weight, weights[f"{name}.bias"])
        features = builder.add(op, features, name=name)
    detail = builder.add(PixelShuffle(scale), features, name="shuffle")
    base = builder.add(Resize(scale, "nearest"), builder.input, name="base")
    builder.add(Elementwise("add"), detail, base, name="output")
    return Model(name=NAME, architecture=NAME, graph=builder.build())
