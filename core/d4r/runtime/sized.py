"""A loaded plan's buffers and recordings for one size."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from d4r.compiler.plan import Stored
from d4r.device.contract import Binding, Command, Direction, Download, Launch, Recording, Staging, Upload
from d4r.graph import FrameValues, Sizes
from d4r.graph.ops import Floats
from d4r.runtime.loaded import LoadedPlan, allocated, run_now, upload_together
from d4r.runtime.runner import Step
from d4r_kernels.frame import frame_bytes, pack_frame


class Lane(NamedTuple):
    """What one frame in flight has to itself."""

    uploads: dict[Stored, Staging]
    frame: Staging | None
    downloads: dict[str, Staging]
    overflow: Staging | None
    recordings: list[Recording]

    def has_overflowed(self) -> bool:
        if not self.overflow:
            return False
        with self.overflow.mapped() as memory:
            return any(memory)

    def submit(self) -> None:
        for recording in self.recordings:
            recording.submit()

    def wait(self) -> None:
        for recording in self.recordings:
            recording.wait()


class SizedPlan:
    """`owner` releases it. `parity` is that of the frame's number, which decides where the state lies."""

    def __init__(self, loaded: LoadedPlan, sizes: Sizes, owner: ExitStack) -> None:
        self.plan, self.sizes, self._loaded = loaded.plan, sizes, loaded
        self._device, self._owner = loaded.device, owner
        layout = self.plan.layout(sizes)
        self._offsets = layout.offsets
        self._buffers = [self._allocate(size) for size in layout.buffer_bytes]
        bound = self.plan.buffer_names
        self._overflow = {"overflow": self._allocate(16)} if "overflow" in bound else {}
        self._frame = (
            {"frame": self._allocate(frame_bytes(len(self.plan.value_names)))} if "frame" in bound else {}
        )
        blocks = [stage.sizes(sizes, layout.offsets) for stage in self.plan.stages]
        self._stage_sizes = upload_together(self._device, blocks, owner)

    def _allocate(self, size: int) -> Binding:
        return Binding(self._owner.enter_context(allocated(self._device.allocate, size)), 0, size)

    def _buffer(self, stored: Stored, parity: int) -> Binding:
        buffers, _, twins = self.plan.placement
        return self._buffers[twins.get(buffers[stored], buffers[stored]) if parity else buffers[stored]]

    def _launches(self, parity: int) -> Iterator[Launch]:
        for stage, data, sizes in zip(self.plan.stages, self._loaded.data, self._stage_sizes, strict=True):
            kernel = stage.schedule.kernel
            tensors = {name: self._buffer(stored, parity) for name, stored in stage.bindings.items()}
            named = {"sizes": sizes, **self._frame, **self._overflow, **data, **tensors}
            bindings = [named[buffer.name] for buffer in kernel.buffers]
            yield Launch(self._loaded.programs[kernel.key], bindings, stage.workgroups(self.sizes))

    def new_lane(
        self, inputs: Iterable[str], parity: int, submission_flops: float, *, timed: bool = False
    ) -> Lane:
        """Record a frame, as submissions that each do at most so much work."""
        device, keep = self._device, self._owner.enter_context
        sources = {self.plan.stored[name]: self._buffer(self.plan.stored[name], parity) for name in inputs}
        staged = {
            binding: keep(allocated(device.allocate_staging, binding.size, "upload"))
            for binding in dict.fromkeys((*sources.values(), *self._frame.values()))
        }
        results = {name: self._buffer(stored, parity) for name, stored in self.plan.outputs.items()}
        fetched = {
            name: keep(allocated(device.allocate_staging, each.size, "download"))
            for name, each in results.items()
        }
        batches: list[list[Command]] = [
            [Upload(staging, binding.buffer) for binding, staging in staged.items()]
        ]
        overflow, downloads = None, [Download(each.buffer, fetched[name]) for name, each in results.items()]
        for flag in self._overflow.values():
            zeros, overflow = (
                keep(allocated(device.allocate_staging, flag.size, way)) for way in get_args(Direction)
            )
            with zeros.mapped() as memory:
                memory[:] = bytes(flag.size)
            batches[0].append(Upload(zeros, flag.buffer))
            downloads.append(Download(flag.buffer, overflow))
        work = 0
        for stage, launch in zip(self.plan.stages, self._launches(parity), strict=True):
            if work and work + stage.flops(self.sizes) > submission_flops:
                batches.append([])
                work = 0
            batches[-1].append(launch)
            work += stage.flops(self.sizes)
        batches[-1] += downloads
        return Lane(
            {stored: staged[binding] for stored, binding in sources.items()},
            staged[self._frame["frame"]] if self._frame else None,
            fetched,
            overflow,
            [keep(device.record(batch, timed=timed)) for batch in batches],
        )

    @contextmanager
    def view(self, staging: Staging, stored: Stored) -> Iterator[NDArray[Any]]:
        """A tensor's elements, in staging memory that is laid out as its buffer is."""
        tensor, (width, height) = stored.tensor, stored.grid.size(self.sizes)
        shape = (height, tensor.pitch(width), tensor.pixel_elements)
        with staging.mapped() as memory:
            yield np.ndarray(shape, tensor.element, memory, self._offsets[stored])[:, :width]

    def stage_frame(self, staging: Staging, frame: FrameValues) -> None:
        values = dict(vars(frame))
        values["values"] = [frame.values[name] for name in self.plan.value_names]
        render, output = values.pop("sizes")
        with staging.mapped() as memory:
            memory[:] = pack_frame(render=render, output=output, **values)

    # The rest is for looking inside a frame, and is not quick.

    def read(self, stored: Stored, parity: int) -> Floats:
        with self._device.allocate_staging(
            self._offsets[stored] + stored.bytes(self.sizes), "download"
        ) as staging:
            run_now(self._device, Download(self._buffer(stored, parity).buffer, staging))
            with self.view(staging, stored) as elements:
                return stored.tensor.decode(elements)

    def write(self, tensors: Mapping[str, Floats], parity: int) -> None:
        """Tensors that share a buffer must come together."""
        with ExitStack() as held:
            staged: dict[Binding, Staging] = {}
            for name, values in tensors.items():
                stored = self.plan.stored[name]
                binding = self._buffer(stored, parity)
                if binding not in staged:
                    staged[binding] = held.enter_context(
                        self._device.allocate_staging(binding.size, "upload")
                    )
                with self.view(staged[binding], stored) as elements:
                    elements[...] = stored.tensor.encode(values)
            run_now(self._device, *(Upload(staging, binding.buffer) for binding, staging in staged.items()))

    def step_through(self, frame: FrameValues, inputs: Mapping[str, Floats]) -> Iterator[Step]:
        device, seconds = self._device, 0.0
        self.write(inputs, 0)
        for binding in self._frame.values():
            with device.allocate_staging(binding.size, "upload") as staging:
                self.stage_frame(staging, frame)
                run_now(device, Upload(staging, binding.buffer))
        for stage, launch in zip(self.plan.stages, self._launches(0), strict=True):
            with device.record([launch], timed=True) as recording:
                recording.submit()
                recording.wait()
                seconds += sum(recording.launch_seconds())
            if stage.results[0].name in self.plan.stored:  # Or else it is the first half of an operation.
                yield Step(
                    stage.name, {stored.name: self.read(stored, 0) for stored in stage.results}, seconds
                )
                seconds = 0.0
