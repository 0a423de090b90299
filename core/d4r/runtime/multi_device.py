"""Several devices that take jobs from one queue, each in a thread of its own."""

import threading
import warnings
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence

from d4r.errors import AccuracyWarning, DeviceError, InputError
from d4r.graph import FrameValues, Sizes
from d4r.graph.ops import Floats
from d4r.runtime.runner import Job, OutOfMemoryError, Runner, Step, Work

_JOBS_FOR_EACH = 4
"""So many in flight let a fast device work on while a slow one holds up the oldest."""
_MOST_REFUSALS = 3
"""Beyond that, a device's tiles would be too small for the others."""


class MultiDevice(Runner):
    """It is for jobs without state. `abandon` and `close` wait for the devices."""

    def __init__(self, members: Sequence[Runner]) -> None:
        self.backend = ", ".join(dict.fromkeys(each.backend for each in members))
        self.name = ", ".join(each.name for each in members)
        self.devices, self.depth = len(members), _JOBS_FOR_EACH * len(members)
        self._members = list(members)
        """Those that have not dropped out."""
        self._changed = threading.Condition()
        self._started = 0
        self._queue: deque[tuple[int, Job]] = deque()
        self._taken: dict[Runner, deque[tuple[int, Job]]] = {each: deque() for each in members}
        self._refusals: Counter[Runner] = Counter()
        self._failure: BaseException | None = None
        self._notices: list[str] = []
        self._is_closing = False
        self._threads = [threading.Thread(target=self._serve, args=[each], daemon=True) for each in members]
        for thread in self._threads:
            thread.start()

    def objection(self, work: Work, sizes: Sizes) -> str | None:
        return next(filter(None, (each.objection(work, sizes) for each in list(self._members))), None)

    def start(self, job: Job) -> None:
        with self._changed:
            self._wait_until(lambda: len(self._queue) < self.depth)
            self._queue.append((self._started, job))
            self._started += 1
            self._changed.notify_all()

    def finish(self, *, leaving: int = 0) -> None:
        def oldest() -> int:
            held = (self._queue, *self._taken.values())
            return min((number for jobs in held for number, _ in jobs), default=self._started)

        with self._changed:
            self._wait_until(lambda: oldest() >= self._started - leaving)

    def _wait_until(self, is_ready: Callable[[], bool]) -> None:
        self._changed.wait_for(lambda: self._failure or is_ready())
        while self._notices:
            warnings.warn(self._notices.pop(0), AccuracyWarning, stacklevel=1)
        if self._failure:
            raise self._failure

    def abandon(self) -> None:
        with self._changed:
            self._failure = self._failure or InterruptedError()  # Nothing more is taken.
            self._changed.wait_for(lambda: not any(self._taken.values()))
            self._queue.clear()
            self._failure = None

    def forget_refusals(self) -> None:
        for each in list(self._members):
            each.forget_refusals()

    def close(self) -> None:
        with self._changed:
            self._is_closing = True
            self._changed.notify_all()
        if threading.current_thread() not in self._threads:  # The garbage collector runs in any thread.
            for thread in self._threads:
                thread.join()

    def _serve(self, member: Runner) -> None:
        taken = self._taken[member]
        try:
            while member in self._members and not self._is_closing:
                job = self._take(taken)
                try:
                    if job:
                        member.start(job)
                    leaving = 1 if job else 0
                    member.finish(leaving=leaving)
                except BaseException as error:
                    self._hand_back(member, error)
                    continue
                with self._changed:
                    while len(taken) > leaving:
                        taken.popleft()
                    self._changed.notify_all()
        finally:
            member.close()

    def _take(self, taken: deque[tuple[int, Job]]) -> Job | None:
        """A device that has work takes more only if the idle ones leave any."""

        def has_spare() -> bool:
            idle = sum(not self._taken[each] for each in self._members) if taken else 0
            return len(self._queue) > idle and not self._failure

        with self._changed:
            self._changed.wait_for(lambda: taken or self._is_closing or has_spare())
            if not has_spare():
                return None
            taken.append(self._queue.popleft())
            self._changed.notify_all()
            return taken[-1][1]

    def _hand_back(self, member: Runner, error: BaseException) -> None:
        try:
            member.abandon()
        finally:
            with self._changed:
                taken, is_refusal = self._taken[member], isinstance(error, OutOfMemoryError)
                self._refusals[member] += is_refusal
                can_shrink = self._refusals[member] <= _MOST_REFUSALS and taken[-1][1].work.graph.is_local
                is_hopeless = isinstance(error, DeviceError) and not (is_refusal and can_shrink)
                if drops_out := is_hopeless and len(self._members) > 1:
                    self._members.remove(member)
                    self._notices.append(f"{member.name} drops out, and the others go on: {error}")
                if is_refusal or not drops_out:  # Either way, the tiles are to be cut anew.
                    self._failure = self._failure or error
                self._queue.extendleft(reversed(taken))
                taken.clear()
                self._changed.notify_all()

    def step_through(self, work: Work, frame: FrameValues, inputs: Mapping[str, Floats]) -> Iterator[Step]:
        raise InputError("this looks at one device's work; name only one")

    def read_state(self) -> dict[str, Floats]:
        return {}

    def write_state(self, state: Mapping[str, Floats]) -> None:
        assert not state
