"""Padding, cropping and resizing."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from d4r.graph import Canvas, Length, Resize, Sizes
from d4r.graph.frame import Region
from d4r.graph.ops import Floats


def padded(
    source: Floats, lead: Sequence[int], trail: Sequence[int], border: Any, value: float = 0
) -> Floats:
    """Padding of less than 0 crops."""
    widths = [(max(before, 0), max(after, 0)) for before, after in zip(lead, trail, strict=True)]
    if any(map(any, widths)):
        constant: Any = {"constant_values": value} if border == "constant" else {}
        source = np.pad(source, [*widths, (0, 0)], border, **constant)
    crops = (
        slice(max(-before, 0), after if after < 0 else None)
        for before, after in zip(lead, trail, strict=True)
    )
    return source[tuple(crops)]


def _lengths(size: Sequence[Length], sizes: Sizes) -> list[int]:
    return [length.at(whole) for length, whole in zip(size, reversed(sizes.input), strict=True)]


def canvas(op: Canvas, source: Floats, sizes: Sizes) -> Floats:
    trail = np.add(op.origin, _lengths(op.size, sizes)) - source.shape[:2]
    return padded(source, [-start for start in op.origin], trail.tolist(), op.border, op.value)


def resize(op: Resize, source: Floats, sizes: Sizes, regions: Sequence[Region] = ()) -> Floats:
    """A tile gives the `regions` of the source and of the result, since the step may follow the whole."""
    lengths = (
        _lengths(op.size, sizes) if op.size else [length * (op.factor or 1) for length in source.shape[:2]]
    )
    for axis in (1, 0):
        (start, old), (first, new) = [(each.origin[1 - axis], each.whole[1 - axis]) for each in regions] or [
            (0, source.shape[axis]),
            (0, lengths[axis]),
        ]
        step = op.step[2 * axis : 2 * axis + 2] if op.step else (old, new)
        pixel = first + np.arange(lengths[axis])
        # Whole numbers are divided only once, so that a tie is exactly a tie.
        match op.alignment:
            case "centres":
                places = ((2 * pixel + 1) * step[0] - step[1]) / (2 * step[1])
            case "starts":
                places = pixel * step[0] / step[1]
            case _:
                places = pixel * (old - 1) / max(new - 1, 1)
        source = _sampled(op, source.swapaxes(0, axis), places, start, old - 1).swapaxes(0, axis)
    return source


def _sampled(op: Resize, source: Floats, places: NDArray[np.float64], start: int, last: int) -> Floats:
    """Sample along the first axis. The source is the part from `start` of a line that ends at `last`."""
    if op.mode == "nearest":
        nearest = {
            "down": np.floor(places),
            "up": np.ceil(places),
            "half_down": np.ceil(places - 0.5),
            "half_up": np.floor(places + 0.5),
        }[op.rounding]
        return np.asarray(source[(nearest.astype(int) - start).clip(0, len(source) - 1)])
    radius = 1 if op.mode == "bilinear" else 2
    taps = np.floor(places).astype(int)[:, None] + np.arange(1 - radius, 1 + radius)
    distances = np.abs(taps - places[:, None])
    weights = 1 - distances if op.mode == "bilinear" else keys(distances, op.cubic)
    if op.border == "skip":
        weights[(taps < 0) | (taps > last)] = 0
        weights /= weights.sum(axis=1, keepdims=True)
    elif op.border == "mirror":
        taps = np.where(taps < 0, -1 - taps, np.where(taps > last, 2 * last + 1 - taps, taps))
    return weighted(source, 0, taps - start, weights)


def weighted(source: Floats, axis: int, taps: NDArray[Any], weights: NDArray[Any]) -> Floats:
    """Each line along an axis is the weighted sum of those that its taps name. The edge repeats."""
    lines = source.swapaxes(0, axis)
    result = np.zeros((len(taps), *lines.shape[1:]), np.float32)
    for places, shares in zip(taps.clip(0, len(lines) - 1).T, weights.astype(np.float32).T, strict=True):
        result += lines[places] * shares[:, None, None]
    return result.swapaxes(0, axis)


def keys(distance: NDArray[np.float64], a: float) -> NDArray[np.float64]:
    near = (a + 2) * distance**3 - (a + 3) * distance**2 + 1
    return np.where(distance <= 1, near, a * (distance**3 - 5 * distance**2 + 8 * distance - 4))
