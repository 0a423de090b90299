"""A d4r plugin with a backend and a model format. The backend is slow: it waits at each step."""

import threading
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

import d4r
from d4r import plugin

D4R_CONTRACT = 1


class Buffer(plugin.Buffer):
    def __init__(self, gpu: Any, size: int) -> None:
        self.handle = gpu.create_buffer(size=size, usage="STORAGE|COPY_SRC|COPY_DST")

    def close(self) -> None:
        self.handle.destroy()


class Staging(plugin.Staging):
    def __init__(self, size: int) -> None:
        self.content = memoryview(bytearray(size))

    def mapped(self) -> AbstractContextManager[memoryview]:
        return nullcontext(self.content)

    def close(self) -> None:
        pass


class Program(plugin.Program):
    def __init__(self, gpu: Any, code: bytes) -> None:
        module = gpu.create_shader_module(code=code.decode())
        self.pipeline = gpu.create_compute_pipeline(layout="auto", compute={"module": module})

    def close(self) -> None:
        del self.pipeline


class Recording(plugin.Recording):
    def __init__(self, gpu: Any, commands: Sequence[plugin.Command]) -> None:
        self._gpu, self._commands = gpu, commands
        self._seconds: list[float] = []

    def submit(self) -> None:
        self._seconds = []
        for command in self._commands:
            match command:
                case plugin.Upload(Staging() as staging, Buffer() as buffer):
                    self._gpu.queue.write_buffer(buffer.handle, 0, staging.content)
                case plugin.Download(Buffer() as buffer, Staging() as staging):
                    staging.content[:] = self._gpu.queue.read_buffer(buffer.handle, 0, len(staging.content))
                case plugin.Launch(Program() as program, bindings, grid):
                    started = time.perf_counter()
                    self._launch(program.pipeline, bindings, grid)
                    self._seconds.append(time.perf_counter() - started)

    def _launch(self, pipeline: Any, bindings: Sequence[Any], grid: tuple[int, int, int]) -> None:
        entries = [
            {"binding": place, "resource": {"buffer": buffer.handle, "offset": offset, "size": size}}
            for place, (buffer, offset, size) in enumerate(bindings)
        ]
        group = self._gpu.create_bind_group(layout=pipeline.get_bind_group_layout(0), entries=entries)
        encoder = self._gpu.create_command_encoder()
        work = encoder.begin_compute_pass()
        work.set_pipeline(pipeline)
        work.set_bind_group(0, group)
        work.dispatch_workgroups(*grid)
        work.end()
        self._gpu.queue.submit([encoder.finish()])
        self._gpu.queue.read_buffer(bindings[0].buffer.handle, 0, 4)  # Returns once the launch has ended.

    def wait(self) -> None:
        pass

    def launch_seconds(self) -> list[float]:
        return self._seconds

    def close(self) -> None:
        pass


class Device(plugin.Device):
    def __init__(self, gpu: Any) -> None:
        self._gpu = gpu

    def allocate(self, size: int) -> Buffer:
        return Buffer(self._gpu, size)

    def allocate_staging(self, size: int, direction: plugin.Direction) -> Staging:
        return Staging(size)

    def load(self, kernel: plugin.Kernel, code: bytes) -> Program:
        return Program(self._gpu, code)

    def record(self, commands: Sequence[plugin.Command], *, timed: bool = False) -> Recording:
        return Recording(self._gpu, commands)

    def close(self) -> None:
        self._gpu.destroy()


_SEARCHING = threading.Lock()


def _adapter() -> Any:
    with _SEARCHING:  # A cache alone lets threads that come together each search.
        return _search()


@cache
def _search() -> Any:
    import wgpu
    from wgpu.backends.wgpu_native.extras import set_instance_extras

    # Leave OpenGL out: wgpu aborts the process if two threads probe it at once. It is too late for that if
    # the program has used wgpu already, so there is also only this one search.
    with suppress(RuntimeError):
        set_instance_extras(backends=["Primary"])
    for adapter in wgpu.gpu.enumerate_adapters_sync():
        if adapter.info["backend_type"] != "OpenGL":
            return adapter
    raise plugin.UnavailableError("wgpu finds no device; install a graphics driver")


class ExampleBackend(plugin.Backend):
    name = "example"

    def devices(self) -> Sequence[plugin.DeviceInfo]:
        info = _adapter().info
        is_software = info["adapter_type"] == "CPU"
        kind = "software" if is_software else "integrated"
        # A target's defaults are WebGPU's.
        target = plugin.Target(software=is_software)
        return [plugin.DeviceInfo(index=0, name=info["device"], kind=kind, driver="wgpu", target=target)]

    def open(self, info: plugin.DeviceInfo) -> Device:
        return Device(_adapter().request_device_sync())

    def compile(self, kernel: plugin.Kernel, target: plugin.Target) -> bytes:
        return plugin.emit_wgsl(kernel).encode()


@plugin.hookimpl
def d4r_backends() -> Sequence[plugin.Backend]:
    return [ExampleBackend()]


@plugin.hookimpl
def d4r_load_model(path: Path) -> d4r.Model | None:
    """A checkpoint's weights, saved with `numpy.savez`."""
    if path.suffix != ".npz":
        return None
    try:
        with np.load(path, allow_pickle=False) as weights:
            return plugin.model_from_weights(path.stem, dict(weights))
    except (ValueError, EOFError, BadZipFile) as error:
        raise d4r.InputError(f"it is not a whole .npz file ({error})") from None
