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

_METHOD = "conventions 1"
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
    if graph.is_temporal or graph.inputs[1:] or graph.value_names:
        return False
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
    return plain.conventions if plain.change < _ALIKE else None
