"""Transparency: a network must see straight colours, with nothing stray behind the clear pixels.

All of these but `ranges` change their first argument in place.
"""

from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from d4r.media.pictures.bitmap import bands, nearest
from d4r.reference import from_unit, to_unit

_CLEAR = 2.0**-12
"""A float alpha below this says too little about a premultiplied colour to divide by."""
_SPREAD = 8
"""Colours spread this many pixels. Networks make little of what lies beyond, where textures keep data."""
_CHUNK = 1 << 18
_NEIGHBOURS = [step for step in product((-1, 0, 1), repeat=2) if any(step)]


def _is_visible(alpha: NDArray[Any]) -> NDArray[np.bool_]:
    return np.asarray(alpha[..., 0] > (_CLEAR if alpha.dtype.kind == "f" else 0))


def unpremultiply(colour: NDArray[Any], alpha: NDArray[Any]) -> NDArray[Any] | None:
    """Divide by alpha. Return any light that clear pixels give off, as flames and flares do in a render."""
    is_visible = _is_visible(alpha)[..., None]
    glow = None
    if colour.dtype.kind == "f" and np.any(colour > _CLEAR, where=~is_visible):
        glow = np.where(is_visible, 0, colour)
    for rows in bands(colour):
        shares = np.where(is_visible[rows], to_unit(alpha[rows]), np.float32(1))
        colour[rows] = from_unit(np.divide(to_unit(colour[rows]), shares), colour.dtype)
    return glow


def premultiply(colour: NDArray[Any], alpha: NDArray[Any], background: Sequence[float] = (0,)) -> None:
    """Multiply the colour by its alpha. With a background, this flattens the picture."""
    for rows in bands(colour):
        share = to_unit(alpha[rows])
        mixed = to_unit(colour[rows]) * share + np.array(background, np.float32) * (1 - share)
        colour[rows] = from_unit(mixed, colour.dtype)


def replace_hidden(colour: NDArray[Any], alpha: NDArray[Any]) -> None:
    """Visible colours spread under the nearest clear pixels, ring by ring. The rest keep their own."""
    is_visible = _is_visible(alpha)
    if is_visible.all():
        return
    known = np.pad(is_visible, 1)
    for _ in range(_SPREAD):
        near = known[:-2] | known[1:-1] | known[2:]
        ring = np.flatnonzero((near[:, :-2] | near[:, 1:-1] | near[:, 2:]) > known[1:-1, 1:-1])
        chunks = [ring[first : first + _CHUNK] for first in range(0, len(ring), _CHUNK)]
        for chunk in chunks:
            _mean_of_neighbours(colour, known, *np.divmod(chunk, colour.shape[1]))
        for chunk in chunks:
            known[1:-1, 1:-1][np.divmod(chunk, colour.shape[1])] = True


def sharpen(smooth: NDArray[Any], sharp: NDArray[Any], source: NDArray[Any]) -> None:
    """Give interpolated alpha the edges that a network found, within the range of the source around them.

    So what was clear, opaque or even stays exactly so, whatever the network adds to a flat area.
    """
    confine(smooth, sharp, *ranges(source))


def ranges(source: NDArray[Any]) -> list[NDArray[Any]]:
    """Return the least and the most of each pixel and its neighbours."""
    (height, width), padded = source.shape[:2], np.pad(source, ((1, 1), (1, 1), (0, 0)), "edge")
    least, most = source.copy(), source.copy()
    for down, across in _NEIGHBOURS:
        near = padded[1 + down : 1 + down + height, 1 + across : 1 + across + width]
        np.minimum(least, near, out=least)
        np.maximum(most, near, out=most)
    return [least, most]


def confine(smooth: NDArray[Any], sharp: NDArray[Any], least: NDArray[Any], most: NDArray[Any]) -> None:
    """Sharpen within the given range, whose planes may have any size."""
    size = smooth.shape[1], smooth.shape[0]
    for rows in bands(smooth):
        low, high = nearest(least, size, rows), nearest(most, size, rows)
        smooth[rows] = sharp[rows].clip(np.minimum(low, smooth[rows]), np.maximum(high, smooth[rows]))


def _mean_of_neighbours(
    colour: NDArray[Any], known: NDArray[np.bool_], y: NDArray[Any], x: NDArray[Any]
) -> None:
    """`known` has a border of one pixel."""
    total, count = np.zeros((len(y), colour.shape[2]), np.float32), np.zeros((len(y), 1), np.float32)
    for down, across in _NEIGHBOURS:
        has = known[y + 1 + down, x + 1 + across]
        total[has] += colour[y[has] + down, x[has] + across]
        count[has] += 1
    colour[y, x] = np.rint(total / count) if colour.dtype.kind == "u" else total / count
