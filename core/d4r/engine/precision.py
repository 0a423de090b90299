"""Decides each frame's precision, and which of its stages need more."""

from functools import cached_property
from typing import Literal

from d4r.compiler import Precision
from d4r.engine.frames import Frame
from d4r.engine.rounding_trials import wide_operations
from d4r.graph import Op
from d4r.model import Model

PrecisionChoice = Literal["auto", "f16", "f32"]


class PrecisionPolicy:
    """After an overflow, `auto` runs frames in f32 until one has shown which stages read large values."""

    def __init__(self, model: Model, choice: PrecisionChoice) -> None:
        self._model, self._choice, self._is_watching = model, choice, False
        self.latest: Precision = "f32" if choice == "f32" else "f16"
        """The latest frame had this precision, in all but any stages that need more."""

    @cached_property
    def _wide(self) -> frozenset[Op]:
        return wide_operations(self._model)

    def apply(self, frame: Frame) -> None:
        wide: frozenset[Op] = frozenset()
        if self._choice != "auto":
            frame.precision = self._choice
        elif frame.is_deep or self._is_watching:
            frame.precision = "f32"
        else:
            frame.precision, wide = "f16", self._wide
        watches = self._is_watching and not frame.is_deep
        if (wide, watches) != (frame.signature.wide, frame.signature.watches):
            frame.signature = frame.signature._replace(wide=wide, watches=watches)

    def widen(self) -> str:
        """Answer an overflow, and return the words for what will run in f32."""
        self.latest = "f32"
        if self._choice == "auto":
            self._is_watching = True
            return "the stages that need it run"
        self._choice = "f32"
        return "it runs"

    def learn(self, frame: Frame) -> None:
        """Take what a finished frame found. If the first to watch found nothing new, all must run in f32."""
        if frame.signature.watches:
            names = {name for job in frame.jobs for name in job.large_stages}
            found = {node.op for node in frame.signature.graph.nodes if node.name in names}
            if self._is_watching and found <= self._wide:
                self._choice = "f32"
            self._wide, self._is_watching = self._wide | found, False
