"""The engine: a model on a device, ready for pictures."""

import threading
import warnings
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import Any, Literal, Self, get_args

from numpy.typing import NDArray

from d4r.errors import AccuracyWarning, Error, InputError
from d4r.graph import Graph, Sizes
from d4r.model import Model
from d4r.networks.adapters import for_colour, is_grey
from d4r.networks.effects import split_at_effects
from d4r.plan import Precision, Samples
from d4r.plan.tiling import Tiling, tile_graph
from d4r.runtime.blending import run_blended
from d4r.runtime.cpu import CpuRunner
from d4r.runtime.device import Backend
from d4r.runtime.frames import Frame
from d4r.runtime.gpu import GpuRunner
from d4r.runtime.passes import Passes
from d4r.runtime.runner import HalfOverflowError, Job, Runner
from d4r.runtime.selection import select
from d4r.runtime.timeline import KEYWORDS, State, TemporalFrame, Timeline, check_output_size
from d4r.runtime.values import NamedValues

_AnyFrame = Frame | TemporalFrame


class Engine:
    """Runs a model on one device. Threads may share an engine; their calls take turns.

    Args:
        backend: `auto`, `cpu` or a backend's name. Only `auto` falls back to another.
        device: its number in `d4r devices`, or a part of its name.
        precision: how tensors are stored between layers. Sums are f32, and so is all of `cpu`.
        tile: the largest tile, in input pixels before the overlap. By default as large as fits.
        memory: a budget in bytes, which tiling keeps to.
        matrix_units: False runs convolutions without them.
        prebuilt: use the kernels that the model's package carries. They are code: trust their source.
        output_size: a temporal model's width and height. By default twice the first frame's.
        output_format: `rgb10a2` packs a temporal model's result into one uint32 a pixel.
        exact: run a temporal model's layers in stepped arithmetic, which only `cpu` has.
    """

    def __init__(
        self,
        model: Model,
        backend: str | Backend = "auto",
        precision: Precision = "f16",
        *,
        device: int | str | None = None,
        tile: int | None = None,
        memory: int | None = None,
        matrix_units: bool = True,
        prebuilt: bool = False,
        output_size: tuple[int, int] | None = None,
        output_format: Literal["rgb10a2"] | None = None,
        exact: bool = False,
    ) -> None:
        if not isinstance(model, Model):
            raise InputError(f"an engine takes a model from d4r.load, not {type(model).__name__}")
        if precision not in get_args(Precision):
            raise InputError(f"precision must be f16 or f32, not {precision!r}")
        for name, count in (("tile", tile), ("memory", memory)):
            if count is not None and (not isinstance(count, int) or count < 1):
                raise InputError(f"{name} must be a positive whole number, not {count!r}")
        if output_format not in (None, "rgb10a2"):
            raise InputError(f"output_format must be rgb10a2 or None, not {output_format!r}")
        if model.is_temporal and tile:
            raise InputError("a temporal model cannot be tiled; leave out `tile`")
        if not model.is_temporal and (output_size is not None or output_format or exact):
            raise InputError("output_size, output_format and exact are for temporal models")
        if exact and backend not in ("auto", "cpu"):
            raise InputError("exact arithmetic runs only on the cpu backend")
        self._timeline = Timeline(None if output_size is None else check_output_size(output_size))
        self._packs_result = output_format is not None
        choice = select("cpu" if exact else backend, device)
        self._runner: Runner
        if choice is None:
            self._runner = CpuRunner(model.graph, memory, exact)
        else:
            if not matrix_units:
                plain = replace(choice.info.target, matrix=None)
                choice = choice._replace(info=replace(choice.info, target=plain))
            self._runner = GpuRunner(
                model.graph, choice, precision, memory, model.kernels if prebuilt else {}
            )
        self.model = model
        self.backend = choice.backend.name if choice else "cpu"
        self.device_name = choice.info.name if choice else "NumPy"
        self.precision = precision if choice else "f32"
        self._tiling = lru_cache(maxsize=8)(partial(_tiling, self._runner, model.graph, tile))
        self._objection = lru_cache(maxsize=8)(self._runner.objection)
        self._passes: dict[tuple[Graph, ...], Passes] = {}
        self._lock = threading.RLock()
        self._named = NamedValues(model, KEYWORDS if model.is_temporal else model.graph.inputs[1:])
        self._resources = ExitStack()
        self._resources.callback(self._runner.close)
        self._release = weakref.finalize(self, self._resources.close)
        self._options: dict[str, Any] = {
            "backend": choice.backend if choice else "cpu",
            "precision": precision,
        }
        self._options |= {"device": choice and choice.info.index, "tile": tile, "memory": memory}
        self._options |= {"matrix_units": matrix_units, "prebuilt": prebuilt}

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
            try:
                self._advance(frame)
            except BaseException:
                self._runner.abandon()
                raise
        return frame.result()

    def stream(self, frames: Iterable[NDArray[Any] | Mapping[str, Any]]) -> Iterator[NDArray[Any]]:
        """Yield each frame's result in order, while the device already works on the next.

        A frame is a picture, or the keywords of `run`, with the picture as `color`. Frames that have no
        `t` or `frame_num` are counted.
        """
        previous = None
        for count, given in enumerate(frames):
            with self._working():
                image, values = (None, dict(given)) if isinstance(given, Mapping) else (given, {})
                frame = self._frame(image, values, count=count)
                if isinstance(frame, Frame) and self._may_redo(frame):
                    frame.keep_inputs()
                self._advance(frame, previous, leaving=1)
            if previous:
                yield previous.result()
            previous = frame
        if previous:
            with self._working():
                self._advance(None, previous)
            yield previous.result()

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

    def _advance(
        self, frame: _AnyFrame | None, running: _AnyFrame | None = None, *, leaving: int = 0
    ) -> None:
        """Start a frame, and finish all jobs but the last few. If f16 overflows, redo the frames in f32."""
        try:
            try:
                if frame:
                    self._start(frame)
                self._runner.finish(leaving=leaving)
            except HalfOverflowError:
                self._go_on_in_f32()
                for each in filter(None, (running, frame)):
                    self._start(each)
                self._runner.finish()
        except BaseException:
            self._timeline.interrupt()  # The history may be half written.
            raise

    def _may_redo(self, frame: Frame) -> bool:
        return frame.graph is self.model.graph and self._runner.may_overflow(frame.samples)

    def _go_on_in_f32(self) -> None:
        assert isinstance(self._runner, GpuRunner)
        self._runner.go_on_in_f32()
        self._tiling.cache_clear()
        self._objection.cache_clear()
        self.precision = self._options["precision"] = "f32"
        message = f"values in {self.model.name} went beyond the range of f16, so it runs in f32 from here on"
        warnings.warn(message, AccuracyWarning, stacklevel=4)

    def _frame(self, image: object, values: dict[str, Any], out: object = None, count: int = 0) -> _AnyFrame:
        graph = self.model.graph
        image = values.pop("color", values.pop("image", None)) if image is None else image
        named = self._named.read(values, count)
        if not graph.is_temporal:
            is_rgb = getattr(image, "shape", ())[2:] == (3,)
            return Frame(self._for_colour if is_rgb else graph, image, out, values, named)
        frame = TemporalFrame(graph, self._timeline, image, values, out, self._packs_result, named)
        if limit := self._objection(frame.job.samples, frame.job.frame.sizes):
            raise InputError(f"a temporal model cannot be tiled, and at this size it would pass {limit}")
        return frame

    @cached_property
    def _for_colour(self) -> Graph:
        return for_colour(self.model).graph if is_grey(self.model.graph) else self.model.graph

    @cached_property
    def _halves(self) -> tuple[Graph, ...]:
        return () if self.model.graph.is_local else split_at_effects(self.model.graph) or ()

    def _other_graphs(self, frame: Frame) -> tuple[Graph, ...]:
        """Those that the frame must go through instead of the model's own, if any."""
        if frame.graph is not self.model.graph:
            return (frame.graph,)
        size, tile = frame.source.shape[1::-1], self._options["tile"]
        needs_halves = self._halves and (
            self._objection(frame.samples, Sizes(size, frame.target.shape[1::-1]))
            or max(size) > (tile or max(size))
        )
        return self._halves if needs_halves else ()

    def _open_another(self, graph: Graph) -> "Engine":
        return Engine(replace(self.model, graph=graph), **self._options)

    def _jobs(self, frame: _AnyFrame) -> list[Job]:
        if isinstance(frame, TemporalFrame):
            return [frame.job]
        height, width, _ = frame.source.shape
        return list(frame.jobs(self._tiling(frame.samples, width, height)))

    def _start(self, frame: _AnyFrame) -> None:
        if isinstance(frame, Frame):
            if graphs := self._other_graphs(frame):
                self._runner.finish()
                if graphs not in self._passes:
                    self._passes[graphs] = Passes(graphs, self._open_another, self._resources)
                self._passes[graphs].run(frame)
                return
            if (tiling := self._tiling(frame.samples, *frame.source.shape[1::-1])).fade:
                run_blended(self._runner, frame, tiling)
                return
        for job in self._jobs(frame):
            self._runner.start(job)
        if isinstance(frame, TemporalFrame):
            self._timeline.advance(frame.job.frame)


def _tiling(
    runner: Runner, graph: Graph, tile: int | None, samples: Samples, width: int, height: int
) -> Tiling:
    def objection(across: int, down: int) -> str | None:
        return runner.objection(samples, Sizes((across, down), (across * graph.scale, down * graph.scale)))

    if not graph.is_local:
        if limit := objection(width, height):
            raise InputError(f"effects that move pixels cannot be tiled, and this picture would pass {limit}")
        tile = None
    return tile_graph(graph, width, height, objection, tile)
