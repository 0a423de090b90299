"""Sampling at computed places."""

import numpy as np
from numpy.typing import NDArray

from d4r.graph import Warp
from d4r.graph.frame import Region
from d4r.graph.ops import Floats
from d4r.reference.geometry import keys

_CUBIC = -0.75
_FAR = 1e6
"""Places are held within so many pixels, so that they can become integers."""

_Reals = NDArray[np.float64]


def coordinates(source: Floats, region: Region) -> Floats:
    y, x = np.indices(source.shape[:2])
    planes = np.broadcast_arrays(x + region.origin[0], y + region.origin[1], *region.whole)
    return np.stack(planes, axis=2).astype(np.float32)


def warp(op: Warp, source: Floats, places: Floats) -> Floats:
    height, width, channels = source.shape
    result = np.zeros((*places.shape[:2], channels), np.float32)
    columns = _taps(op, _pixels(op, places[..., 0], width), width)
    for y, down in _taps(op, _pixels(op, places[..., 1].T, height).T, height):
        for x, across in columns:
            result += source[y, x] * (down * across).astype(np.float32)[..., None]
    return result


def _pixels(op: Warp, given: Floats, length: int) -> _Reals:
    """The axis that they lie along comes last."""
    places = given.astype(np.float64)
    if op.places == "offsets":
        own = (np.arange(given.shape[1]) + 0.5) * length / given.shape[1] - 0.5
        places = own + places.clip(-op.reach, op.reach)
    elif op.places != "pixels":
        places = ((places + 1) * (length - (op.places == "centres")) - (op.places == "edges")) / 2
    return np.asarray(places.clip(-_FAR, _FAR))


def _inside(op: Warp, places: _Reals, length: int) -> _Reals:
    if op.border == "mirror":
        start = 0 if op.places == "centres" else -0.5
        span = max(length - 1 - 2 * start, 1e-9)
        places = start + span - np.abs((places - start) % (2 * span) - span)
    return places if op.border == "constant" else places.clip(0, length - 1)


def _taps(op: Warp, places: _Reals, length: int) -> list[tuple[NDArray[np.intp], _Reals]]:
    if op.mode == "bicubic":
        wholes = [np.floor(places) + step for step in range(-1, 3)]
        taps = [(_inside(op, each, length), keys(np.abs(each - places), _CUBIC)) for each in wholes]
    elif op.mode == "bilinear":
        whole, rest = np.divmod(_inside(op, places, length), 1)
        taps = [(whole, 1 - rest), (whole + 1, rest)]
    else:
        taps = [(np.rint(_inside(op, places, length)), np.ones_like(places))]
    return [
        (np.rint(np.nan_to_num(at)).astype(np.intp).clip(0, length - 1), share * ((at >= 0) & (at < length)))
        for at, share in taps
    ]
