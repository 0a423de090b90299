"""Where a kernel's code comes from: a package that carries it, or else the backend's compiler."""

from collections.abc import Iterable, Mapping

from d4r.compiler.tuned import Tuned, problem_of
from d4r.device.contract import Backend
from d4r.formats.package import KERNELS
from d4r_kernels.schedule import AnySchedule, Schedule
from d4r_shaders import Kernel, Target

SUFFIXES = {"vulkan": ".spv", "hip": ".hsaco", "wgpu": ".wgsl"}
"""The backends whose code a package can carry."""


class CodeSource:
    """`prebuilt` and `used` are by the names that kernels have in a package."""

    def __init__(self, backend: Backend, target: Target, prebuilt: Mapping[str, bytes]) -> None:
        self.tuned: Mapping[str, Tuned] = {}
        """By problem."""
        self.offers: dict[Schedule, list[Schedule]] = {}
        """For each schedule that was picked, those that it was picked from."""
        self._backend, self._target, self._prebuilt = backend, target, prebuilt
        self._compiled: dict[str, bytes] = {}
        self.used: dict[str, bytes] = {}

    def _name(self, kernel: Kernel) -> str:
        folder = self._target.architecture or self._backend.name
        return f"{KERNELS}{folder}/{kernel.name}_{kernel.key}{SUFFIXES.get(self._backend.name, '')}"

    def _compile(self, kernel: Kernel) -> bytes:
        if kernel.key not in self._compiled:
            self._compiled[kernel.key] = self._backend.compile(kernel, self._target)
        return self._compiled[kernel.key]

    def code(self, kernel: Kernel) -> bytes:
        name = self._name(kernel)
        self.used[name] = self._prebuilt.get(name) or self._compile(kernel)
        return self.used[name]

    def pick(self, schedules: Iterable[AnySchedule]) -> AnySchedule | None:
        if not (listed := list(schedules)):
            return None
        chosen = self._best(listed, self.tuned.get(problem_of(listed)) if self.tuned else None)
        self.offers[chosen] = list(listed)
        return chosen

    def _best(self, listed: list[AnySchedule], tuned: Tuned | None) -> AnySchedule:
        """The first that is prebuilt; the tuned one; the first whose code does not spill; or else the last.

        Schedules only estimate their registers, and each compiler needs a different number.
        """
        if self._prebuilt:
            for schedule in listed:
                # What was built for a card without matrix units must not keep this one from using its own.
                is_peer = schedule.kernel.matrix == listed[0].kernel.matrix
                if is_peer and self._name(schedule.kernel) in self._prebuilt:
                    return schedule
        if tuned and (found := tuned.among(listed)):
            return found
        for schedule in listed[:-1]:
            if not self._backend.spills(self._compile(schedule.kernel)):
                return schedule
        return listed[-1]
