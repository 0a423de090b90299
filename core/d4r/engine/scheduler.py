"""The queue of frames in flight, and the one loop that redoes them after a fault."""

import time
import warnings
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import replace

from d4r.engine.executor import DeviceExecutor, Executor
from d4r.engine.frames import Frame
from d4r.engine.history import History
from d4r.engine.multi_device import MultiDevice
from d4r.engine.precision import PrecisionPolicy
from d4r.errors import AccuracyWarning, CompileError, DeviceError, Error, InputError, OutOfMemoryError
from d4r.runtime.dlpack import DeviceArray
from d4r.runtime.job import HalfOverflowError, Job

PAUSES = (0.0, 2.0)
"""Each attempt to reopen a device waits so many seconds. A desktop takes a while to reset its driver."""
_MOST_SHORTAGES = 3
"""One of several devices drops out once it has run out of memory more often, since it would only lag."""
_BANDS_FOR_EACH_DEVICE, SMALLEST_BAND = 3, 1 << 21
"""Several devices share a picture if it has more input pixels than a 1080p frame."""


class Scheduler:
    """A frame's inputs must stay as they are until it is done."""

    def __init__(
        self, devices: Sequence[DeviceExecutor], precision: PrecisionPolicy, history: History
    ) -> None:
        self.executor: Executor = MultiDevice(devices) if devices[1:] else devices[0]
        self._devices = self.executor.members if isinstance(self.executor, MultiDevice) else list(devices)
        self._precision, self._history = precision, history
        self._in_flight: deque[Frame] = deque()
        self._waiting: deque[tuple[Frame, Job]] = deque()
        """These jobs of those frames have yet to be started."""
        self._frames_done = 0
        self._progress_at_fault: Counter[DeviceExecutor] = Counter()
        self._failures: Counter[DeviceExecutor] = Counter()
        self._shortages: Counter[DeviceExecutor] = Counter()

    def check(self, frame: Frame) -> object:
        """Decide a frame's precision and its bands, and refuse it if it cannot be cut to fit."""
        self._precision.apply(frame)
        if self._devices[1:] and not frame.jobs:
            graph, (width, height) = frame.signature.graph, frame.signature.sizes.input
            bands = min(-(-width * height // SMALLEST_BAND), _BANDS_FOR_EACH_DEVICE * len(self._devices))
            if graph.is_local and all(axis.is_local for axis in graph.axes):
                frame.signature = frame.signature._replace(bands=bands)
        return self.executor.check(frame)

    def submit(self, frame: Frame) -> None:
        self.check(frame)
        self._precision.latest = frame.precision
        if frame.signature.graph.is_temporal:
            frame.values = self._history.advance(frame.values)
        frame.jobs = [
            Job(frame.inputs, frame.outputs, band, frame.is_alone, seconds=frame.seconds)
            for band in range(frame.signature.bands)
        ]
        self._queue(frame)
        self._work()

    def _queue(self, frame: Frame) -> None:
        self._in_flight.append(frame)
        self._waiting += [(frame, job) for job in frame.jobs if not job.is_done]

    def complete(self, frame: Frame | None = None) -> None:
        """Finish the frames up to this one, or all. One that another's fault dropped is run again."""
        if frame and not frame.is_done and frame not in self._in_flight:
            self._queue(frame)
        if self._in_flight and not (frame and frame.is_done):
            self._work(frame or self._in_flight[-1])

    def is_running(self, frame: Frame) -> bool:
        """Say whether a frame is on the device, after one whose result the host has seen to be right."""
        return self._frames_done > 0 and frame in self._in_flight

    @property
    def owes_results(self) -> bool:
        """This is true while results on the card, which `run` does not wait for, are unfinished."""
        return any(isinstance(frame.out, DeviceArray) for frame in self._in_flight)

    def reset(self) -> None:
        """Trust nothing that the devices hold, since Ctrl-C or the like may have cut any step short."""
        self.executor.close()
        self._history.lose()
        self._waiting.clear()
        self._in_flight.clear()

    def _work(self, until: Frame | None = None) -> None:
        shortage: OutOfMemoryError | None = None
        while True:
            try:
                return self._advance(until)
            except Error as error:
                self.executor.abandon()
                frames = list(self._in_flight)
                try:
                    self._recover(error, shortage)
                except Error:
                    self._history.lose()
                    raise
                finally:
                    self._in_flight.clear()
                    self._waiting.clear()
                shortage = shortage or (error if isinstance(error, OutOfMemoryError) else None)
            if any(frame.is_handed_over and not frame.jobs[0].is_done for frame in frames):
                self._history.lose()
                raise DeviceError(
                    "a result that was taken on the GPU had to be redone, and may have been wrong; "
                    "run its frame again, and leave the precision at auto to have results checked first"
                )
            for frame in frames:
                self._queue(frame)

    def _advance(self, until: Frame | None) -> None:
        while self._waiting:
            frame, job = self._waiting.popleft()
            if self._history.is_lost and not frame.values.reset:
                _tell(f"the device lost the history, so it is reset at frame {frame.values.number}")
                frame.values = replace(frame.values, reset=True)
            self.executor.start(frame, job)
            self._history.is_lost = False
        while self._in_flight and ((until and not until.is_done) or self._in_flight[0].jobs[-1].is_done):
            for job in self._in_flight[0].jobs:
                if not job.is_done:
                    self.executor.finish(job)
            self._precision.learn(self._in_flight[0])
            self._in_flight.popleft().release()
            self._frames_done += 1

    def _count_failure(self, device: DeviceExecutor) -> int:
        """Return how often a device has failed since it last completed a job or a tile."""
        if device.progress != self._progress_at_fault[device]:
            self._failures[device], self._progress_at_fault[device] = 0, device.progress
        self._failures[device] += 1
        return self._failures[device]

    def _recover(self, error: Error, shortage: OutOfMemoryError | None) -> None:
        """Return if there is to be another attempt. `shortage` is the first since the last success."""
        device = self._devices[0]
        if isinstance(self.executor, MultiDevice):
            (device, _), *others = self.executor.faults
            for other, _ in others:  # If its fault lasts, it has its own turn.
                other.close()
        if isinstance(error, HalfOverflowError):
            remedy = self._precision.widen()
            for frame in self._in_flight:
                if not all(job.is_done for job in frame.jobs):
                    self._precision.apply(frame)
            return _tell(
                f"the network's values went beyond the range of f16, so {remedy} in f32 from here on"
            )
        if isinstance(error, InputError) and shortage:
            device.forget_shortage()
            reason = f"the device is out of memory ({shortage}), and this work cannot be cut any smaller"
            return self._give_up(
                device, DeviceError(f"{reason}; free some of its memory, or choose another device")
            )
        if not isinstance(error, DeviceError):
            raise error
        if isinstance(error, CompileError):
            return self._give_up(device, CompileError(f"{error}; choose another device or backend"))
        device.close()
        self._history.lose()
        if isinstance(error, OutOfMemoryError):
            self._shortages[device] += 1
            if self._devices[1:] and self._shortages[device] > _MOST_SHORTAGES:
                return self._give_up(device, error)
            device.shrink()
            if not shortage:
                _tell(f"the device is short of memory ({error}), so the tiles get smaller")
            return None
        if self._count_failure(device) > len(PAUSES):
            reason = f"{device.name} failed, and reopening it did not help ({error})"
            return self._give_up(
                device, DeviceError(f"{reason}; check its driver, or choose another device or backend")
            )
        _tell(f"{device.name} failed ({error}), so it is reopened and the work is redone")
        return time.sleep(PAUSES[self._failures[device] - 1])

    def _give_up(self, device: DeviceExecutor, error: DeviceError) -> None:
        del self._failures[device]
        if not self._devices[1:]:
            raise error
        self._devices.remove(device)
        device.close()
        _tell(f"{device.name} drops out, and the others go on: {error}")


def _tell(message: str) -> None:
    warnings.warn(message, AccuracyWarning, stacklevel=1)
