"""Model files → models."""

import os
from functools import partial
from pathlib import Path

from d4r.errors import InputError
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
        model: Model | None = plugins().manager.hook.d4r_load_model(path=path)
        if model is None:
            raise InputError("it is not a .d4r package, a PyTorch checkpoint or a safetensors file")
    except InputError as error:
        raise InputError(f"cannot load the model {path}: {error}") from None
    except OSError as error:
        raise InputError(f"cannot load the model {path}: {error.strerror or error}") from None
    return model
