"""Wraps a backend to catch what a right-looking picture can hide.

Every buffer starts poisoned, so a value that was never written shows. Guard bytes lie after it,
and are checked when it is closed. Whatever is still open when the device closes is a leak.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, TypeVar

from d4r.compiler.plan import BINDING_ALIGNMENT
from d4r.device.contract import (
    Backend,
    Binding,
    Buffer,
    Command,
    Device,
    DeviceInfo,
    Direction,
    Download,
    Interop,
    Launch,
    Memory,
    Program,
    Recording,
    Resource,
    Staging,
    Upload,
)
from d4r.executable import Shader
from d4r.runtime.resources import run_now
from d4r_shaders import Kernel, Target

POISON = b"\xff"
"""These bytes are NaN as f16 and as f32."""
GUARD_BYTES = 16 * BINDING_ALIGNMENT

Held = TypeVar("Held", bound=Resource)


class GuardedBackend(Backend):
    """`target_changes` make the devices claim other capabilities, such as tighter limits."""

    name = "guarded"

    def __init__(self, backend: Backend, **target_changes: Any) -> None:
        self._backend, self._target_changes = backend, target_changes
        self.kernels: list[Shader] = []
        """These kernels have been loaded."""
        self.allocations = self.recordings = self.submissions = self.pins = 0
        self.staged_bytes = 0
        """The host has copied so many bytes to or from staging memory."""
        self.held_bytes = self.peak_bytes = 0

    def devices(self) -> Sequence[DeviceInfo]:
        return [
            replace(info, target=replace(info.target, **self._target_changes))
            for info in self._backend.devices()
        ]

    def open(self, info: DeviceInfo) -> Device:
        return _GuardedDevice(self, self._backend.open(self._backend.devices()[info.index]), info.target)

    def compile(self, kernel: Kernel, target: Target) -> bytes:
        passage = kernel.matrix.passage_bytes(kernel.workgroup_size) if kernel.matrix else 0
        assert kernel.workgroup_memory - passage <= target.workgroup_memory
        assert kernel.workgroup_size <= target.workgroup_size
        return self._backend.compile(kernel, target)

    def spills(self, code: bytes) -> bool:
        return self._backend.spills(code)


class _GuardedDevice(Device):
    def __init__(self, counts: GuardedBackend, device: Device, target: Target) -> None:
        self._counts, self._device, self._target = counts, device, target
        self._sizes: dict[Buffer, int] = {}
        self._open: set[Resource] = set()

    def _track(self, resource: Held) -> Held:
        close = resource.close

        def check_and_close() -> None:
            self._open.remove(resource)
            try:
                if isinstance(resource, Buffer) and resource in self._sizes:
                    self._check_guard(resource)
            finally:
                close()

        resource.close = check_and_close  # type: ignore[method-assign]
        self._open.add(resource)
        return resource

    def allocate(self, size: int) -> Buffer:
        assert size > 0 and size % 16 == 0
        buffer = self._device.allocate(size + GUARD_BYTES)
        with self._device.allocate_staging(size + GUARD_BYTES, "upload") as staging:
            with staging.mapped() as memory:
                memory[:] = POISON * len(memory)
            run_now(self._device, Upload(staging, buffer))
        self._sizes[buffer] = size
        self._counts.allocations += 1
        self._counts.held_bytes += size
        self._counts.peak_bytes = max(self._counts.peak_bytes, self._counts.held_bytes)
        return self._track(buffer)

    def _check_guard(self, buffer: Buffer) -> None:
        size = self._sizes.pop(buffer)
        self._counts.held_bytes -= size
        with self._device.allocate_staging(size + GUARD_BYTES, "download") as staging:
            run_now(self._device, Download(buffer, staging))
            with staging.mapped() as memory:
                is_intact = bytes(memory[size:]) == POISON * GUARD_BYTES
        assert is_intact, f"a kernel wrote past the end of a {size}-byte buffer"

    def allocate_staging(self, size: int, direction: Direction) -> Staging:
        self._counts.allocations += 1
        staging = self._track(self._device.allocate_staging(size, direction))
        mapped = staging.mapped

        def count_and_map() -> AbstractContextManager[memoryview]:
            self._counts.staged_bytes += size
            return mapped()

        staging.mapped = count_and_map  # type: ignore[method-assign]
        return staging

    def pin(self, address: int, size: int) -> Memory | None:
        memory = self._device.pin(address, size)
        self._counts.pins += memory is not None
        return memory and self._track(memory)

    def interop(self) -> Interop | None:
        return self._device.interop()

    def free_memory(self) -> int | None:
        return self._device.free_memory()

    def synchronize(self) -> None:
        self._device.synchronize()

    def load(self, kernel: Shader, code: bytes) -> Program:
        assert not self._counts.spills(code), f"{kernel.name} spills registers"
        self._counts.kernels.append(kernel)
        return self._track(self._device.load(kernel, code))

    def _with_guard(self, binding: Binding) -> Binding:
        """A driver may drop a write outside its binding, so the guard has to lie inside."""
        assert binding.size <= self._target.binding_size and binding.offset % BINDING_ALIGNMENT == 0
        assert binding.size % 16 == 0
        is_last = binding.offset + binding.size == self._sizes[binding.buffer]
        return binding._replace(size=binding.size + GUARD_BYTES) if is_last else binding

    def record(self, commands: Sequence[Command], *, timed: bool = False) -> Recording:
        guarded = []
        for command in commands:
            if isinstance(command, Launch):
                assert 1 <= min(command.grid) <= max(command.grid) <= self._target.grid_size
                command = command._replace(bindings=[self._with_guard(each) for each in command.bindings])
            guarded.append(command)
        return self._counted(self._device.record(guarded, timed=timed))

    def record_copies(self, commands: Sequence[Command], direction: Direction) -> Recording:
        return self._counted(self._device.record_copies(commands, direction))

    def _counted(self, recording: Recording) -> Recording:
        self._counts.recordings += 1
        submit = recording.submit

        def count_and_submit(*arguments: Any) -> None:
            self._counts.submissions += 1
            submit(*arguments)

        recording.submit = count_and_submit  # type: ignore[method-assign]
        return self._track(recording)

    def close(self) -> None:
        leaked = list(self._open)
        self._device.close()
        assert not leaked
