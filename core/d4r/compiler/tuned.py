"""The schedules that `d4r tune` found fastest on a device, as the cache keeps them."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from d4r.device.cache import CacheEntry
from d4r.device.selection import Choice
from d4r_kernels.schedule import AnySchedule, Schedule


class Tuned(NamedTuple):
    kind: str
    settings: dict[str, int]
    kernel: str
    """Its key. Another version of d4r may make another kernel of these settings, which is unchecked."""

    @staticmethod
    def of(schedule: Schedule) -> "Tuned":
        return Tuned(type(schedule).__name__, schedule.settings, schedule.kernel.key)

    def among(self, offered: Sequence[AnySchedule]) -> AnySchedule | None:
        for each in offered:
            if (type(each).__name__, each.settings.keys()) == (self.kind, self.settings.keys()):
                found = each.with_settings(self.settings)
                return found if found.fits and found.kernel.key == self.kernel else None
        return None


def problem_of(offered: Sequence[Schedule]) -> str:
    """A name that equal layers share, in any model and at any size."""
    return hashlib.sha256(repr(offered[0]).encode()).hexdigest()[:24]


def _entry(choice: Choice) -> CacheEntry:
    return CacheEntry("tuned, form 1", choice.backend.name, choice.info.name, choice.info.driver)


def read_tuned(choice: Choice) -> dict[str, Tuned]:
    """By problem."""
    return {problem: Tuned(*each) for problem, each in json.loads(_entry(choice).read() or "{}").items()}


def write_tuned(choice: Choice, tuned: Mapping[str, Tuned]) -> bool:
    """Returns whether the cache took them."""
    _entry(choice).write(json.dumps(tuned).encode())
    return read_tuned(choice) == tuned
