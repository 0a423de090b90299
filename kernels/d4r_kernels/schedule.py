"""What the planner needs from any way of computing a stage."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, TypeVar

from d4r_shaders import Kernel, Target

Grid = tuple[int, int, int]


@dataclass(frozen=True)
class Schedule(ABC):
    """A stage together with choices that change its speed and never its meaning."""

    target: Target

    @property
    def kernel(self) -> Kernel:
        return _traced(self)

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
    """In vectors of 16 bytes, and a multiple of 16."""
    vectors: int


AnySchedule = TypeVar("AnySchedule", bound=Schedule)


@lru_cache(maxsize=256)
def _traced(schedule: Schedule) -> Kernel:
    return schedule.trace()
