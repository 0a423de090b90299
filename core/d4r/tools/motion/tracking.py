"""Finds where the corners of one picture lay in the picture before, to a fraction of a pixel.

Places and displacements are N×2 arrays of x and y, in pixels, with centres at whole numbers.
"""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

Array = NDArray[Any]

RADIUS = 5
"""A patch reaches this far from its centre."""
_MARGIN = 12
_CELLS = 240
_SMALLEST_CELL = 6
_COARSEST_SIDE = 24
_FAINTEST_SLOPE = 0.002
"""In the logarithm of brightness, for each pixel. Half floats and 8-bit textures have steps near this."""
_NOISE_SLOPE = 0.025
"""The mean square slope that white noise of variance 1 leaves after `_blurred`."""
_WORST_MISMATCH = 0.2
_PIXELS_OF_A_GRAIN = 12
"""Blurring makes about this many pixels share their noise."""


class Matches(NamedTuple):
    is_found: Array
    """For each place. The other arrays have rows only for those that were."""
    displacements: Array
    """They lead from the places to the picture before."""
    covariances: Array
    """2×2: how uncertain each displacement is."""


def _blurred(image: Array) -> Array:
    rows = np.pad(image, 2, "edge")
    rows = rows[:-4] + rows[4:] + 4 * (rows[1:-3] + rows[3:-1]) + 6 * rows[2:-2]
    both: Array = rows[:, :-4] + rows[:, 4:] + 4 * (rows[:, 1:-3] + rows[:, 3:-1]) + 6 * rows[:, 2:-2]
    return both / 256


class _Plane:
    """An image to cut patches from. Beyond its edges, they repeat."""

    def __init__(self, image: Array) -> None:
        self._padded = np.pad(image, _MARGIN, "edge")

    def cut(self, places: Array, radius: int) -> Array:
        """Return the squares round places that are whole numbers."""
        windows = sliding_window_view(self._padded, (2 * radius + 1,) * 2)
        x, y = (places + _MARGIN - radius).clip(0, np.subtract(windows.shape[1::-1], 1)).astype(int).T
        squares: Array = windows[y, x]
        return squares

    def sample(self, places: Array) -> Array:
        """Return the patches round any places, less their means."""
        whole = np.floor(places)
        across, down = (places - whole).astype(np.float32).T[..., None, None]
        squares = self.cut(whole, RADIUS + 1)[:, 1:, 1:]
        rows = squares[:, :-1] + down * (squares[:, 1:] - squares[:, :-1])
        return _centred(rows[..., :-1] + across * (rows[..., 1:] - rows[..., :-1]))


