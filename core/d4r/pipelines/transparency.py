"""A video frame's alpha on its way through the engine, by the rules that hold for pictures."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from d4r.engine.frames import Frame
from d4r.media.alpha import confine, ranges, replace_hidden, sharpen
from d4r.pipelines.picture import RunContext


def _requantised(plane: NDArray[Any], bits: int, wanted: int) -> NDArray[Any]:
    if bits == wanted:
        return plane
    scaled = np.rint(plane * np.float32((2**wanted - 1) / (2**bits - 1))).clip(max=2**wanted - 1)
    return np.asarray(scaled, np.uint8 if wanted == 8 else np.uint16)


class Transparency:
    """Making one changes the colour `planes` under clear pixels. They go into the engine with `masks`."""

    def __init__(
        self, context: RunContext, planes: Sequence[NDArray[Any]], alpha: NDArray[Any], bits: int
    ) -> None:
        self._context, self._bits = context, 8 if bits == 8 else 16
        self._alpha = alpha = _requantised(alpha, bits, self._bits)[..., None].copy()
        for plane in planes:
            down, across = (-(-whole // own) for whole, own in zip(alpha.shape, plane.shape, strict=False))
            replace_hidden(plane[..., None], alpha[::down, ::across])
        self._is_sharpened = context.sharpens_alpha and alpha.min() < alpha.max()
        self.masks = [alpha, *(ranges(alpha) if self._is_sharpened and context.moves_pixels else ())]
        self.frames: list[Frame] = []

    def prepare(self, values: Mapping[str, Any], size: tuple[int, int]) -> list[Frame]:
        """Return what else the engine must run for a result of that size."""
        context, (height, width, _) = self._context, self._alpha.shape
        if self._is_sharpened and context.engine.sizing.of(width, height) == size:
            self.frames = [context.engine.prepare(self._alpha, values, is_alpha=context.has_effects)]
        return self.frames

    def result(self, colour: Frame, bits: int) -> NDArray[Any]:
        smooth, *limits = colour.masks()[-len(self.masks) :]
        for sharp in (each.result()[..., :1] for each in self.frames):
            if limits:
                confine(smooth, sharp, *limits)
            else:
                sharpen(smooth, sharp, self._alpha)
        return _requantised(smooth[..., 0], self._bits, bits)
