"""Keeps an engine's device busy with frames that several threads each wait for."""

from contextlib import suppress
from functools import partial

from d4r.engine.engine import Engine
from d4r.engine.frames import Frame
from d4r.errors import Error
from d4r.worker import Worker


class Feeder:
    """One thread makes all the engine's calls, and submits the frames that follow before it waits for one.

    A thread that waits for a result holds the engine's lock. If each waited for its own, they would keep out
    those that have a frame to submit, and the device would run dry.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine, self._worker = engine, Worker()
        self._following: list[Frame] = []

    def run(self, frame: Frame) -> None:
        """Return once a prepared frame is done."""
        self._following.append(frame)
        self._worker.submit(partial(self._finish, frame)).result()

    def _finish(self, frame: Frame) -> None:
        self._following.remove(frame)
        if not frame.jobs:
            self._engine.submit(frame)
        for each in self._following[: self._engine.executor.depth - 1]:
            if not each.jobs:
                # A frame that fails is tried again in its own turn, so that its own thread gets the error.
                with suppress(Error):
                    self._engine.submit(each)
        frame.result()
