"""What the temporal upscaler is compared with: Lanczos, and a hand-written temporal upsampler.

Both know the jitter. They take colours that are tone-mapped to 0..1, so that highlights do not ring.
"""

from dataclasses import dataclass

import numpy as np

_YCOCG = np.array([[1, 2, 1], [2, 0, -2], [-1, 2, -1]]).T / 4
_AROUND = [(across, down) for down in (-1, 0, 1) for across in (-1, 0, 1)]


def _texels(image: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return image[y.clip(0, image.shape[0] - 1).astype(int), x.clip(0, image.shape[1] - 1).astype(int)]


def _lanczos_at(image: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Places are in pixels, with centres at halves."""

    def taps(place: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        indices = np.floor(place - 0.5) + np.arange(-2, 4)[:, None, None]
        weights = np.sinc(distance := indices + 0.5 - place) * np.sinc(distance / 3)
        return list(zip(indices, (weights / weights.sum(0))[..., None], strict=True))

    columns = taps(x)
    return sum(tall * sum(wide * _texels(image, i, k) for i, wide in columns) for k, tall in taps(y))


def _places(colour: np.ndarray, jitter: tuple[float, float], size: tuple[int, int]) -> list[np.ndarray]:
    """Where the output's pixels lie in the render."""
    axes = zip(size, colour.shape[1::-1], jitter, strict=True)
    return np.meshgrid(*((np.arange(new) + 0.5) * old / new + shift for new, old, shift in axes))


def lanczos(colour: np.ndarray, jitter: tuple[float, float], size: tuple[int, int]) -> np.ndarray:
    return _lanczos_at(colour, *_places(colour, jitter, size)).clip(0, 1)


@dataclass
class TemporalUpsampler:
    """Accumulates samples by their nearness, in a history that is reprojected and clamped to its neighbours.

    The defaults scored best in a search on other seeds of the benchmark's scenes.
    """

    size: tuple[int, int]
    width: float = 0.45
    """The filter's deviation, in output pixels."""
    memory: float = 1.6
    """The history's greatest weight."""
    slack: float = 0.1
    """How far the history may lie outside the neighbours' range, as a share of it."""
    colour_doubt: float = 30
    motion_doubt: float = 1
    """How fast the history loses weight where it was clamped, and where the motion has changed."""
    fill: float = 0.2
    """The weight of the spatial result, which fills the gaps between samples where there is no history."""
    _history: np.ndarray | None = None
    """Colour, weight and motion."""

    def run(
        self, colour: np.ndarray, motion: np.ndarray, depth: np.ndarray, jitter: tuple[float, float]
    ) -> np.ndarray:
        (x, y), ratio = _places(colour, jitter, self.size), np.divide(self.size, colour.shape[1::-1])
        columns, rows = (
            np.floor(each) + np.array(_AROUND)[:, at, None, None] for at, each in enumerate((x, y))
        )
        colour = colour @ _YCOCG
        samples, nearest = _texels(colour, columns, rows), _texels(depth, columns, rows).argmax(0)[None]
        squares = ((columns + 0.5 - x) * ratio[0]) ** 2 + ((rows + 0.5 - y) * ratio[1]) ** 2
        weights = np.exp(-squares / (2 * self.width**2))[..., None]
        lowest, highest = samples.min(0), samples.max(0)
        total = weights.sum(0) + self.fill
        summed = (weights * samples).sum(0) + self.fill * _lanczos_at(colour, x, y).clip(lowest, highest)
        moved = ratio * _texels(
            motion, *(np.take_along_axis(each, nearest, 0)[0] for each in (columns, rows))
        )
        if self._history is not None:
            before = np.dstack(np.meshgrid(*map(np.arange, self.size))) + 0.5 + moved
            old = _lanczos_at(self._history[..., :3], before[..., 0], before[..., 1])
            weight, old_motion = np.split(
                _texels(self._history[..., 3:], before[..., 0], before[..., 1]), [1], 2
            )
            margin = self.slack * (highest - lowest)
            clamped = old.clip(lowest - margin, highest + margin)
            changes = np.dstack(
                [self.colour_doubt * (clamped - old), self.motion_doubt * (moved - old_motion)]
            )
            is_inside = ((before >= 0) & (before <= self.size)).all(2, keepdims=True)
            trust = weight.clip(0, self.memory) * is_inside / (1 + np.abs(changes).max(2, keepdims=True))
            summed, total = summed + trust * clamped, total + trust
        self._history = np.dstack([summed / total, total, moved])
        return (summed / total @ np.linalg.inv(_YCOCG)).clip(0, 1)
