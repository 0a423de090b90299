"""What the engine asks of whatever does the work."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from numpy.typing import NDArray

from d4r.compiler import Precision, Samples
from d4r.errors import Error
from d4r.errors import OutOfMemoryError as OutOfMemoryError
from d4r.graph import FrameValues, Graph, Sizes
from d4r.graph.ops import Floats

WHOLE = (slice(None), slice(None))


class Work(NamedTuple):
    """All that a plan depends on, besides the device."""

    graph: Graph
    samples: Samples
    precision: Precision


class Destination(NamedTuple):
    array: NDArray[Any]
    crop: tuple[slice, slice] = WHOLE
    """The part of the result that goes there."""


class Job(NamedTuple):
    """Arrays are H×W×C. A colour without alpha is opaque, and a destination without alpha does not get it."""

    work: Work
    inputs: Mapping[str, NDArray[Any]]
    frame: FrameValues
    outputs: Mapping[str, Destination]


class Step(NamedTuple):
    """What one stage gave."""

    node: str
    results: dict[str, Floats]
    seconds: float


class HalfOverflowError(Error):
    """A job's values left f16's range. Its destination has not been written."""

    def __init__(self) -> None:
        super().__init__("this network's values went beyond the range of f16; use precision f32")


class Runner(ABC):
    backend: str
    name: str
    devices = 1
    depth = 2
    """How many jobs in flight keep it busy."""

    @abstractmethod
    def objection(self, work: Work, sizes: Sizes) -> str | None:
        """The limit that a job of this size would pass, if any."""

    @abstractmethod
    def start(self, job: Job) -> None:
        """Begin a job. Its inputs must stay as they are until it is complete."""

    def finish(self, *, leaving: int = 0) -> None:  # noqa: B027
        """Complete all jobs but the last few."""

    def abandon(self) -> None:  # noqa: B027
        """Forget the unfinished jobs, and leave their destinations alone."""

    def forget_refusals(self) -> None:  # noqa: B027
        """Hope again for memory that was refused."""

    @abstractmethod
    def step_through(self, work: Work, frame: FrameValues, inputs: Mapping[str, Floats]) -> Iterator[Step]:
        """Run one stage at a time. `inputs` has the state too, and the runner's own is lost."""

    @abstractmethod
    def read_state(self) -> dict[str, Floats]:
        """What the next frame will see of the last job, by the names of the graph's state."""

    @abstractmethod
    def write_state(self, state: Mapping[str, Floats]) -> None:
        """Have the next job see this."""

    def close(self) -> None:  # noqa: B027
        """Release all that is held."""


def over_budget(need: int, budget: int) -> str | None:
    return f"the memory budget of {budget / 1e6:.4g} MB" if need > budget else None
