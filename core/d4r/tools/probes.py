"""Generated pictures and frames, to time and check engines with."""

from typing import Any

import numpy as np

from d4r.graph import Graph
from d4r.graph.ops import Floats


def natural_picture(channels: int, width: int = 96, height: int = 64) -> Floats:
    """Stand in for a photograph with noise that falls off with frequency, in related colours."""
    random = np.random.default_rng(0)
    noise = random.normal(size=(height, width, 1)) + 0.4 * random.normal(size=(height, width, channels))
    frequency = np.hypot(*np.meshgrid(np.fft.fftfreq(width), np.fft.fftfreq(height)))[..., None]
    shaped = np.fft.ifft2(np.fft.fft2(noise, axes=(0, 1)) / (frequency + 0.02) ** 1.5, axes=(0, 1)).real
    picture: Floats = (0.5 + 0.18 * (shaped - shaped.mean()) / shaped.std()).clip(0, 1).astype(np.float32)
    return picture


def companions(graph: Graph, width: int, height: int) -> dict[str, Any]:
    """Return what a model needs besides a picture of this size: any second picture, and every named value."""
    keywords: dict[str, Any] = dict.fromkeys(graph.value_names, 1.0) | graph.defaults
    for name in [] if graph.is_temporal else set(graph.inputs[1:]) - graph.optional:
        channels, scale = graph.shapes[name].channels, graph.shapes[name].scale
        keywords[name] = np.random.default_rng(1).integers(
            0, 256, (height * scale, width * scale, channels), np.uint8
        )
    return keywords


def rendered_frame(width: int, height: int, number: int) -> dict[str, Any]:
    """Return `Engine.run`'s keywords for a temporal model: discs that move before a backdrop that zooms.

    Nearly every pixel's motion differs from its neighbours', as under a moving camera.
    """
    jitter = ((0.7549 * number + 0.3) % 1 - 0.5, (0.5698 * number + 0.6) % 1 - 0.5)
    y, x = np.mgrid[:height, :width].astype(np.float32) + np.float32(0.5)
    x, y = x - jitter[0], y - jitter[1]
    motion = np.dstack([(width / 2 - x) * 0.01 + 1.3, (height / 2 - y) * 0.01 - 0.4])
    is_disc = np.hypot((x - 3.25 * number) % 56 - 28, (y + 1.5 * number) % 48 - 24) < 15
    motion[is_disc] = (-3.25, 1.5)
    u, v = x + number * motion[..., 0], y + number * motion[..., 1]
    waves = [np.sin(u * 0.31 + v * step * 0.13) * np.cos(v * 0.47 - u * step * 0.05) for step in (1, 2, 3)]
    light = np.exp2(2 * np.dstack(waves) - 2.5) * np.where(is_disc, 1.0, 0.4)[..., None]
    return {
        "color": np.dstack([light, 1 - 0.5 * is_disc]).astype(np.float16),
        "motion": motion.astype(np.float16),
        "depth": np.where(is_disc, 0.8, 0.1 + 0.2 * y / height + 0.01 * waves[0]).astype(np.float32),
        "jitter": jitter,
    }
