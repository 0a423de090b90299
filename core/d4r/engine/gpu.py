"""Compiles frames for one device, within its limits, and has a runner replay them."""

import json
import math
import threading
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial

from d4r.compiler import ArraySpec, Compiler, Limits, Plan, Precision, Signature
from d4r.compiler.code import CodeSource
from d4r.compiler.tuned import Tuned
from d4r.device.cache import CacheEntry
from d4r.device.contract import DeviceInfo, Interop
from d4r.device.selection import Choice
from d4r.engine.executor import HOST_BYTES, DeviceExecutor, StageResult
from d4r.engine.frames import Frame
from d4r.engine.room import Room
from d4r.errors import DeviceError, InputError
from d4r.executable import Executable
from d4r.graph import FrameValues, Graph, Sizes
from d4r.graph.ops import Floats
from d4r.graph.preset_k import table_number
from d4r.runtime.dlpack import DeviceArray
from d4r.runtime.instance import MOST_EXECUTABLES, Instance
from d4r.runtime.job import Job
from d4r.runtime.runner import Runner
from d4r_kernels.frame import pack_frame

_LARGEST_BUFFER = 1 << 31
"""Kernels count bytes in a u32."""
_STEPPED_COST = 50
"""A multiply-add of stepped arithmetic takes about so many instructions."""
_SLOTS = 3
"""One frame is uploaded while one is computed and one is downloaded. The host prepares a fourth meanwhile."""
_SHARED_SLOTS, _LIGHT_FLOPS = 6, 1e11
"""More are in flight of light frames that stay on the card. It takes a third of a millisecond to change
from CUDA's work to Vulkan's and back, and several frames then share that."""


def _default_budget(info: DeviceInfo, available: int | None) -> float:
    """Take most of a card's free memory, but only a little of memory that the host needs too."""
    if info.kind != "discrete":
        return available / 4 if available else 1 << 30
    return 0.8 * available if available else info.memory / 2 if info.memory else 1 << 30


def _submission_flops(info: DeviceInfo, exact: bool) -> float:
    """Allow a second's work for the slowest card of a kind: desktops reset a GPU that is busy for two."""
    plain = 3e11 if info.kind == "discrete" else 7e10
    if exact:
        return plain / _STEPPED_COST
    return 2e12 if info.target.matrix and info.kind == "discrete" else plain


