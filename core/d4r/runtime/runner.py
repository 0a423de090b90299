"""What the engine asks of whatever does the work, and the answer that needs no GPU."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from numpy.typing import NDArray

from d4r import reference
from d4r.graph import Graph
from d4r_kernels.tensors import Sample

_CPU_BUDGET = 512 << 20


class Job(NamedTuple):
    """Run the graph on `window`, and put the `crop` of its result into `destination`."""

    window: NDArray[Any]
    crop: tuple[slice, slice]
    destination: NDArray[Any]


class Runner(ABC):
    @abstractmethod
    def objection(self, sample: Sample, width: int, height: int) -> str | None:
        """The limit that a window of this size would pass, if any."""

    @abstractmethod
    def start(self, job: Job) -> None:
        """Begin a job. Its window may change as soon as this returns."""

    def finish(self, *, leaving: int = 0) -> None:  # noqa: B027
        """Complete all jobs but the last few."""

    def abandon(self) -> None:  # noqa: B027
        """Forget the unfinished jobs, and leave their destinations alone."""

    def close(self) -> None:  # noqa: B027
        """Release all that is held."""


def over_budget(need: int, budget: int) -> str | None:
    return f"the memory budget of {budget / 1e6:.4g} MB" if need > budget else None


class CpuRunner(Runner):
    """The reference, which always works in f32."""

    def __init__(self, graph: Graph, memory: int | None) -> None:
        self._graph = graph
        self._budget = memory or _CPU_BUDGET
        self._pixel_bytes = reference.peak_bytes(graph)

    def objection(self, sample: Sample, width: int, height: int) -> str | None:
        return over_budget(self._pixel_bytes * width * height, self._budget)

    def start(self, job: Job) -> None:
        result = reference.evaluate(self._graph, reference.to_unit(job.window))
        job.destination[...] = reference.from_unit(result[job.crop], job.destination.dtype)
