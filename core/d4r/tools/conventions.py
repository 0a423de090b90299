"""Finds what a network's file does not say, by running it on a small picture whose enlargement is known."""

import json
import math
import zlib
from dataclasses import fields
from functools import cache
from typing import NamedTuple

import numpy as np

from d4r import reference
from d4r.device.cache import CacheEntry
from d4r.graph import Graph, GraphBuilder, Resize
from d4r.graph.ops import Floats
from d4r.model import Conventions
from d4r.networks.adapters import BASES
from d4r.networks.blocks import NOISE

_METHOD = "conventions 2"
"""Answers are cached under this name, so it must change with the way that they are found."""
_SIZE, _RIM = 16, 2
_MAX_FLOPS, _MAX_VALUES = 1e11, 1 << 26
"""A network that needs more even for so small a picture is taken as it is."""
_CHEAP_FLOPS = 2e9
"""A network that needs more is run a second time only if its first result is unlike the picture."""
_ALIKE, _BROKEN = 0.06, 0.15
"""These are RMS differences between the picture and its result, brought back to the picture's size."""
_FAINT = 0.01
"""An upscaler at work differs from plain enlargement by more than this."""
_SKILLED = 0.8
"""Only a trained upscaler that is run rightly leaves less than this share of bicubic's error."""
_LEAST_CORRELATION, _LEAST_STRENGTH = 0.4, 0.25
"""A residual has so much of the shape and the size of the detail that plain enlargement misses."""
_NOISES = (0.08, 0.03)
"""These are standard deviations of noise, for strong denoisers and for mild ones."""
_MOST_NOISE_LEFT = 0.6
"""A denoiser leaves less than this share of the noise."""
_MOST_EDGE_TAKEN = 0.7
"""This bounds the share that it takes of an edge, over that of noise. For linear filters it is near 1."""


class _Reading(NamedTuple):
    conventions: Conventions
    change: float
    """This is how far the result, reduced again, is from the picture."""
    error: float
    """This is how far the result is from the true enlargement."""


def find_conventions(graph: Graph, white: float | None = None, base: str | None = None) -> Conventions:
    """Return how to run a network. `white` and `base` are its range and residual, if the user gave them."""
    stated = Conventions(white or 1, white or 1, base or "none")
    if not _can_probe(graph):
        return stated
    entry = CacheEntry(_METHOD, repr((white, base)), _fingerprint(graph))
    if kept := entry.read():
        return Conventions(*json.loads(kept))
    with np.errstate(all="ignore"):
        found = _probe(graph, white, base) or stated._replace(resembles=False)
    entry.write(json.dumps(found).encode())
    return found


def _can_probe(graph: Graph) -> bool:
    return not (graph.is_temporal or graph.inputs[1:] or graph.value_names) and _is_affordable(graph)


def _is_affordable(graph: Graph) -> bool:
    shapes = [graph.shapes[node.name] for node in graph.nodes]
    areas = [math.prod(length.at(_SIZE) for length in shape.grid) for shape in shapes]
    return (
        graph.input_channels == graph.output_channels <= 4
        and sum(area * node.op.pixel_flops for area, node in zip(areas, graph.nodes, strict=True))
        < _MAX_FLOPS
        and max(area * shape.channels for area, shape in zip(areas, shapes, strict=True)) < _MAX_VALUES
    )


def _fingerprint(graph: Graph) -> str:
    """A checksum for each array is several times as fast as a digest of them all."""

    def brief(value: object) -> object:
        if isinstance(value, np.ndarray):
            return value.shape, zlib.crc32(np.ascontiguousarray(value).data)
        return value

    return repr(
        [
            (
                node.name,
                node.op.kind,
                node.inputs,
                [brief(getattr(node.op, each.name)) for each in fields(node.op)],
            )
            for node in graph.nodes
        ]
    )


def _scene(channels: int, scale: int) -> Floats:
    """Draw a bright disc on slopes of colour."""
    y, x = (np.mgrid[: _SIZE * scale, : _SIZE * scale][..., None] + 0.5) / (_SIZE * scale)
    phase = np.arange(channels)
    slopes = 0.3 + 0.05 * phase + 0.08 * np.sin(2 * x + phase) + 0.08 * y
    disc = 1 + np.tanh(3 * _SIZE * (0.26 - np.hypot(x - 0.48, y - 0.45)))
    return np.asarray(slopes + 0.175 * disc, np.float32)


def _reduced(picture: Floats) -> Floats:
    scale = len(picture) // _SIZE
    return np.asarray(picture.reshape(_SIZE, scale, _SIZE, scale, -1).mean(axis=(1, 3)))


def _inner(picture: Floats) -> Floats:
    rim = _RIM * len(picture) // _SIZE
    return picture[rim:-rim, rim:-rim]


def _rms(picture: Floats) -> float:
    value = float(np.sqrt(np.mean(np.square(_inner(picture)))))
    return value if math.isfinite(value) else math.inf


def _is_residual(result: Floats, detail: Floats) -> bool:
    """An edge detector's result is dark too, but it is not the missing detail."""
    product = float(np.mean(_inner(result * detail)))
    strength, missing = _rms(result), _rms(detail)
    return strength > _LEAST_STRENGTH * missing and product > _LEAST_CORRELATION * strength * missing


