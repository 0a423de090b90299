"""Asks the plugins for a model."""

from d4r.discovery import plugins
from d4r.errors import Error
from d4r.model import Model


def first_model(hook: str, argument: object) -> Model | str | None:
    """Return the first plugin's model, or else how a plugin crashed, if one did.

    pluggy's own call would stop at the crash, so each plugin is asked on its own, in pluggy's order.
    """
    crash = None
    for each in reversed(getattr(plugins().manager.hook, hook).get_hookimpls()):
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
