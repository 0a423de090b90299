"""Preset K's layers with seeded weights."""

import math
from typing import Any

import numpy as np

from d4r.graph import Graph, Input, Node, WideLayer
from d4r.graph.ops import Floats
from d4r.graph.tokens import HEAD_WIDTH
from d4r.graph.wide_layer import HEAD_COLUMNS, WIDE_TOKENS
from d4r.model import Model
from d4r.networks.preset_k_layers import KLayer


def random_k_layer(kind: KLayer, seed: int = 0, *, is_folded: bool = False) -> WideLayer:
    """Activations stay near 1, and some scores reach their clamp."""
    random, channels, attended = np.random.default_rng(seed), kind.channels, HEAD_WIDTH * kind.heads

    def halves(mean: float, deviation: float, *shape: int) -> Floats:
        return random.normal(mean, deviation, shape).astype(np.float16).astype(np.float32)

    shapes = {
        "projection": (attended, channels, 0.5),
        "hidden": (channels, 4 * channels, 1),
        "output": (4 * channels, channels, 0.5),
        "embed": (16 * kind.embeds, channels, 1.3),
        "expand": (kind.coarse, 4 * channels, 0.5),
        "merge": (4 * channels, kind.merged, 1),
        "head": (channels * kind.has_head, HEAD_COLUMNS, 1),
    }
    arrays: dict[str, Any] = {}
    for name, (inputs, outputs, gain) in shapes.items():
        if inputs and outputs:
            arrays[name] = halves(0, gain / math.sqrt(inputs), inputs, outputs)
            arrays[f"{name}_bias"] = halves(0, 0.2, outputs)
    # The norm leaves a token one long, which the gain or else the matrices make up for.
    length = math.sqrt(channels)
    for name in ("query", "key", "value"):
        arrays[name] = halves(0, 1 if is_folded else 1 / length, channels, attended)
    table = (0, 2) if kind.is_scored else (1 / WIDE_TOKENS, 0.07)
    return WideLayer(
        shifts=kind.shifts,
        is_scored=kind.is_scored,
        is_folded=is_folded,
        attention_gain=halves(length, 0.2 * length, channels),
        mlp_gain=halves(1, 0.2, channels),
        table=halves(*table, kind.heads, WIDE_TOKENS, WIDE_TOKENS),
        **arrays,
    )


def lone_k_layer(op: WideLayer) -> Model:
    """The layer alone, on the render grid. Its inputs are `tokens` and, for a decoder, `coarse`."""
    inputs = [] if op.expand is None else [Node("coarse", Input(len(op.expand), "render/2", "f16"))]
    inputs.append(Node("tokens", Input(op.channels if op.embed is None else 16, "render", "f16")))
    layer = Node("layer", op, tuple(node.name for node in inputs))
    return Model(name="layer", architecture="test", graph=Graph([*inputs, layer]))
