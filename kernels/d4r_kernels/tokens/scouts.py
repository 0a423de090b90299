"""Workgroups that only draw a kernel's code into the caches.

A frame moves so much data that its code is in no cache when a kernel starts, and the first workgroups wait
for one piece after another: about 4 µs for 1000 instructions on an H200. So a launch may begin with a row
of scouts. Each runs one part of the kernel on whatever its memory holds, and stores nothing.
"""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from enum import IntEnum

from d4r_shaders import Value, select, when, workgroup_id


class Part(IntEnum):
    INPUT, FIRST_NORM, ATTENTION, SECOND_NORM, MLP, ROUNDING, OUTPUT = range(7)


@dataclass(frozen=True)
class Scouts:
    rows: int

    @property
    def _is_worker(self) -> Value:
        return workgroup_id()[1] >= self.rows

    def part(self, part: Part) -> AbstractContextManager[None]:
        """The scouts of other parts skip what follows."""
        if not self.rows:
            return nullcontext()
        return when(self._is_worker | (workgroup_id()[0] % len(Part)).equals(int(part)))

    def rounds(self, count: int) -> Value | int:
        """A scout goes round a loop once."""
        return select(self._is_worker, count, 1) if self.rows else count
