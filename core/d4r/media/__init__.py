"""Pictures and rendered frames in files. The libraries behind this are imported only when it is used."""

from typing import Literal

FrameFormat = Literal["exr", "png", "rgb10a2"]
"""How a sequence's results are written. It is also their files' suffix."""
