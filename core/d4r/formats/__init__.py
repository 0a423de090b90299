"""Model files → models."""

import os
from functools import partial
from pathlib import Path

from d4r.errors import Error, InputError
from d4r.model import Model
from d4r.networks.bicubic import bicubic
from d4r.runtime.plugins import plugins

DEFAULT_MODEL = "bicubic"

_BUILT_IN = {
    "bicubic": partial(bicubic, scale=2),
    "bicubic-x3": partial(bicubic, scale=3),
    "bicubic-x4": partial(bicubic, scale=4),
}


def load(source: str | os.PathLike[str] = DEFAULT_MODEL) -> Model:
    """The model in a file or package, or the built-in one of that name. No code from the file is run."""
    if isinstance(source, str) and source in _BUILT_IN:
        return _BUILT_IN[source](source)
    path = Path(source)
    try:
        if not path.exists():
            raise InputError(f"there is no such file, and the built-in models are {', '.join(_BUILT_IN)}")
        return _through_plugins(path)
    except InputError as error:
        raise InputError(f"cannot load the model {path}: {error}") from None
    except OSError as error:
        raise InputError(f"cannot load the model {path}: {error.strerror or error}") from None


def _through_plugins(path: Path) -> Model:
    """Each is asked on its own, in pluggy's order, so that one that crashes keeps no other from answering."""
    reason = "it is not a .d4r package, a PyTorch checkpoint or a safetensors file"
    for hook in reversed(plugins().manager.hook.d4r_load_model.get_hookimpls()):
        try:
            model = hook.function(*(path for _ in hook.argnames))
        except (Error, OSError, MemoryError):
            raise
        except Exception as error:
            reason = f"the {hook.plugin_name} plugin failed on it ({type(error).__name__}: {error})"
            continue
        if isinstance(model, Model):
            return model
    raise InputError(reason)
