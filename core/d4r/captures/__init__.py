"""Captures: recordings of the kernel launches of a vendor's upscaler. See docs/captures.md."""

from d4r.captures.capture import Capture, is_capture
from d4r.captures.launch import CapturedLaunch, NotRecordedError
from d4r.captures.weights import read_model

__all__ = ["Capture", "CapturedLaunch", "NotRecordedError", "is_capture", "read_model"]
