"""Where a kernel's code comes from: a package that carries it, or else the backend's compiler."""

from collections.abc import Callable, Iterable, Mapping
from typing import Protocol

from d4r.compiler.tuned import Tuned, problem_of
from d4r.errors import CompileError, DeviceError
from d4r.executable import Parameter, Shader
from d4r.model import KERNELS
from d4r_kernels.schedule import AnySchedule, Schedule
from d4r_shaders import Kernel, Target

SUFFIXES = {"vulkan": ".spv", "hip": ".hsaco", "wgpu": ".wgsl"}
"""A package can carry the code of these backends."""


class Emitter(Protocol):
    """The part of a backend that needs no device."""

    @property
    def name(self) -> str: ...

    def compile(self, kernel: Kernel, target: Target) -> bytes: ...

    def spills(self, code: bytes) -> bool: ...


class CodeSource:
    """`prebuilt` and `used` are by the names that kernels have in a package.

    With a device at hand, `spills` asks its driver. Otherwise they are read from the code.
    """

    def __init__(
        self,
        backend: Emitter,
        target: Target,
        prebuilt: Mapping[str, bytes],
        spills: Callable[[Shader], int] | None = None,
    ) -> None:
        self._spills = spills or (lambda shader: backend.spills(shader.code))
        self.tuned: Mapping[str, Tuned] = {}
        """These are the schedules that tuning chose, by problem."""
        self.offers: dict[Schedule, list[Schedule]] = {}
        """Each schedule that was picked was picked from these."""
        self._backend, self._target, self._prebuilt = backend, target, prebuilt
        self._compiled: dict[str, bytes] = {}
        self.used: dict[str, bytes] = {}

    def _name(self, kernel: Kernel) -> str:
        folder = self._target.architecture or self._backend.name
        return f"{KERNELS}{folder}/{kernel.name}_{kernel.key}{SUFFIXES.get(self._backend.name, '')}"

    def _compile(self, kernel: Kernel) -> bytes:
        if kernel.key not in self._compiled:
            try:
                self._compiled[kernel.key] = self._backend.compile(kernel, self._target)
            except DeviceError as error:
                raise CompileError(str(error)) from error
        return self._compiled[kernel.key]

    def shader(self, kernel: Kernel) -> Shader:
        name = self._name(kernel)
        self.used[name] = self._prebuilt.get(name) or self._compile(kernel)
        return _shader(kernel, self.used[name])

    def pick(self, schedules: Iterable[AnySchedule]) -> AnySchedule | None:
        if not (listed := list(schedules)):
            return None
        chosen = self._best(listed, self.tuned.get(problem_of(listed)) if self.tuned else None)
        self.offers[chosen] = list(listed)
        return chosen

    def _best(self, listed: list[AnySchedule], tuned: Tuned | None) -> AnySchedule:
        """Take the first prebuilt one, or the tuned one, or the first that spills the least.

        Schedules only estimate their registers, and each compiler needs a different number. Matrix units
        are worth more than spills cost, so they are not given up for that.
        """
        if self._prebuilt:
            for schedule in listed:
                # What was built for a card without matrix units must not keep this one from using its own.
                is_peer = schedule.uses_matrix_units == listed[0].uses_matrix_units
                if is_peer and self._name(schedule.kernel) in self._prebuilt:
                    return schedule
        if tuned and (found := tuned.among(listed)):
            return found
        if len(listed) == 1:
            return listed[0]
        spills: dict[AnySchedule, int] = {}
        for schedule in listed:
            if listed[0].uses_matrix_units and not schedule.uses_matrix_units:
                break
            spills[schedule] = self._spills(_shader(schedule.kernel, self._compile(schedule.kernel)))
            if not spills[schedule]:
                break
        return min(spills, key=spills.__getitem__)


def _shader(kernel: Kernel, code: bytes) -> Shader:
    buffers = tuple(Parameter(each.name, each.writable, each.uniform) for each in kernel.buffers)
    return Shader(kernel.name, kernel.key, kernel.workgroup_size, buffers, kernel.matrix, code)
