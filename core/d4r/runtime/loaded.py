"""A plan's programs and weights on a device."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import TypeVar

import numpy as np

from d4r.compiler import Plan
from d4r.compiler.plan import BINDING_ALIGNMENT
from d4r.device.contract import Binding, Command, Device, Launch, Program, Upload
from d4r.errors import DeviceError
from d4r.runtime.runner import OutOfMemoryError
from d4r_kernels.index import round_up

Held = TypeVar("Held")


def allocated(allocate: Callable[..., Held], *arguments: object) -> Held:
    """Drivers differ in how they say that memory has run out, so any failure here is taken for that."""
    try:
        return allocate(*arguments)
    except (DeviceError, MemoryError) as error:
        raise OutOfMemoryError(str(error) or "out of memory") from error


def run_now(device: Device, *commands: Command) -> None:
    with device.record(commands) as recording:
        try:
            recording.submit()
        finally:
            recording.wait()


def upload_together(device: Device, blocks: Sequence[bytes], owner: ExitStack) -> list[Binding]:
    """Put small arrays into one buffer: drivers limit the number of allocations, and each one is slow."""
    if not blocks:
        return []
    padded = [block.ljust(round_up(len(block), BINDING_ALIGNMENT), b"\0") for block in blocks]
    content = b"".join(padded)
    buffer = owner.enter_context(allocated(device.allocate, len(content)))
    with allocated(device.allocate_staging, len(content), "upload") as staging:
        with staging.mapped() as memory:
            memory[:] = content
        run_now(device, Upload(staging, buffer))
    offsets = np.cumsum([0, *map(len, padded)]).tolist()
    return [Binding(buffer, offset, len(block)) for offset, block in zip(offsets, padded, strict=False)]


class LoadedPlan:
    """The part that every picture size shares. `code` is by kernel key. `owner` releases it."""

    def __init__(self, plan: Plan, device: Device, code: Mapping[str, bytes], owner: ExitStack) -> None:
        self.plan, self.device = plan, device
        self.programs: dict[str, Program] = {
            key: owner.enter_context(device.load(kernel, code[key])) for key, kernel in plan.kernels.items()
        }
        blocks = [block for stage in plan.stages for block in stage.data.values()]
        bindings = iter(upload_together(device, blocks, owner))
        self.data = [{name: next(bindings) for name in stage.data} for stage in plan.stages]
        if preparations := list(self._preparations()):
            run_now(device, *preparations)

    def _preparations(self) -> Iterator[Launch]:
        for stage, data in zip(self.plan.stages, self.data, strict=True):
            for schedule, start, vectors in stage.schedule.preparations:
                part = data["weights"]._replace(offset=data["weights"].offset + 16 * start, size=16 * vectors)
                yield Launch(self.programs[schedule.kernel.key], [part], schedule.grid(vectors, 1))
