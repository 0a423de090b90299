"""What a device is given to do."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from d4r.errors import Error
from d4r.executable import Executable
from d4r.runtime.dlpack import DeviceArray

Array = NDArray[Any] | DeviceArray


@dataclass(eq=False)
class Job:
    """A frame, or one band of it. The host's arrays are H×W×C, and stay as they are until it is done."""

    inputs: dict[str, Array]
    outputs: dict[str, Array]
    band: int = 0
    is_alone: bool = False
    """If it is waited for at once, its copies have nothing to overlap, and stay on the launches' queue."""
    is_done: bool = False
    seconds: Counter[str] | None = None
    """If this is given, each dispatch is timed, and adds its time on the device under its label."""
    large_stages: set[str] = field(default_factory=set)
    """An executable that watches for values near the end of f16's range found them before these stages."""
    progress: "Progress | None" = None


@dataclass(eq=False)
class Progress:
    """The tiles of a job whose results have reached the host, and need not be run again after a fault."""

    executable: Executable
    tiles: int = 0
    boundaries: dict[str, NDArray[Any]] = field(default_factory=dict)


class HalfOverflowError(Error):
    """A job's values left the range of f16."""

    def __init__(self) -> None:
        super().__init__("this network's values went beyond the range of f16; use precision f32")
