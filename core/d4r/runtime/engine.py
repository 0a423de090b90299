"""The engine: a model on a device, ready for pictures."""

import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, Self, get_args

from numpy.typing import NDArray

from d4r.errors import Error, InputError
from d4r.model import Model
from d4r.plan import Precision
from d4r.plan.tiling import Tiling, cut
from d4r.runtime.device import Backend
from d4r.runtime.frames import Frame
from d4r.runtime.gpu import GpuRunner
from d4r.runtime.runner import CpuRunner, Job, Runner
from d4r.runtime.selection import select
from d4r_kernels.tensors import Sample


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
    ) -> None:
        if not isinstance(model, Model):
            raise InputError(f"an engine takes a model from d4r.load, not {type(model).__name__}")
        if precision not in get_args(Precision):
            raise InputError(f"precision must be f16 or f32, not {precision!r}")
        for name, count in (("tile", tile), ("memory", memory)):
            if count is not None and (not isinstance(count, int) or count < 1):
                raise InputError(f"{name} must be a positive whole number, not {count!r}")
        choice = select(backend, device)
        self._runner: Runner
        if choice is None:
            self._runner = CpuRunner(model.graph, memory)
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
        self._tiling = lru_cache(maxsize=8)(partial(_tiling, self._runner, model.reach, tile))
        self._lock = threading.RLock()
        self._release = weakref.finalize(self, self._runner.close)

    def run(self, image: NDArray[Any], *, out: NDArray[Any] | None = None) -> NDArray[Any]:
        """The result for an H×W×C or H×W picture of uint8, uint16 or floats (0..1, not clamped).

        It has the picture's type, and goes into `out` if that is given.
        """
        frame = Frame(self.model.graph, image, out)
        with self._working():
            try:
                self._start(frame)
                self._runner.finish()
            except BaseException:
                self._runner.abandon()
                raise
        return frame.result()

    def stream(self, frames: Iterable[NDArray[Any]]) -> Iterator[NDArray[Any]]:
        """Yield each picture's result in order, while the device already works on the next."""
        previous = None
        for image in frames:
            frame = Frame(self.model.graph, image)
            with self._working():
                self._start(frame)
                self._runner.finish(leaving=1)
            if previous:
                yield previous.result()
            previous = frame
        if previous:
            with self._working():
                self._runner.finish()
            yield previous.result()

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

    def _start(self, frame: Frame) -> None:
        height, width, _ = frame.source.shape
        scale = self.model.scale
        for rows, columns in self._tiling(frame.source.dtype.name, width, height).tiles:
            window = frame.source[rows.window, columns.window]
            destination = frame.target[rows.destination(scale), columns.destination(scale)]
            self._runner.start(Job(window, (rows.crop(scale), columns.crop(scale)), destination))


def _tiling(runner: Runner, reach: int, tile: int | None, sample: Sample, width: int, height: int) -> Tiling:
    return cut(width, height, reach, partial(runner.objection, sample), tile)
