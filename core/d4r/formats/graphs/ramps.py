"""Arrays that a file works out from coordinates and sizes alone, such as the grid that it samples at.

As with lengths, nothing is matched. The array is worked out for a few small pictures, and each channel
is fitted to the forms that coordinates take: in pixels, or divided by the length or by the last place.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import product

import numpy as np

from d4r.errors import InputError
from d4r.formats.graphs.infer_lengths import Trial
from d4r.formats.graphs.layouts import Layouts
from d4r.formats.graphs.views import Array, View, X, Y, counted
from d4r.graph import Coordinates

_MOST_CHANNELS = 512
_STEPS = ((0, 3), (5, 0), (1, 8), (12, 2), (7, 14))
_TOLERANCE = 2e-5
_DIVISORS = (None, 0, 1)
"""A form has no divisor, or the length less this."""


def as_ramp(views: Layouts, at: Callable[[Trial], Array], like: View) -> View | None:
    """Return a view of an array that will be broadcast with `like`, or None if it is a plain constant."""
    sizing, step = views.sizing, views.net.multiple
    base = math.lcm(16, step)
    trials = [sizing.declared] if sizing.declared else [(base + y * step, base + x * step) for y, x in _STEPS]
    if not any(map(like.is_spatial, range(like.rank))) and like.rank <= 4:
        like = views.view(views.net.input, "1cyx")
    axes = [like.dimensions.index((each,)) - like.rank for each in (Y, X) if (each,) in like.dimensions]
    arrays = []
    with suppress(InputError):
        arrays = [np.array(at(trial), np.float64, ndmin=like.rank) for trial in trials]
    if len(axes) < 2 or not arrays:
        return None
    if all(np.array_equal(each, arrays[0]) for each in arrays) and not any(
        np.diff(arrays[0], axis=each).any() for each in axes
    ):
        return None
    planes = [np.moveaxis(each, axes, (0, 1)) for each in arrays]
    sizes = [[sizing.length(like.tensor, axis, trial) for axis in (0, 1)] for trial in trials]
    counts = planes[0].shape[2:]
    if math.prod(counts) > _MOST_CHANNELS or any(
        plane.shape[2:] != counts
        or any(own not in (1, its) for own, its in zip(plane.shape, size, strict=False))
        for plane, size in zip(planes, sizes, strict=True)
    ):
        return None
    if not (terms := _fitted(planes, sizes)):
        return None
    dimensions = list(map(counted, counts))
    for axis, digit in sorted(zip(axes, (Y, X), strict=True)):
        dimensions.insert(axis + arrays[0].ndim, (digit,))
    return View(_built(views, like.tensor, terms), tuple(dimensions))


def _fitted(planes: Sequence[Array], sizes: Sequence[Sequence[int]]) -> dict[tuple[int, int | None], Array]:
    """For each axis and divisor that is used, return the three factors of each channel. See `_built`."""
    wanted = np.concatenate(
        [
            np.broadcast_to(plane, (*size, *plane.shape[2:])).reshape(math.prod(size), -1)
            for plane, size in zip(planes, sizes, strict=True)
        ]
    )
    if not np.isfinite(wanted).all():
        return {}
    terms, is_open = {}, np.ones(wanted.shape[1], bool)
    for divisor, axis in product(_DIVISORS[: 1 if len(sizes) == 1 else None], (0, 1)):
        place = np.concatenate([np.indices(size)[axis].ravel() for size in sizes])
        length = np.concatenate([np.full(math.prod(size), size[axis]) for size in sizes])
        share = 1 / np.maximum(length - (divisor or 0), 1)
        columns = (place, length * (len(sizes) > 1)) if divisor is None else (place * share, share)
        basis = np.stack([*columns, np.ones(len(place))], axis=1)
        factors = np.linalg.lstsq(basis, wanted)[0]
        # A single size may be large and its numbers in f16, but it leaves no doubt of the form.
        tolerance = _TOLERANCE * (100 if len(sizes) == 1 else 1) * np.abs(wanted).max(0)
        if (fits := is_open & (np.abs(basis @ factors - wanted).max(0) <= tolerance)).any():
            terms[axis, divisor] = np.where(fits, _tidied(factors), 0)
            is_open &= ~fits
    return {} if is_open.any() else terms


def _tidied(factors: Array) -> Array:
    """A factor's least error would grow with the picture, and most are meant as halves or quarters."""
    nearest = np.round(factors * 4) / 4
    return np.where(np.abs(factors - nearest) < 1e-5, nearest, factors)


def _built(views: Layouts, grid: str, terms: dict[tuple[int, int | None], Array]) -> str:
    """With t for the place and n for the length, a form is a·t + b·n + c, or (a·t + b) / divisor + c."""
    net, total = views.net, None
    for (axis, divisor), (by_place, by_length, constant) in terms.items():
        # Each use has coordinates of its own, so that they need not be stored.
        place, length = (
            net.pick(net.add(Coordinates(), grid), [first - axis] * len(constant)) for first in (1, 3)
        )
        term = net.affine(place, by_place, 0 if divisor is None else by_length)
        if divisor is not None:
            term = net.apply("div", term, net.clip(net.affine(length, 1, -divisor), 1, None))
        elif by_length.any():
            term = net.apply("add", term, net.affine(length, by_length, 0))
        total = net.apply("add", total, term) if total else term
    assert total
    return net.affine(total, 1, sum(each[2] for each in terms.values()))
