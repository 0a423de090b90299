"""Generated pictures that bring out what f16 does to a network. Hard edges hurt far more than photographs."""

import math
from dataclasses import replace

import numpy as np

from d4r import reference
from d4r.graph import Conv, Graph
from d4r.graph.ops import Floats
from d4r.metrics import psnr
from d4r.plan.fusion import fuse

_SIZE = 48
_BEST_PSNR = 100.0


def probes(channels: int) -> dict[str, Floats]:
    random = np.random.default_rng(0)
    y, x = np.mgrid[:_SIZE, :_SIZE]

    # Cells of 4×6 pixels, each with a 3×5 glyph in a saturated colour, on white.
    inks = random.integers(0, 2, (_SIZE // 6, _SIZE // 4, channels))[y // 6, x // 4]
    is_glyph = (random.random((_SIZE, _SIZE)) < 0.55) & (x % 4 < 3) & (y % 6 < 5)
    text = np.where(is_glyph[..., None], inks, 1)

    is_line = (np.hypot(x - 20, y - 26) % 9 < 1) | ((2 * x + y) % 23 < 2)
    lines = np.repeat(~is_line[..., None], channels, axis=2)

    noise = random.random((_SIZE, _SIZE, channels))
    return {
        name: each.astype(np.float32)
        for name, each in (("text", text), ("line art", lines), ("noise", noise))
    }


def natural_picture(channels: int, width: int = 96, height: int = 64) -> Floats:
    """Stands in for a photograph: noise that falls off with frequency as theirs does, in related colours."""
    random = np.random.default_rng(0)
    noise = random.normal(size=(height, width, 1)) + 0.4 * random.normal(size=(height, width, channels))
    frequency = np.hypot(*np.meshgrid(np.fft.fftfreq(width), np.fft.fftfreq(height)))[..., None]
    shaped = np.fft.ifft2(np.fft.fft2(noise, axes=(0, 1)) / (frequency + 0.02) ** 1.5, axes=(0, 1)).real
    picture: Floats = (0.5 + 0.18 * (shaped - shaped.mean()) / shaped.std()).clip(0, 1).astype(np.float32)
    return picture


def _to_half(values: Floats) -> Floats:
    with np.errstate(over="ignore"):
        return values.astype(np.float16).astype(np.float32)


def worst_f16_psnr(graph: Graph) -> float:
    """The reference against itself with weights and stored tensors rounded to f16, from 0 to 100 dB.

    It needs no GPU, so a package records the same figure wherever it is made.
    """
    weights = {node.name: _to_half(node.op.weight) for node in graph.nodes if isinstance(node.op, Conv)}
    if not all(np.isfinite(weight).all() for weight in weights.values()):
        return 0.0
    rounded = Graph(
        replace(node, op=replace(node.op, weight=weights[node.name])) if isinstance(node.op, Conv) else node
        for node in graph.nodes
    )
    stored = {part.root for part in fuse(graph) if not part.is_last}

    def store(name: str, values: Floats) -> Floats:
        return _to_half(values) if name in stored else values

    scores = [
        psnr(
            reference.evaluate(graph, probe).clip(0, 1),
            reference.evaluate(rounded, _to_half(probe), store).clip(0, 1),
        )
        for probe in probes(graph.input_channels).values()
    ]
    return 0.0 if any(map(math.isnan, scores)) else round(min(*scores, _BEST_PSNR), 1)
