"""A temporal model's frames: checks what the user hands in, counts them, and decides when history is void."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from d4r.compiler import Precision, Samples, least_ratio
from d4r.engine.frames import checked_array, checked_out
from d4r.errors import InputError
from d4r.graph import FrameValues, Graph, Sizes
from d4r.graph.frame import Pair
from d4r.graph.ops import Floats
from d4r.graph.output_size import LARGEST_OUTPUT, SMALLEST_RENDER
from d4r.graph.shapes import Size
from d4r.graph.temporal import IMAGES
from d4r.reference import from_unit, to_unit
from d4r.runtime.runner import Destination, Job, Work

_IMAGES = ("color", "motion", "depth")
KEYWORDS = ("motion", "depth", "jitter", "reset", "motion_scale", "motion_offset", "depth_inverted")


def check_output_size(size: Any) -> Size:
    lengths = list(size) if isinstance(size, tuple | list) else []
    if len(lengths) != 2 or not all(isinstance(each, int | np.integer) for each in lengths):
        raise InputError(f"output_size must be (width, height) in whole pixels, not {size!r:.60}")
    width, height = map(int, lengths)
    if width % 2 or height % 2 or not SMALLEST_RENDER <= min(lengths) <= max(lengths) <= LARGEST_OUTPUT:
        limits = f"even, from {SMALLEST_RENDER} to {LARGEST_OUTPUT}"
        raise InputError(f"the output's width and height must be {limits}, not {width}×{height}")
    return width, height


def _pair(values: Mapping[str, Any], name: str, default: float, limit: float) -> Pair:
    given = values.get(name, (default, default))
    numbers = list(given) if isinstance(given, tuple | list) or np.ndim(given) == 1 else []
    if len(numbers) != 2 or not all(isinstance(each, Real) and abs(float(each)) <= limit for each in numbers):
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
    """Empty if the next frame resets anyway."""


class History:
    def __init__(self, output: Size | None) -> None:
        self.output = output
        self.last: FrameValues | None = None
        self.has_history = False

    def interrupt(self) -> None:
        self.has_history = False

    def following(self, render: Size, values: Mapping[str, Any]) -> FrameValues:
        """The next frame's values. It counts only once it is passed to `advance`."""
        output = self.output or check_output_size((2 * render[0], 2 * render[1]))
        if min(render) < SMALLEST_RENDER or render[0] > output[0] or render[1] > output[1]:
            raise InputError(
                f"the render size must be from {SMALLEST_RENDER}×{SMALLEST_RENDER} up to the output's "
                f"{output[0]}×{output[1]}, not {render[0]}×{render[1]}"
            )
        sizes, last = Sizes(render, output), self.last
        return FrameValues(
            sizes,
            number=last.number + 1 if last else 0,
            reset=_flag(values, "reset", False) or not (self.has_history and last and last.sizes == sizes),
            jitter=_pair(values, "jitter", 0.0, 0.5),
            previous_jitter=last.jitter if last else (0.0, 0.0),
            motion_scale=_pair(values, "motion_scale", 1.0, 1e9),
            motion_offset=_pair(values, "motion_offset", 0.0, 1e9),
            depth_inverted=_flag(values, "depth_inverted", True),
        )

    def advance(self, frame: FrameValues) -> None:
        self.last, self.output, self.has_history = frame, frame.sizes.output, True


def _as_floats(array: NDArray[Any]) -> NDArray[Any]:
    with np.errstate(over="ignore"):
        return array if array.dtype in (np.float16, np.float32) else to_unit(array)


class TemporalFrame:
    """One frame on its way through a temporal graph."""

    def __init__(
        self,
        graph: Graph,
        timeline: History,
        color: object,
        values: Mapping[str, Any],
        out: object,
        packs: bool,
        named: Mapping[str, float],
        precision: Precision,
    ) -> None:
        if {name: graph.shapes[name] for name in graph.inputs} != {
            name: IMAGES[name] for name in _IMAGES
        } or (graph.shapes[graph.output] != IMAGES["output"]):
            raise InputError("this model is only a part of a temporal upscaler, and cannot run frames")
        picture = checked_array(color)
        if picture.ndim != 3 or picture.shape[2] not in (3, 4):
            raise InputError(f"the colour must be H×W×3 or H×W×4, but its shape is {picture.shape}")
        height, width, channels = picture.shape
        frame = replace(timeline.following((width, height), values), values=named)
        inputs = {"color": _as_floats(picture)} | {
            name: _guide(name, values, frame.sizes) for name in _IMAGES[1:]
        }
        samples = Samples(
            inputs["color"].dtype.name,
            inputs["motion"].dtype.name,
            packs,
            least_ratio=least_ratio(frame.sizes),
        )

        size = frame.sizes.output[::-1]
        shape, dtype = (size, np.dtype(np.uint32)) if packs else ((*size, channels), picture.dtype)
        self._result = np.empty(shape, dtype) if out is None else checked_out(out, shape, dtype, picture)
        self._is_direct = packs or dtype == samples.picture
        target = np.atleast_3d(self._result) if self._is_direct else np.empty(shape, samples.picture)
        self.job = Job(Work(graph, samples, precision), inputs, frame, {graph.output: Destination(target)})
        self.is_done = False
        self._timeline, self._target = timeline, target

    def keep_inputs(self) -> None:
        self.job = self.job._replace(inputs={name: each.copy() for name, each in self.job.inputs.items()})

    def lose_history(self) -> None:
        """It may be half written, or gone."""
        self.job = self.job._replace(frame=replace(self.job.frame, reset=True))
        self._timeline.interrupt()

    def result(self) -> NDArray[Any]:
        """The user's result, once the job is complete."""
        if not self._is_direct:
            self._result[...] = from_unit(self._target, self._result.dtype)
        return self._result


def _guide(name: str, values: Mapping[str, Any], sizes: Sizes) -> NDArray[Any]:
    given, channels = values.get(name), IMAGES[name].channels
    (width, height), wanted = sizes.input, (*sizes.input[::-1], channels)
    if not isinstance(given, np.ndarray) or given.dtype.kind not in ("fu" if name == "depth" else "f"):
        found = given.dtype if isinstance(given, np.ndarray) else type(given).__name__
        raise InputError(f"a temporal model needs `{name}`, an array of floats, and was given {found}")
    if name == "motion" and given.shape == (*sizes.output[::-1], 2) != wanted:
        raise InputError("motion at the output's size (mvhi) is not supported; give it at the render size")
    if given.shape not in (wanted, wanted[:2] if channels == 1 else wanted):
        shape = f"{height}×{width}" + (f"×{channels}" if channels > 1 else "")
        raise InputError(f"`{name}` must be {shape}, like the colour, but its shape is {given.shape}")
    return _as_floats(np.atleast_3d(given))
