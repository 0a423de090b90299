"""A temporal model's frames: checks their values, counts them, and decides when history is void."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any

import numpy as np

from d4r.engine.k_settings import K_KEYWORDS, with_k_settings
from d4r.errors import InputError
from d4r.graph import FrameValues, Graph, Sizes
from d4r.graph.frame import Pair
from d4r.graph.ops import Floats
from d4r.graph.output_size import FrameRules
from d4r.graph.shapes import Size

_KEYWORDS = ("motion", "depth", "jitter", "reset", "motion_scale", "motion_offset", "depth_inverted")


def _checked_size(size: Any, rules: FrameRules) -> Size:
    lengths = list(size) if isinstance(size, tuple | list) else []
    if len(lengths) != 2 or not all(isinstance(each, int | np.integer) for each in lengths):
        raise InputError(f"output_size must be (width, height) in whole pixels, not {size!r:.60}")
    width, height = map(int, lengths)
    _, least, most, is_k = rules
    if (not is_k and (width % 2 or height % 2)) or not least <= min(lengths) <= max(lengths) <= most:
        limits = f"from {least} to {most} for preset K" if is_k else f"even, from {least} to {most}"
        raise InputError(f"the output's width and height must be {limits}, not {width}×{height}")
    return width, height


def _pair(values: Mapping[str, Any], name: str, default: float, limit: float) -> Pair:
    given = values.get(name, (default, default))
    numbers = list(given) if isinstance(given, tuple | list) or np.ndim(given) == 1 else []
    if len(numbers) != 2 or not all(
        isinstance(each, float | Real) and abs(float(each)) <= limit for each in numbers
    ):
        raise InputError(f"{name} must be two numbers (x, y) within ±{limit:g}, not {given!r:.60}")
    # As f32, like a renderer's. A jitter of 0.1 then no longer lies a rounding error from a texel's edge.
    return float(np.float32(numbers[0])), float(np.float32(numbers[1]))


def _flag(values: Mapping[str, Any], name: str, default: bool) -> bool:
    given = values.get(name, default)
    if not isinstance(given, int | np.bool_):
        raise InputError(f"{name} must be True or False, not {given!r:.60}")
    return bool(given)


@dataclass(frozen=True)
class State:
    """All that a temporal engine carries from one frame to the next."""

    graph: Graph = field(repr=False)
    last: FrameValues | None
    tensors: Mapping[str, Floats] = field(repr=False)
    """These are empty if the next frame resets anyway."""


class History:
    def __init__(self, rules: FrameRules, output: object = None) -> None:
        self.rules, self.output = rules, None if output is None else _checked_size(output, rules)
        self.keywords = _KEYWORDS + K_KEYWORDS * rules.is_k
        """A frame takes these besides its colour."""
        self.last: FrameValues | None = None
        self.has_history = False
        self.is_lost = False
        """This is true if the device no longer has the history that the next frame to start counts on."""

    def interrupt(self) -> None:
        """Have the next frame reset."""
        self.has_history = False

    def lose(self) -> None:
        self.is_lost = self.has_history

    def values_of(self, render: Size, given: Mapping[str, Any], named: Mapping[str, float]) -> FrameValues:
        """Check a frame's values. It counts only once they are passed to `advance`."""
        output = self.output or _checked_size((2 * render[0], 2 * render[1]), self.rules)
        least = self.rules.smallest_render
        if min(render) < least or render[0] > output[0] or render[1] > output[1]:
            raise InputError(
                f"the render size must be from {least}×{least} up to the output's "
                f"{output[0]}×{output[1]}, not {render[0]}×{render[1]}"
            )
        frame = FrameValues(
            Sizes(render, output),
            reset=_flag(given, "reset", False),
            jitter=_pair(given, "jitter", 0.0, 0.5),
            motion_scale=_pair(given, "motion_scale", 1.0, 1e9),
            motion_offset=_pair(given, "motion_offset", 0.0, 1e9),
            depth_inverted=_flag(given, "depth_inverted", True),
            values=named,
        )
        return with_k_settings(frame, given) if self.rules.is_k else frame

    def advance(self, frame: FrameValues) -> FrameValues:
        """Count a frame, and return its values with all that follows from the last one's."""
        last = self.last
        fits = (
            last
            and last.sizes.output == frame.sizes.output
            and (self.rules.is_k or last.sizes == frame.sizes)
        )
        frame = replace(
            frame,
            number=last.number + 1 if last else 0,
            reset=frame.reset or not (self.has_history and fits),
            previous_jitter=last.jitter if last else (0.0, 0.0),
        )
        self.last, self.output, self.has_history = frame, frame.sizes.output, True
        return frame

    def restore(self, state: State) -> None:
        if state.last and self.output not in (None, state.last.sizes.output):
            raise InputError("this state was saved at another output size")
        self.output = state.last.sizes.output if state.last else self.output
        self.last, self.has_history, self.is_lost = state.last, bool(state.tensors), False
