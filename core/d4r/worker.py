"""A thread that makes calls in order, out of the reach of Ctrl-C."""

import threading
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, Generic, TypeVar

Result = TypeVar("Result")


class Call(Generic[Result]):
    """A call that a worker has been given. Waiting for it may be interrupted, and taken up again."""

    def __init__(self, function: Callable[[], Result]) -> None:
        self._function: Callable[[], Result] | None = function
        self._outcome: list[Any] = []
        self._ended: SimpleQueue[None] = SimpleQueue()

    @property
    def is_done(self) -> bool:
        return bool(self._outcome)

    def run(self) -> None:
        function, self._function = self._function, None
        assert function
        try:
            self._outcome = [function(), None]
        except BaseException as error:
            self._outcome = [None, error]
        self._ended.put(None)

    def result(self) -> Result:
        while not self._outcome:
            with suppress(Empty):
                self._ended.get(timeout=0.1)  # On Windows, Ctrl-C does not end a wait.
        value: Result = self._outcome[0]
        if self._outcome[1]:
            raise self._outcome[1]
        return value


class Worker:
    """Python raises KeyboardInterrupt in the main thread alone, so what a worker does is never cut short.

    `concurrent.futures` would not do: an interrupt can leave one of its locks held for good.
    """

    def __init__(self) -> None:
        self._calls: SimpleQueue[Call[Any] | None] = SimpleQueue()
        self.thread = threading.Thread(target=_serve, args=[self._calls], daemon=True)
        self.thread.start()

    def submit(self, function: Callable[[], Result]) -> Call[Result]:
        self._calls.put(call := Call(function))
        return call

    def __del__(self) -> None:
        if hasattr(self, "_calls"):  # Ctrl-C may have cut its making short.
            self._calls.put(None)


def _serve(calls: SimpleQueue[Call[Any] | None]) -> None:
    while call := calls.get():
        call.run()
        del call
