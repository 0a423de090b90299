"""How the suite reaches the backend under test."""

from typing import Any, ClassVar

from d4r.device.contract import Backend
from d4r.device.selection import Choice, select
from d4r.engine.engine import Engine
from d4r.engine.precision import PrecisionChoice
from d4r.model import Model
from d4r.testing.guard import GuardedBackend


class Engines:
    backend: ClassVar[str | Backend]
    device: ClassVar[int | str | None] = None
    target_changes: ClassVar[dict[str, Any]] = {}
    """Capabilities to claim in place of the device's own, to reach the paths that lesser devices take."""

    def guarded(self, **target_changes: Any) -> GuardedBackend:
        choice = select(self.backend, self.device)
        assert isinstance(choice, Choice), "the suite is for backends that run kernels"
        return GuardedBackend(choice.backend, **self.target_changes | target_changes)

    def engine(
        self,
        model: Model,
        precision: PrecisionChoice = "f16",
        backend: GuardedBackend | None = None,
        **options: Any,
    ) -> Engine:
        return Engine(model, backend or self.guarded(), precision, device=self.device, **options)