class GpuExecutor(DeviceExecutor):
    depth = _SLOTS + 1

    def __init__(
        self,
        choice: Choice,
        memory: int | None,
        tile: int | None,
        prebuilt: Mapping[str, bytes],
        exact: bool = False,
    ) -> None:
        self._choice, self._memory, self._tile = choice, memory, tile
        self.backend, self.name = choice.backend.name, choice.info.name
        self._runner: Runner | None = Runner(*choice)
        target, spills = choice.info.target, partial(choice.backend.spills_on, choice.info)
        self.compiler = Compiler(target, CodeSource(choice.backend, target, prebuilt, spills), exact)
        self._tuned = CacheEntry("tuned, form 1", self.backend, self.name, choice.info.driver)
        self.compiler.code.tuned = self.read_tuned()
        self._executables: dict[tuple[Signature, Precision], tuple[Plan, Executable]] = {}
        self._room, self._has_grown = Room(self.compiler), False
        self._lock = threading.RLock()
        """With several devices, frames are checked in one thread and run in another."""
        self._budget = self._granted = self._needed = math.inf
        """The device may still give so many bytes, and the latest executable needed so many on its own."""
        self._last: tuple[Plan, Executable, FrameValues] | None = None
        """This says where the latest frame left its state."""
        self._given_state: Mapping[str, Floats] = {}

    def read_tuned(self) -> dict[str, Tuned]:
        """Return the schedules that `d4r tune` chose for this device, by problem."""
        return {problem: Tuned(*each) for problem, each in json.loads(self._tuned.read() or "{}").items()}

    def write_tuned(self, tuned: Mapping[str, Tuned]) -> bool:
        """Return whether the cache took them."""
        self._tuned.write(json.dumps(tuned).encode())
        return self.read_tuned() == tuned

    @property
    def runner(self) -> Runner:
        self._runner = self._runner or Runner(*self._choice)
        return self._runner

    @property
    def interop(self) -> Interop | None:
        """A device that does not open fails again at its first job, where it is retried."""
        with suppress(DeviceError):
            return self.runner.interop
        return None

    def _limits(self) -> Limits:
        info, available = self._choice.info, None
        with suppress(DeviceError):
            available = None if self._memory else self.runner.available_bytes()
        self._budget = min(self._memory or _default_budget(info, available), self._granted)
        largest = min(info.target.binding_size, _LARGEST_BUFFER)
        return Limits(
            self._budget, largest, info.target.grid_size, _submission_flops(info, self.compiler.exact)
        )

    def check(self, frame: Frame) -> tuple[Plan, Executable]:
        signature = frame.signature
        if found := self._executables.get(key := (signature, frame.precision)):
            return found
        with self._lock:
            plan = self.compiler.plan(signature.graph, frame.precision, signature.io, signature.wide)
            if signature.graph.state:
                before = self._room.size
                found = plan, self._room.compile(plan, signature, self._limits())
                if before not in (None, self._room.size):
                    self._executables, self._has_grown = {}, True
            else:
                found = plan, self.compiler.compile(plan, signature, self._limits(), self._tile, HOST_BYTES)
            self._executables = dict([*self._executables.items(), (key, found)][-MOST_EXECUTABLES:])
            return found

    def start(self, frame: Frame, job: Job) -> None:
        with self._lock:
            (plan, executable), parity = self.check(frame), frame.values.number % 2
            self.runner.budget = self._budget
            if not self._last or self._last[1] is not executable:
                # What others hold is released before the next attempt, which may be enough.
                self._needed = math.inf if self._last else executable.device_bytes
                is_light = sum(stage.flops(frame.values.sizes) for stage in plan.stages) < _LIGHT_FLOPS
                self.depth = 1 + (
                    _SHARED_SLOTS if is_light and isinstance(frame.out, DeviceArray) else _SLOTS
                )
                if executable.twins and not (frame.values.reset or self.runner.keeps_state_for(executable)):
                    self.runner.finish()
                    self._given_state = self.read_state()
            if self._has_grown:
                self.runner.unload()
                self._has_grown = False
            if self._given_state and not frame.values.reset:
                self.runner.finish()
                _write(self.runner.load(executable), plan, self._given_state, parity)
            self.runner.start(
                executable,
                job,
                packed_values(plan, frame.values) if executable.values else b"",
                parity,
                self.depth - 1,
            )
            self._last, self._given_state = (plan, executable, frame.values), {}

    def finish(self, job: Job) -> None:
        with self._lock:
            self.runner.finish(job)

    def abandon(self) -> None:
        if self._runner:
            self._runner.abandon()

    def close(self, *, wait: bool = True) -> None:
        if self._runner:
            self._runner.close(wait=wait)
            self.progress += self._runner.progress
        self._last = self._runner = None

    def shrink(self) -> None:
        self._granted, self._executables = min(self._granted, self._needed / 2), {}
        self._room = Room(self.compiler, grows_ahead=False)

    def forget_shortage(self) -> None:
        self._granted, self._executables = math.inf, {}

    def read_state(self) -> dict[str, Floats]:
        if self._given_state or not self._last:
            return dict(self._given_state)
        plan, executable, last = self._last
        instance = self.runner.load(executable)
        return {
            previous: _read(instance, plan, source, last.sizes, last.number % 2)
            for previous, source in plan.graph.state.items()
        }

    def write_state(self, state: Mapping[str, Floats]) -> None:
        self._given_state = state

    def step_through(
        self, graph: Graph, precision: Precision, frame: FrameValues, inputs: Mapping[str, Floats]
    ) -> Iterator[StageResult]:
        types = Signature(
            graph,
            frame.sizes,
            tuple((name, ArraySpec("float32", 0)) for name in (*graph.inputs, *graph.outputs)),
        )
        plan = self.compiler.plan(graph, precision, types.io)
        tensors = {name: plan.stored[name].tensor for name, _ in types.arrays}
        arrays = tuple((name, ArraySpec(each.element, each.pixel_elements)) for name, each in tensors.items())
        executable = self.compiler.compile(
            plan, types._replace(arrays=arrays), self._limits()._replace(flops=math.inf)
        )
        if not executable.tensors:
            raise InputError("a frame of this size does not fit the device whole")
        self.runner.finish()
        instance = self.runner.load(executable)
        instance.write({port: tensors[port.name].encode(inputs[port.name]) for port in executable.inputs})
        _write(instance, plan, {name: inputs[name] for name in graph.state}, 0)
        instance.set_values(packed_values(plan, frame))
        stages, seconds = iter(plan.stages), 0.0
        stage = next(stages)
        for dispatch in (each for batch in executable.segments[0].batches for each in batch):
            if dispatch.label != stage.name:
                instance.run(dispatch)
                continue
            seconds += instance.run(dispatch, timed=True)
            if stage.nodes and stage.name in plan.stored:  # Or else more of its operation follows.
                results = {
                    each.name: _read(instance, plan, each.name, frame.sizes, 0)
                    for each in stage.results
                    if each.name in plan.stored
                }
                yield StageResult(stage.name, results, seconds)
                seconds = 0.0
            stage = next(stages, stage)


def packed_values(plan: Plan, frame: FrameValues) -> bytes:
    return pack_frame(
        render=frame.sizes.input,
        output=frame.sizes.output,
        number=frame.number,
        reset=frame.reset,
        depth_inverted=frame.depth_inverted,
        jitter=frame.jitter,
        previous_jitter=frame.previous_jitter,
        motion_scale=frame.motion_scale,
        motion_offset=frame.motion_offset,
        values=[frame.values[name] for name in plan.graph.value_names],
        sharpness=frame.sharpness,
        table=table_number(frame.sizes),
        given_exposure=frame.exposing.given,
        own_exposure=frame.exposing.own,
        pre_exposure=frame.exposing.pre_exposure,
        exposure_factor=frame.exposing.factor,
    )


def _read(instance: Instance, plan: Plan, name: str, sizes: Sizes, parity: int) -> Floats:
    port, stored = next(each for each in instance.executable.tensors if each.name == name), plan.stored[name]
    return stored.tensor.decode(instance.read(port, parity)[:, : stored.grid.size(sizes)[0]])


def _write(instance: Instance, plan: Plan, tensors: Mapping[str, Floats], parity: int) -> None:
    ports = (each for each in instance.executable.tensors if each.name in tensors)
    instance.write({port: plan.stored[port.name].tensor.encode(tensors[port.name]) for port in ports}, parity)
