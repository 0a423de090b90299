"""The engine: a model on a device, ready for pictures."""

import threading
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Literal, Self, TypeVar, get_args

from numpy.typing import NDArray

from d4r.compiler import Precision
from d4r.device.contract import Backend
from d4r.device.selection import Choice, Devices, select_several
from d4r.engine.cpu import CpuRunner
from d4r.engine.frames import Framer
from d4r.engine.history import KEYWORDS, History, State, TemporalFrame, check_output_size
from d4r.engine.values import NamedValues
from d4r.errors import Error, InputError
from d4r.graph.output_size import Sizing
from d4r.model import Model
from d4r.runtime.dispatch import AnyFrame, Dispatcher, PrecisionChoice
from d4r.runtime.gpu import GpuRunner
from d4r.runtime.multi_device import MultiDevice
from d4r.runtime.runner import Runner

Tag = TypeVar("Tag")


class Engine:
    """Runs a model on a device, or on several. Threads may share an engine; their calls take turns.

    Args:
        backend: `auto`, `cpu` or a backend's name. Only `auto` falls back to another.
        device: its number in `d4r devices` or a part of its name, perhaps after `BACKEND:`. A list of
            those, or `all`, shares the tiles and a stream's frames between them.
        precision: how tensors are stored between layers. `auto` is f16, but f32 for 16-bit pictures.
            Sums are f32, and so is all of `cpu`.
        tile: the largest tile, in input pixels before the overlap. By default as large as fits.
        memory: a budget in bytes for each device, which tiling keeps to.
        matrix_units: False runs convolutions without them.
        prebuilt: use the kernels that the model's package carries. They are code: trust their source.
        scale: the result's size over the picture's, if it is not to be the model's own.
        output_size: the result's width and height. For pictures, one may be None, and follows the other.
        wrap: take the picture to repeat beyond its edges, so that a texture stays seamless.
        output_format: `rgb10a2` packs a temporal model's result into one uint32 a pixel.
        exact: run a temporal model's layers in stepped arithmetic, which only `cpu` has.
    """

    def __init__(
        self,
        model: Model,
        backend: str | Backend = "auto",
        precision: PrecisionChoice = "auto",
        *,
        device: Devices = None,
        tile: int | None = None,
        memory: int | None = None,
        matrix_units: bool = True,
        prebuilt: bool = False,
        scale: float | None = None,
        output_size: tuple[int | None, int | None] | None = None,
        wrap: bool = False,
        output_format: Literal["rgb10a2"] | None = None,
        exact: bool = False,
    ) -> None:
        if not isinstance(model, Model):
            raise InputError(f"an engine takes a model from d4r.load, not {type(model).__name__}")
        if precision not in get_args(PrecisionChoice):
            raise InputError(f"precision must be auto, f16 or f32, not {precision!r}")
        for name, count in (("tile", tile), ("memory", memory)):
            if count is not None and (not isinstance(count, int) or count < 1):
                raise InputError(f"{name} must be a positive whole number, not {count!r}")
        if output_format not in (None, "rgb10a2"):
            raise InputError(f"output_format must be rgb10a2 or None, not {output_format!r}")
        if model.is_temporal and tile:
            raise InputError("a temporal model cannot be tiled; leave out `tile`")
        if model.is_temporal and (scale is not None or wrap):
            raise InputError("scale and wrap are not for temporal models; give the output's size")
        if not model.is_temporal and (output_format or exact):
            raise InputError("output_format and exact are for temporal models")
        if exact and backend not in ("auto", "cpu"):
            raise InputError("exact arithmetic runs only on the cpu backend")
        is_sized = model.is_temporal and output_size is not None
        self._timeline = History(check_output_size(output_size) if is_sized else None)
        self._framer = Framer(model, Sizing(model.scale, scale, output_size), wrap)
        self._packs_result = output_format is not None
        self._named = NamedValues(model, KEYWORDS if model.is_temporal else model.graph.inputs[1:])
        choices = select_several("cpu" if exact else backend, device)
        if model.is_temporal and choices[1:]:
            raise InputError("each frame of a temporal model needs the last one's history; name one device")

        def runner_for(choice: Choice | None) -> Runner:
            if choice is None:
                return CpuRunner(memory, exact)
            if not matrix_units:
                plain = replace(choice.info.target, matrix=None)
                choice = choice._replace(info=replace(choice.info, target=plain))
            return GpuRunner(choice, memory, model.kernels if prebuilt else {})

        runners = [runner_for(each) for each in choices]
        self._runner = MultiDevice(runners) if runners[1:] else runners[0]
        self._dispatcher = Dispatcher(self._runner, precision if any(choices) else "f32", tile)
        self._recipe = (precision, tile, matrix_units, wrap, scale, output_size)
        """The options that bear on the result."""
        self._lock = threading.RLock()
        self._release = weakref.finalize(self, self._runner.close)
        self.model = model
        self.backend = self._runner.backend
        self.device_name = self._runner.name

    @property
    def precision(self) -> Precision:
        """That of the latest picture."""
        return self._dispatcher.precision

    def run(
        self, image: NDArray[Any] | None = None, *, out: NDArray[Any] | None = None, **values: Any
    ) -> NDArray[Any]:
        """The result for an H×W×C or H×W picture of uint8, uint16 or floats (0..1, not clamped).

        It has the picture's type, and goes into `out` if that is given. A temporal model also takes `motion`,
        `depth`, `jitter`, `reset`, `motion_scale`, `motion_offset` and `depth_inverted`. CNN2 takes `depth`.
        Effects take `t`, `frame_num`, their named values, and `other`, the picture to blend with.
        """
        with self._working():
            frame = self._frame(image, values, out)
            self._submit(frame)
            self._complete(frame)
        return frame.result()

    def stream(self, frames: Iterable[NDArray[Any] | Mapping[str, Any]]) -> Iterator[NDArray[Any]]:
        """Yield each frame's result in order, while the device already works on the next.

        A frame is a picture, or the keywords of `run`, with the picture as `color`. Frames that have no
        `t` or `frame_num` are counted.
        """

        def prepared() -> Iterator[tuple[AnyFrame, AnyFrame]]:
            for count, given in enumerate(frames):
                with self._working():
                    image, values = (None, dict(given)) if isinstance(given, Mapping) else (given, {})
                    frame = self._frame(image, values, count=count)
                    frame.keep_inputs()
                yield frame, frame

        return (frame.result() for frame in self._pipeline(prepared()))

    def save_state(self) -> State:
        """A temporal model's history and frame count, for `restore_state` of any engine of the same model."""
        with self._working():
            tensors = self._runner.read_state() if self._timeline.has_history else {}
            return State(self.model.graph, self._timeline.last, tensors)

    def restore_state(self, state: State) -> None:
        with self._working():
            timeline = self._timeline
            if not isinstance(state, State) or state.graph is not self.model.graph:
                raise InputError("this state was not saved by an engine of the same model")
            if state.last and timeline.output not in (None, state.last.sizes.output):
                raise InputError("this state was saved at another output size")
            self._runner.write_state(state.tensors)
            if state.last:
                timeline.advance(state.last)
            timeline.last, timeline.has_history = state.last, bool(state.tensors)

    def close(self) -> None:
        """Release the device. Closing twice is harmless."""
        with self._lock:
            self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @contextmanager
    def _working(self) -> Iterator[None]:
        with self._lock:
            if not self._release.alive:
                raise Error("this engine is closed; make a new one")
            yield

    def _frame(self, image: object, values: dict[str, Any], out: object = None, count: int = 0) -> AnyFrame:
        image = values.pop("color", values.pop("image", None)) if image is None else image
        named = self._named.read(values, count)
        if not self.model.is_temporal:
            return self._framer.of_array(image, values, named, out)
        return TemporalFrame(
            self.model.graph, self._timeline, image, values, out, self._packs_result, named, self.precision
        )

    def _submit(self, frame: AnyFrame) -> None:
        with self._working():
            self._dispatcher.submit(frame)
            if isinstance(frame, TemporalFrame):
                self._timeline.advance(frame.job.frame)

    def _complete(self, frame: AnyFrame) -> None:
        with self._working():
            self._dispatcher.complete(frame)

    def _pipeline(self, frames: Iterable[tuple[AnyFrame, Tag]]) -> Iterator[Tag]:
        """Yields each frame's tag once the frame is done, with as many in flight as keep the device busy."""
        in_flight: deque[tuple[AnyFrame, Tag]] = deque()

        def leaving(count: int) -> Iterator[Tag]:
            while len(in_flight) > count:
                self._complete(in_flight[0][0])
                yield in_flight.popleft()[1]

        for frame, tag in frames:
            self._submit(frame)
            in_flight.append((frame, tag))
            yield from leaving(self._runner.depth - 1)
        yield from leaving(0)
