"""Finds plugins. Each is loaded on its own, so that a broken one harms nothing else."""

from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import entry_points

import pluggy

from d4r.runtime import hooks
from d4r.runtime.device import Backend


@dataclass
class Plugins:
    manager: pluggy.PluginManager
    backends: dict[str, Backend] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    """Why a plugin could not be loaded, by its entry point's name."""

    def add(self, name: str, plugin: object) -> None:
        others = self.manager.get_plugins()
        self.manager.register(plugin, name)
        for backends in self.manager.subset_hook_caller("d4r_backends", others)():
            for backend in backends:
                if backend.name in ("auto", "cpu", *self.backends):
                    raise ValueError(f"the backend name {backend.name!r} is taken")
                self.backends[backend.name] = backend


@cache
def plugins() -> Plugins:
    found = Plugins(pluggy.PluginManager("d4r"))
    found.manager.add_hookspecs(hooks)
    # Our own come first, so that no other plugin can take their names.
    for entry in sorted(entry_points(group="d4r"), key=lambda each: not each.dist or each.dist.name != "d4r"):
        try:
            found.add(entry.name, entry.load())
        except Exception as error:
            found.failures[entry.name] = f"{type(error).__name__}: {error}"
    return found
