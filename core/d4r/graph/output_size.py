"""The size that a picture's result is to have."""

import math
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, NamedTuple

from d4r.errors import InputError
from d4r.graph.graph import Graph
from d4r.graph.preset_k import is_preset_k
from d4r.graph.shapes import Size

MAX_OUTPUT_PIXELS = 1 << 30
SMALLEST_RENDER, LARGEST_OUTPUT = 64, 16384
"""The limits on each side of M's and L's frames, in pixels."""


class FrameRules(NamedTuple):
    """The sizes that a temporal model takes, for each side in pixels."""

    smallest_render: int = SMALLEST_RENDER
    smallest_output: int = SMALLEST_RENDER
    largest_output: int = LARGEST_OUTPUT
    is_k: bool = False
    """K's output may be odd, its history outlives a change of render size, and it has more settings."""


M_RULES, K_RULES = FrameRules(), FrameRules(1, 256, 8192, is_k=True)


def frame_rules(graph: Graph) -> FrameRules:
    return K_RULES if is_preset_k(graph) else M_RULES


def check_output_size(width: int, height: int, scale: int = 1) -> None:
    if width * height * scale**2 > MAX_OUTPUT_PIXELS:
        size = f"{width * scale}×{height * scale}"
        raise InputError(f"the result would be {size}; the limit is {MAX_OUTPUT_PIXELS} pixels")


@dataclass(frozen=True)
class Sizing:
    """A `scale`, or a `size` of which one side may be left to follow the other, or else the model's `own`."""

    own: int
    scale: float | None = None
    size: Any = None

    def __post_init__(self) -> None:
        scale: object = self.scale
        if scale is not None and not (isinstance(scale, Real) and 0 < float(scale) <= MAX_OUTPUT_PIXELS):
            raise InputError(f"the scale must be a positive number, not {scale!r:.40}")
        if self.size is None:
            return
        if scale is not None:
            raise InputError("give a scale or a size for the result, not both")
        sides = self.size if isinstance(self.size, tuple | list) and len(self.size) == 2 else ()
        given = [each for each in sides if each is not None]
        if not given or not all(
            isinstance(each, Integral) and 0 < int(each) <= MAX_OUTPUT_PIXELS for each in given
        ):
            raise InputError(
                f"the result's size must be a width and a height in pixels, not {self.size!r:.60}"
            )

    def of(self, width: int, height: int) -> Size:
        across, down = self.size or (None, None)
        factor = across / width if across else down / height if down else self.scale or self.own
        size = (
            int(across or max(1, math.floor(width * factor + 0.5))),
            int(down or max(1, math.floor(height * factor + 0.5))),
        )
        check_output_size(*size)
        return size
