"""Neural image networks on any GPU."""

from d4r.errors import AccuracyWarning, DeviceError, Error, InputError
from d4r.formats import load
from d4r.model import Model
from d4r.runtime.engine import Engine

__all__ = ["AccuracyWarning", "DeviceError", "Engine", "Error", "InputError", "Model", "load"]
