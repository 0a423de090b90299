"""Finds plugins. Each is loaded on its own, so that a broken one harms nothing else."""

from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import entry_points
from itertools import chain

import pluggy

from d4r import hooks
from d4r.device.contract import Backend
from d4r.errors import Error
from d4r.model import Model


@dataclass
class Plugins:
    manager: pluggy.PluginManager
    backends: dict[str, Backend] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    """Why a plugin could not be loaded, by its entry point's name."""

    def add(self, name: str, plugin: object) -> None:
        """All of the plugin, or none of it."""
        needed = getattr(plugin, "D4R_CONTRACT", 1)
        if needed > hooks.CONTRACT:
            raise ValueError(
                f"it needs plugin contract {needed}, and this d4r has {hooks.CONTRACT}; upgrade d4r"
            )
        if self.manager.has_plugin(name):
            raise ValueError(f"the plugin name {name!r} is taken")
        # A manager of its own tries the plugin, because a failed registration leaves hooks behind.
        trial = _manager()
        trial.register(plugin, name)
        trial.check_pending()
        backends = dict(self.backends)
        for backend in chain(*trial.hook.d4r_backends()):
            if not isinstance(backend, Backend):
                raise TypeError(f"d4r_backends gave {backend!r}, which is no instance of Backend")
            if backend.name in ("auto", "cpu", *backends):
                raise ValueError(f"the backend name {backend.name!r} is taken")
            backends[backend.name] = backend
        self.manager.register(plugin, name)
        self.backends = backends

    def first_model(self, hook: str, argument: object) -> Model | str | None:
        """Or else how a plugin crashed, if one did. Each is asked on its own, so the others still answer."""
        crash = None
        for each in reversed(getattr(self.manager.hook, hook).get_hookimpls()):
            try:
                model = each.function(*(argument for _ in each.argnames))
            except (Error, OSError, MemoryError):
                raise
            except Exception as error:
                crash = f"the {each.plugin_name} plugin failed on it ({type(error).__name__}: {error})"
                continue
            if isinstance(model, Model):
                return model
        return crash


def _manager() -> pluggy.PluginManager:
    manager = pluggy.PluginManager("d4r")
    manager.add_hookspecs(hooks)
    return manager


@cache
def plugins() -> Plugins:
    found = Plugins(_manager())
    # Our own come first, so that no other plugin can take their names.
    for entry in sorted(entry_points(group="d4r"), key=lambda each: not each.dist or each.dist.name != "d4r"):
        try:
            found.add(entry.name, entry.load())
        except (Exception, SystemExit) as error:
            found.failures[entry.name] = f"{type(error).__name__}: {error}"
    return found
