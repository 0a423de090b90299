"""An open WebGPU device and what it holds."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import wgpu
from wgpu.backends.wgpu_native import lib

from d4r.device.contract import (
    Buffer,
    Command,
    Device,
    Direction,
    Download,
    Launch,
    Program,
    Recording,
    Staging,
    Upload,
)
from d4r.errors import DeviceError
from d4r_shaders import Kernel, Target


@contextmanager
def _checked(action: str) -> Iterator[None]:
    try:
        yield
    except (wgpu.GPUError, wgpu.GPUPipelineError, RuntimeError) as error:
        raise DeviceError(f"wgpu could not {action}: {' '.join(str(error).split())}") from error


class _Buffer(Buffer):
    def __init__(self, device: Any, size: int, usage: str) -> None:
        with _checked(f"allocate {size / 1e6:.1f} MB"):
            self.handle = device.create_buffer(size=size, usage=usage)

    def close(self) -> None:
        self.handle.destroy()


class _UploadStaging(Staging):
    """Plain memory: the queue has its own staging, which it fills when the upload is submitted."""

    def __init__(self, size: int) -> None:
        self.content = bytearray(size)

    @contextmanager
    def mapped(self) -> Iterator[memoryview]:
        yield memoryview(self.content)

    def close(self) -> None:
        self.content = bytearray()


class _DownloadStaging(_Buffer, Staging):
    @contextmanager
    def mapped(self) -> Iterator[memoryview]:
        with _checked("read a result"):
            self.handle.map_sync("READ")
        try:
            yield self.handle.read_mapped(copy=False)
        finally:
            self.handle.unmap()


class _Program(Program):
    def __init__(self, device: Any, kernel: Kernel, code: bytes) -> None:
        types = ["storage" if buffer.writable else "read-only-storage" for buffer in kernel.buffers]
        entries = [
            {"binding": at, "visibility": "COMPUTE", "buffer": {"type": each}}
            for at, each in enumerate(types)
        ]
        with _checked(f"compile {kernel.name}"):
            self.group_layout = device.create_bind_group_layout(entries=entries)
            self.pipeline = device.create_compute_pipeline(
                layout=device.create_pipeline_layout(bind_group_layouts=[self.group_layout]),
                compute={"module": device.create_shader_module(code=code.decode()), "entry_point": "main"},
            )

    def close(self) -> None:
        self.pipeline = self.group_layout = None


class _Recording(Recording):
    """WebGPU's command buffers run only once, so the bind groups are kept and the commands encoded anew."""

    def __init__(self, device: Any, commands: Sequence[Command], timed: bool) -> None:
        self._device, self._commands = device, commands
        self._done: Any = None
        self._queries: Any = None
        if timed and "timestamp-query" not in device.features:
            raise DeviceError("this wgpu device has no timestamps")
        with _checked("record commands"):
            self._groups = [self._bind(command) for command in commands if isinstance(command, Launch)]
            if timed and self._groups:
                self._queries = device.create_query_set(type="timestamp", count=len(self._groups) + 1)

    def _bind(self, launch: Launch) -> Any:
        assert isinstance(launch.program, _Program)
        entries = []
        for at, (buffer, offset, size) in enumerate(launch.bindings):
            assert isinstance(buffer, _Buffer)
            entries.append(
                {"binding": at, "resource": {"buffer": buffer.handle, "offset": offset, "size": size}}
            )
        return self._device.create_bind_group(layout=launch.program.group_layout, entries=entries)

    def submit(self) -> None:
        queue, launched = self._device.queue, 0
        with _checked("submit work"):
            encoder = self._device.create_command_encoder()
            for command in self._commands:
                match command:
                    case Upload(staging=_UploadStaging() as staging, buffer=_Buffer() as buffer):
                        queue.write_buffer(buffer.handle, 0, staging.content)
                    case Download(buffer=_Buffer() as buffer, staging=_DownloadStaging() as staging):
                        encoder.copy_buffer_to_buffer(
                            buffer.handle, 0, staging.handle, 0, staging.handle.size
                        )
                    case Launch(program=_Program() as program, grid=grid):
                        compute = encoder.begin_compute_pass(timestamp_writes=self._timestamps(launched))
                        compute.set_pipeline(program.pipeline)
                        compute.set_bind_group(0, self._groups[launched])
                        compute.dispatch_workgroups(*grid)
                        compute.end()
                        launched += 1
            queue.submit([encoder.finish()])
            self._done = queue.on_submitted_work_done_async()

    def _timestamps(self, launch: int) -> dict[str, Any] | None:
        if self._queries is None:
            return None
        start = {} if launch else {"beginning_of_pass_write_index": 0}
        return {"query_set": self._queries, "end_of_pass_write_index": launch + 1, **start}

    def wait(self) -> None:
        if self._done is not None:
            with _checked("finish its work"):
                self._done.sync_wait()
            self._done = None

    def launch_seconds(self) -> list[float]:
        if self._queries is None:
            return []
        count, queue = self._queries.count, self._device.queue
        with (
            _checked("read timestamps"),
            _Buffer(self._device, 8 * count, "QUERY_RESOLVE|COPY_SRC") as resolved,
        ):
            encoder = self._device.create_command_encoder()
            encoder.resolve_query_set(self._queries, 0, count, resolved.handle, 0)
            queue.submit([encoder.finish()])
            ticks = queue.read_buffer(resolved.handle).cast("Q").tolist()
        # wgpu leaves timestamps in the driver's ticks, and its Python layer does not offer their length.
        tick_seconds = lib.wgpuQueueGetTimestampPeriod(queue._internal) * 1e-9
        return [(end - start) * tick_seconds for start, end in pairwise(ticks)]

    def close(self) -> None:
        self._groups, self._queries = [], None


class WgpuDevice(Device):
    def __init__(self, adapter: Any, target: Target) -> None:
        # Limits that are not named would be raised to the adapter's best.
        limits = {
            "max-storage-buffer-binding-size": target.binding_size,
            "max-buffer-size": max(target.binding_size, 256 << 20),
            "max-storage-buffers-per-shader-stage": 8,
            "max-compute-workgroup-storage-size": target.workgroup_memory,
            "max-compute-invocations-per-workgroup": target.workgroup_size,
            "max-compute-workgroup-size-x": target.workgroup_size,
            "max-compute-workgroups-per-dimension": target.grid_size,
        }
        features = list(adapter.features & {"timestamp-query"})
        with _checked(f"open {adapter.info['device']}"):
            self.handle = adapter.request_device_sync(required_features=features, required_limits=limits)

    def allocate(self, size: int) -> Buffer:
        return _Buffer(self.handle, size, "STORAGE|COPY_SRC|COPY_DST")

    def allocate_staging(self, size: int, direction: Direction) -> Staging:
        if direction == "upload":
            return _UploadStaging(size)
        return _DownloadStaging(self.handle, size, "MAP_READ|COPY_DST")

    def load(self, kernel: Kernel, code: bytes) -> Program:
        return _Program(self.handle, kernel, code)

    def record(self, commands: Sequence[Command], *, timed: bool = False) -> Recording:
        return _Recording(self.handle, commands, timed)

    def close(self) -> None:
        self.handle.destroy()
        # It and its queue refer to each other, and would hold the driver's memory until a full collection.
        self.handle._release()
