"""Finds plugins. Each is loaded on its own, so that a broken one harms nothing else."""

from functools import cache
from importlib.metadata import entry_points
from itertools import chain

import pluggy

from d4r import hooks
from d4r.device.contract import Backend


class Plugins:
    def __init__(self) -> None:
        self.manager = pluggy.PluginManager("d4r")
        self.manager.add_hookspecs(hooks)
        self.backends: dict[str, Backend] = {}
        self.failures: dict[str, str] = {}
        """Why a plugin could not be loaded, by its entry point's name."""

    def add(self, name: str, plugin: object) -> None:
        """Register all of the plugin, or none of it."""
        if (needed := getattr(plugin, "D4R_CONTRACT", 1)) > hooks.CONTRACT:
            raise ValueError(
                f"it needs plugin contract {needed}, and this d4r has {hooks.CONTRACT}; upgrade d4r"
            )
        if self.manager.has_plugin(name):
            raise ValueError(f"the plugin name {name!r} is taken")
        earlier, backends = self.manager.get_plugins(), dict(self.backends)
        try:
            self.manager.register(plugin, name)
            self.manager.check_pending()
            for backend in chain(*self.manager.subset_hook_caller("d4r_backends", earlier)()):
                if not isinstance(backend, Backend):
                    raise TypeError(f"d4r_backends gave {backend!r}, which is no instance of Backend")
                if backend.name in ("auto", "cpu", "reference", *backends):
                    raise ValueError(f"the backend name {backend.name!r} is taken")
                backends[backend.name] = backend
        except BaseException:
            self.manager.unregister(name=name)
            raise
        self.backends = backends


@cache
def plugins() -> Plugins:
    found = Plugins()
    # Our own come first, so that no other plugin can take their names.
    for entry in sorted(entry_points(group="d4r"), key=lambda each: not each.dist or each.dist.name != "d4r"):
        try:
            found.add(entry.name, entry.load())
        except (Exception, SystemExit) as error:
            found.failures[entry.name] = f"{type(error).__name__}: {error}"
    return found
