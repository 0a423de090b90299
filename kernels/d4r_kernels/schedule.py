"""What the planner needs from any way of computing a stage."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from operator import gt, lt
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

from d4r_shaders import Kernel, MatrixUnits, Target

Grid = tuple[int, int, int]


@dataclass(frozen=True)
class Schedule(ABC):
    """A stage together with choices that change its speed and never its meaning."""

    target: Target
    choices: ClassVar[Mapping[str, Sequence[int]]] = {}
    """The fields that tuning may change, with their values in rising order."""
    tile_multiple: ClassVar[int] = 1
    """A pixel's rounding depends on its place among so many, so tiles must start at multiples of it."""

    @property
    def fits(self) -> bool:
        """True if the target has the workgroup memory, threads and registers for this schedule."""
        return True

    @property
    def units(self) -> MatrixUnits:
        """Only schedules on matrix tiles may ask."""
        assert self.target.matrix
        return self.target.matrix

    @property
    def settings(self) -> dict[str, int]:
        return {name: getattr(self, name) for name in self.choices}

    def with_settings(self, settings: Mapping[str, Any]) -> Self:
        return replace(self, **settings)

    def neighbours(self) -> Iterator[Self]:
        """Yield the schedules that fit, and differ from this by one step in one setting."""
        for name, own in self.settings.items():
            lower, higher = ([each for each in self.choices[name] if side(each, own)] for side in (lt, gt))
            changed = (self.with_settings({name: each}) for each in (*lower[-1:], *higher[:1]))
            yield from (each for each in changed if each.fits)

    @property
    def kernel(self) -> Kernel:
        return _traced(self)

    @property
    def uses_matrix_units(self) -> bool:
        return self.kernel.matrix is not None

    @property
    def preparations(self) -> list["Preparation"]:
        return []

    @abstractmethod
    def trace(self) -> Kernel: ...

    @abstractmethod
    def grid(self, width: int, height: int) -> Grid:
        """The workgroups to launch for so many pixels, counted before any fused pixel shuffle."""


class Preparation(NamedTuple):
    """A kernel that rewrites a part of a stage's `weights` buffer, once, after it is uploaded."""

    schedule: Schedule
    start: int
    """The start counts vectors of 16 bytes, and is a multiple of 16."""
    vectors: int


AnySchedule = TypeVar("AnySchedule", bound=Schedule)


@lru_cache(maxsize=256)
def _traced(schedule: Schedule) -> Kernel:
    return schedule.trace()