def _share(result: Floats, source: Floats) -> float:
    """Measure how much of a picture's finest detail is in a result."""
    around = [np.roll(source, (y, x), (0, 1)) for y in (-1, 0, 1) for x in (-1, 0, 1)]
    detail = _inner(source - np.mean(around, axis=0))
    return float(np.sum(_inner(result) * detail) / np.sum(detail * detail))


def _noise_sign(graph: Graph, white: float) -> int:
    """Return −1 if a network gives a picture's noise, 1 if it gives the noise's negative, and otherwise 0.

    A high-pass filter gives the noise too, but it cannot tell noise from edges.
    """
    disc = _scene(1, 1).repeat(graph.input_channels, axis=2) > 0.55
    clean = np.where(disc, np.float32(0.75), np.float32(0.25))

    def run(picture: Floats) -> Floats:
        return reference.evaluate(graph, picture * np.float32(white)) / np.float32(white)

    for level in _NOISES:
        noise = np.random.default_rng(0).normal(0, level, clean.shape).astype(np.float32)
        # Negating the noise parts the network's answer to it from its answer to the edge.
        first, second = run(clean + noise), run(clean - noise)
        on_noise, on_edge = (first - second) / np.float32(2), (first + second) / np.float32(2)
        taken = _share(on_noise, noise)
        sign = -1 if taken > 0 else 1
        is_removed = _rms(noise + sign * on_noise) < _MOST_NOISE_LEFT * _rms(noise)
        if is_removed and abs(_share(on_edge, clean)) < _MOST_EDGE_TAKEN * abs(taken):
            return sign
    return 0


def heeds_noise_level(graph: Graph) -> bool:
    """Tell whether a network removes noise when it is told of it, and leaves it when it is told of none."""
    clean, level = _scene(graph.input_channels, 1), _NOISES[0]
    noise = np.random.default_rng(0).normal(0, level, clean.shape).astype(np.float32)
    if not _is_affordable(graph) or graph.value_names != (NOISE,):
        return False

    def noise_left(told: float) -> float:
        """Negating the noise leaves out what the network does to the picture's edges."""
        first, second = (
            reference.evaluate(graph, clean + each, None, **{NOISE: told}) for each in (noise, -noise)
        )
        return _rms(first - second) / 2 if _rms(first - clean) < _BROKEN else math.nan

    return noise_left(255 * level) < _MOST_NOISE_LEFT * level < noise_left(0)


def _probe(graph: Graph, white: float | None, base: str | None) -> Conventions | None:
    """Return the reading under which the result resembles the picture, if there is one."""
    truth = _scene(graph.input_channels, graph.scale)
    picture = _reduced(truth)

    @cache
    def output(takes: float) -> Floats:
        return reference.evaluate(graph, picture * np.float32(takes))

    @cache
    def enlarged(mode: str) -> Floats:
        if mode == "none":
            return np.zeros_like(truth)
        net = GraphBuilder(graph.input_channels)
        return reference.evaluate(net.build(net.add(Resize(graph.scale, mode), net.input)), picture)

    def read(takes: float, gives: float) -> _Reading:
        result = output(takes) / np.float32(gives)
        mode = base or min(BASES, key=lambda each: _rms(result + enlarged(each) - truth))
        if not (
            base or (graph.scale > 1 and takes == gives and _is_residual(result, truth - enlarged(mode)))
        ):
            mode = "none"
        result = result + enlarged(mode)
        found = Conventions(takes, gives, mode, resembles=True)
        return _Reading(found, _rms(_reduced(result) - picture), _rms(result - truth))

    plain = read(white or 1, white or 1)
    skilled = _SKILLED * _rms(enlarged("bicubic") - truth)
    is_cheap = graph.scale > 1 and sum(map(graph.flops, graph.nodes)) * _SIZE**2 < _CHEAP_FLOPS
    if not white and plain.error >= skilled and (is_cheap or plain.change > _ALIKE):
        ranges = [(255, 255), *[(255, 1), (1, 255)] * (base in (None, "none"))]
        other = min((read(*each) for each in ranges), key=lambda each: each.error)
        if other.error < min(skilled, _SKILLED * plain.error):
            return other.conventions
        # A tint or a style that is added to the picture fades at 0..255, which is no sign of that range.
        effect = min(_rms(output(255) / np.float32(255) - enlarged(each)) for each in BASES[1:])
        fades = plain.change < 1 and effect < _FAINT
        if other.change < _ALIKE and plain.change > _BROKEN and not fades:
            return other.conventions
    if plain.change < _ALIKE:
        return plain.conventions
    if graph.scale == 1 and not base:
        for takes in [white] if white else [1, 255]:
            is_dark = _rms(output(takes) / np.float32(takes)) < _BROKEN
            if is_dark and (sign := _noise_sign(graph, takes)):
                # Noise is subtracted, which is to add an output whose white is negative.
                return Conventions(takes, sign * takes, "nearest", resembles=True)
    return None
