"""A plan on a device: first its programs and weights, then its buffers and recordings for one size."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from d4r.plan import Plan
from d4r.plan.plan import BINDING_ALIGNMENT, INPUT_BUFFER, OUTPUT_BUFFER, Stored
from d4r.runtime.device import (
    Binding,
    Command,
    Device,
    Download,
    Launch,
    Program,
    Recording,
    Staging,
    Upload,
)
from d4r_kernels.index import round_up


def run_now(device: Device, *commands: Command) -> None:
    with device.record(commands) as recording:
        try:
            recording.submit()
        finally:
            recording.wait()


def _upload_together(device: Device, blocks: Sequence[bytes], owner: ExitStack) -> list[Binding]:
    """Put small arrays into one buffer: drivers limit the number of allocations, and each one is slow."""
    if not blocks:
        return []
    padded = [block.ljust(round_up(len(block), BINDING_ALIGNMENT), b"\0") for block in blocks]
    content = b"".join(padded)
    buffer = owner.enter_context(device.allocate(len(content)))
    with device.allocate_staging(len(content), "upload") as staging:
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
        bindings = iter(_upload_together(device, blocks, owner))
        self.data = [{name: next(bindings) for name in stage.data} for stage in plan.stages]


class Lane(NamedTuple):
    """What one frame in flight has to itself."""

    upload: Staging
    download: Staging
    recordings: list[Recording]

    def submit(self) -> None:
        for recording in self.recordings:
            recording.submit()

    def wait(self) -> None:
        for recording in self.recordings:
            recording.wait()


class SizedPlan:
    """The buffers and launches for one picture size. `owner` releases it."""

    def __init__(self, loaded: LoadedPlan, width: int, height: int, owner: ExitStack) -> None:
        self.plan, self.width, self.height = loaded.plan, width, height
        self._device, self._owner = loaded.device, owner
        plan = self.plan
        self._buffers = [
            Binding(owner.enter_context(self._device.allocate(size)), 0, size)
            for size in plan.layout(width, height).buffer_bytes
        ]
        sizes = _upload_together(self._device, [stage.sizes(width, height) for stage in plan.stages], owner)
        self._launches = []
        for stage, data, stage_sizes in zip(plan.stages, loaded.data, sizes, strict=True):
            kernel = stage.schedule.kernel
            tensors = {name: self._buffers[plan.buffers[stored]] for name, stored in stage.tensors.items()}
            named = {"sizes": stage_sizes, **data, **tensors}
            bindings = [named[buffer.name] for buffer in kernel.buffers]
            self._launches.append(Launch(loaded.programs[kernel.key], bindings, stage.grid(width, height)))

    def new_lane(self, submission_flops: float, *, timed: bool = False) -> Lane:
        """Record a frame, as submissions that each do at most so much work."""
        device, keep = self._device, self._owner.enter_context
        source, result = self._buffers[INPUT_BUFFER], self._buffers[OUTPUT_BUFFER]
        upload = keep(device.allocate_staging(source.size, "upload"))
        download = keep(device.allocate_staging(result.size, "download"))
        batches: list[list[Command]] = [[Upload(upload, source.buffer)]]
        work = 0
        for stage, launch in zip(self.plan.stages, self._launches, strict=True):
            flops = stage.flops * self.width * self.height
            if work and work + flops > submission_flops:
                batches.append([])
                work = 0
            batches[-1].append(launch)
            work += flops
        batches[-1].append(Download(result.buffer, download))
        return Lane(upload, download, [keep(device.record(batch, timed=timed)) for batch in batches])

    def step_through(self, window: NDArray[Any]) -> Iterator[tuple[str, NDArray[Any]]]:
        device, source = self._device, self._buffers[INPUT_BUFFER]
        with device.allocate_staging(source.size, "upload") as staging:
            with self.view(staging, self.plan.source) as staged:
                staged[...] = window
            run_now(device, Upload(staging, source.buffer))
        for stage, launch in zip(self.plan.stages, self._launches, strict=True):
            result = stage.result
            with device.allocate_staging(result.bytes(self.width, self.height), "download") as staging:
                run_now(device, launch, Download(self._buffers[self.plan.buffers[result]].buffer, staging))
                with self.view(staging, result) as values:
                    copy = values.astype(np.float32)
            yield result.node, copy

    @contextmanager
    def view(self, staging: Staging, stored: Stored) -> Iterator[NDArray[Any]]:
        """A tensor as it lies in staging memory, without its padding."""
        tensor = stored.tensor
        width, height = self.width * stored.scale, self.height * stored.scale
        element = np.dtype(tensor.element)
        shape = (height, tensor.pitch(width), tensor.pixel_bytes // element.itemsize)
        with staging.mapped() as memory:
            yield np.ndarray(shape, element, memory)[:, :width, : tensor.channels]