class Picture:
    """The logarithm of a frame's brightness, in which exposure is an offset and highlights do not rule."""

    def __init__(self, brightness: Array) -> None:
        self._brightness = brightness
        self.size = brightness.shape[::-1]
        few = brightness[:: max(1, len(brightness) // 64), :: max(1, len(brightness) // 64)]
        level = np.quantile(few[few > 0], 0.75) if few.any() else 1
        image = np.log(brightness + np.float32(max(0.2 * level, 1e-30)))
        self.sharp = _Plane(image)
        self.levels = [_Plane(image := _blurred(image))]
        """Blurred, each half as large as the one before."""
        while min(image.shape) >= 2 * _COARSEST_SIDE:
            self.levels.append(_Plane(image := _blurred(image[::2, ::2])))

    @classmethod
    def of(cls, colour: Array) -> "Picture":
        red, green, blue = (colour[..., at].astype(np.float32) for at in range(3))
        with np.errstate(invalid="ignore"):
            brightness = red / 4 + green / 2 + blue / 4
        return cls(np.where(np.isfinite(brightness), brightness, 0).clip(0, 1e30))

    @cached_property
    def halved(self) -> "Picture":
        """The means of 2×2 pixels, which have half the noise."""
        width, height = (side // 2 * 2 for side in self.size)
        rows = self._brightness[0:height:2] + self._brightness[1:height:2]
        return Picture((rows[:, 0:width:2] + rows[:, 1:width:2]) / 4)


def _centred(patches: Array) -> Array:
    centred: Array = patches - patches.mean((-2, -1), keepdims=True)
    return centred


def _slopes(picture: Picture, places: Array) -> tuple[Array, Array]:
    """Return each patch's slopes along x and y, as N×2×pixels, and their mean products, as N×2×2."""
    squares = picture.levels[0].cut(places, RADIUS + 1)
    steps = squares[:, 1:-1, 2:] - squares[:, 1:-1, :-2], squares[:, 2:, 1:-1] - squares[:, :-2, 1:-1]
    # An even slope moves like a change of exposure, so it tells nothing.
    slopes = _centred(np.stack(steps, 1) / 2).reshape(len(places), 2, (2 * RADIUS + 1) ** 2)
    return slopes, slopes @ slopes.swapaxes(1, 2) / slopes.shape[2]


def find_corners(picture: Picture) -> Array:
    """Return the best corner of each cell of a grid, if it stands well above the noise.

    Noise is no corner: with a fixed seed it stays on the screen while the scene moves.
    """
    spans = np.subtract(picture.size, 2 * RADIUS + 2)
    cell = max(_SMALLEST_CELL, int(np.sqrt(spans.prod() / _CELLS)))
    counts, tries = np.maximum(spans // cell, 1), min(6, cell // 3)
    x, y = (
        RADIUS + 1 + np.arange(count * tries).reshape(count, tries) * span // (count * tries)
        for count, span in zip(counts, spans, strict=True)
    )
    places = np.stack(np.broadcast_arrays(x[None, :, None], y[:, None, :, None]), -1).reshape(-1, 2)
    (xx, xy), (_, yy) = _slopes(picture, places)[1].transpose(1, 2, 0)
    weak = (xx + yy) / 2 - np.hypot((xx - yy) / 2, xy)
    grain = np.abs(np.diff(np.diff(picture.sharp.cut(places, RADIUS), axis=1), axis=2))
    # Edges touch few pixels, so this quantile sees only noise. It is 2.07 deviations of white noise.
    noise = (np.sort(grain.reshape(len(places), -1))[:, grain[0].size * 7 // 10] / 2.07) ** 2
    # This sees lone pixels too: fireflies, and things so thin that they blink as the samples pass them.
    specks = np.square(grain).mean((1, 2)) / 4
    least = np.maximum(
        _NOISE_SLOPE * np.maximum(5 * noise, 2 * specks), np.maximum(_FAINTEST_SLOPE**2, 0.08 * (xx + yy))
    )
    merit = (weak / least).reshape(-1, tries**2)
    best = places.reshape(-1, tries**2, 2)[np.arange(len(merit)), merit.argmax(1)]
    corners: Array = best[merit.max(1) > 1]
    return corners


def _search(now: Picture, before: Picture, places: Array) -> Array:
    """Try whole steps, from the coarsest level to the finest."""
    found, reach, radius = np.zeros_like(places), 5, 3
    for level in reversed(range(len(now.levels))):
        at = places >> level
        patches = _centred(now.levels[level].cut(at, radius))
        field = _centred(before.levels[level].cut(at + 2 * found, radius + reach))
        windows = sliding_window_view(field, patches.shape[1:], (1, 2)).reshape(len(at), -1, patches[0].size)
        costs = np.einsum("nwp,nwp->nw", windows, windows) - windows.sum(2) ** 2 / windows.shape[2]
        costs -= 2 * (windows @ patches.reshape(len(at), -1, 1))[..., 0]
        down, across = np.divmod(costs.argmin(1), 2 * reach + 1)
        found, reach = 2 * found + np.stack([across, down], 1) - reach, 2
    return found


def track(now: Picture, before: Picture, places: Array, guesses: Array) -> Matches:
    """A match near a place's guess is kept unless another is clearly better, as patterns may repeat."""
    if not len(places):
        return Matches(np.zeros(0, bool), guesses, np.zeros((0, 2, 2)))
    patches = _centred(now.levels[0].cut(places, RADIUS))
    slopes, products = _slopes(now, places)
    inverses = np.linalg.inv(products)
    steering = inverses @ slopes / slopes.shape[2]

    def settle(start: Array) -> tuple[Array, Array]:
        """Take Lucas and Kanade's steps. Returns where they end, and the mean square error there."""
        at = places + start.astype(float)
        for _ in range(5):
            errors = (before.levels[0].sample(at) - patches).reshape(len(at), -1, 1)
            at -= (step := (steering @ errors)[..., 0].clip(-1, 1))
        is_inside = ((at >= RADIUS - 1) & (at <= np.subtract(before.size, RADIUS))).all(1)
        is_settled = np.abs(step).max(1) < 0.1
        return at - places, np.where(is_inside & is_settled, np.square(errors).mean((1, 2)), np.inf)

    contrast = patches.var((1, 2))
    found, errors = settle(guesses)

    def try_from(start: Array) -> None:
        other, other_errors = settle(start)
        is_better = 2 * other_errors + 0.01 * contrast < errors
        found[is_better], errors[is_better] = other[is_better], other_errors[is_better]

    try_from(np.zeros_like(guesses))
    try_from(_search(now, before, places))
    if (is_good := errors < _WORST_MISMATCH * contrast).any():
        try_from(np.median(found[is_good], 0))
    is_good = errors < _WORST_MISMATCH * contrast
    is_good[is_good] = _has_company(places[is_good], found[is_good])
    covariances = inverses[is_good] * errors[is_good, None, None] * _PIXELS_OF_A_GRAIN / slopes.shape[2]
    return Matches(is_good, found[is_good], covariances)


def _has_company(places: Array, displacements: Array) -> Array:
    """A true match moves as some others do whose patches do not overlap its own. A chance one does not."""
    apart = np.abs(places[:, None] - places).max(2, initial=0)
    differences = np.abs(displacements[:, None] - displacements).max(2, initial=0)
    is_alike = (apart > 2 * RADIUS) & (differences < 0.75 + 0.02 * np.abs(displacements).max(1, initial=0))
    has_company: Array = is_alike.sum(1) >= 2
    return has_company
