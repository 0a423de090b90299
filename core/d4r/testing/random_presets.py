"""Temporal models and layers with seeded weights, and frames to feed them. They make no useful picture."""

import math
from typing import Any

import ml_dtypes
import numpy as np

from d4r.graph import TokenExpand, TokenMerge, WindowLayer
from d4r.graph.ops import Floats
from d4r.graph.tokens import HEAD_WIDTH, WINDOW_TOKENS
from d4r.networks.temporal import KINDS, L_INPUT, L_OUTPUT, LAYERS, M_CONSTANTS, Constants, Preset


def random_fp8(random: np.random.Generator, deviation: float, *shape: int) -> Floats:
    values: Floats = random.normal(0, deviation, shape).astype(ml_dtypes.float8_e4m3fn).astype(np.float32)
    return values


def _halves(random: np.random.Generator, mean: float, deviation: float, *shape: int) -> Floats:
    return random.normal(mean, deviation, shape).astype(np.float16).astype(np.float32)


def _product(
    random: np.random.Generator, inputs: int, outputs: int, gain: float = 1
) -> tuple[Floats, Floats]:
    return random_fp8(random, gain / math.sqrt(inputs), inputs, outputs), _halves(random, 0, 0.2, outputs)


def random_layer(kind: str, shift_x: int = 0, shift_y: int = 0, seed: int = 0) -> WindowLayer:
    """Activations stay near 1, and some scores and merged values reach their clamps."""
    random, shape = np.random.default_rng(seed), KINDS[kind]
    channels, attended = shape.channels, HEAD_WIDTH * shape.heads
    products = {
        "projection": _product(random, attended, channels, 0.5),
        "hidden": _product(random, channels, 4 * channels),
        "output": _product(random, 4 * channels, channels, 0.5),
    }
    if shape.merged:
        products["merge"] = _product(random, 4 * channels, shape.merged, 1.3)
    if shape.coarse:
        products["expand"] = _product(random, shape.coarse, 4 * channels, 0.5)
    if shape.embeds:
        weights, biases = zip(*(_product(random, channels, channels, 1.3) for _ in range(2)), strict=True)
        products["embed"] = (np.stack(weights), np.stack(biases))
    arrays: dict[str, Any] = {}
    for name, (weight, bias) in products.items():
        arrays |= {name: weight, f"{name}_bias": bias}
    for name in ("attention_gain", "mlp_gain"):  # The norm leaves a token one long.
        arrays[name] = _halves(random, math.sqrt(channels), 0.2 * math.sqrt(channels), channels)
    return WindowLayer(
        shift_x=shift_x,
        shift_y=shift_y,
        query=_product(random, channels, attended, 0.7)[0],
        value=_product(random, channels, attended)[0],
        score_bias=_halves(random, -4, 6, shape.heads, WINDOW_TOKENS, WINDOW_TOKENS),
        storage=shape.storage,
        **arrays,
    )


def random_preset(letter: str, *, hdr: bool = True, seed: int = 0) -> Preset:
    random = np.random.default_rng(seed)
    first, *layers, last = (
        random_layer(layer.kind, layer.shift, layer.shift, 100 * seed + place)
        for place, layer in enumerate((L_INPUT, *LAYERS, L_OUTPUT))
    )
    return Preset(
        hdr=hdr,
        dither=random.integers(0, 1 << 16, (8, 16, 16)).astype(np.float32),
        constants=M_CONSTANTS if letter == "M" else Constants(5.125, 0.078125, 8.0, 0.09375, 3.0),
        first=TokenMerge(*_product(random, 128, 64, 2)) if letter == "M" else first,
        layers=layers,
        last=TokenExpand(*_product(random, 64, 80, 0.5)) if letter == "M" else last,
    )
