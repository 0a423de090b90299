"""Neural image networks on any GPU."""

from d4r.engine.engine import Engine
from d4r.errors import AccuracyWarning, DeviceError, Error, InputError
from d4r.loading import load
from d4r.model import Model

__all__ = ["AccuracyWarning", "DeviceError", "Engine", "Error", "InputError", "Model", "load"]
