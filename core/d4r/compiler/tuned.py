"""The schedules that `d4r tune` found fastest."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

from d4r_kernels.schedule import AnySchedule, Schedule


class Tuned(NamedTuple):
    kind: str
    settings: dict[str, int]
    kernel: str
    """This is its key. Another version of d4r may make another, unchecked kernel of these settings."""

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
    """Return a name that equal layers share, in any model and at any size."""
    return hashlib.sha256(repr(offered[0]).encode()).hexdigest()[:24]
