"""What the engine asks of whatever does the work."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from d4r.compiler import Precision
from d4r.engine.frames import Frame
from d4r.graph import FrameValues, Graph
from d4r.graph.ops import Floats
from d4r.runtime.job import Job

HOST_BYTES = (
    os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2 if hasattr(os, "sysconf") else 8 << 30
)
"""Tiling would rather repeat work than keep more than this on the host between segments."""


class StageResult(NamedTuple):
    node: str
    results: dict[str, Floats]
    seconds: float


class Executor(ABC):
    backend: str
    name: str
    depth = 1
    """So many frames in flight keep it busy."""

    @abstractmethod
    def check(self, frame: Frame) -> object:
        """Refuse a frame that cannot be cut to fit."""

    @abstractmethod
    def start(self, frame: Frame, job: Job) -> None:
        """Begin one of a frame's jobs."""

    def finish(self, job: Job) -> None:  # noqa: B027
        """Return once a job is done."""

    def abandon(self) -> None:  # noqa: B027
        """Stop work on the unfinished jobs, and forget them."""

    def close(self, *, wait: bool = True) -> None:  # noqa: B027
        """Release the device. The next job opens it again."""


class DeviceExecutor(Executor):
    """An executor that is one device, and so can hold a temporal model's state."""

    progress = 0
    """Its devices had completed so many jobs and tiles when it was last closed."""

    @abstractmethod
    def read_state(self) -> dict[str, Floats]:
        """Return what the next frame will see of the last, by the names of the graph's state."""

    @abstractmethod
    def write_state(self, state: Mapping[str, Floats]) -> None:
        """Have the next frame see this."""

    @abstractmethod
    def step_through(
        self, graph: Graph, precision: Precision, frame: FrameValues, inputs: Mapping[str, Floats]
    ) -> Iterator[StageResult]:
        """Run one stage at a time. `inputs` has the state too, and the executor's own is lost."""

    def shrink(self) -> None:
        """Plan for less memory than the job that was refused it."""

    def forget_shortage(self) -> None:
        """Plan for the whole budget again."""
