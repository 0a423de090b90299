"""The contract between d4r and a backend. A backend moves bytes and launches kernels, and knows no more.

Failures are raised as `d4r.DeviceError`. A device is used by one thread at a time.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple, Self

from d4r.errors import InputError
from d4r_shaders import Kernel, Target

DeviceKind = Literal["discrete", "integrated", "software"]
Direction = Literal["upload", "download"]


class UnavailableError(InputError):
    """A backend cannot run on this machine. The message says what is missing and how to get it."""


@dataclass(frozen=True, kw_only=True)
class DeviceInfo:
    index: int
    """Its place among the backend's devices."""
    name: str
    kind: DeviceKind
    driver: str
    target: Target
    memory: int | None = None
    """Bytes of device memory, where the driver tells."""


class Resource(ABC):
    """Something that the driver holds. d4r closes each one once, when no submitted work needs it."""

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Buffer(Resource):
    """Device memory. It starts with any content."""


class Program(Resource):
    """A kernel that is ready to launch."""


class Staging(Resource):
    """Host memory that the device copies from or to."""

    @abstractmethod
    def mapped(self) -> AbstractContextManager[memoryview]:
        """Its bytes: to fill before an upload is submitted, or to read once a download has ended."""


class Binding(NamedTuple):
    buffer: Buffer
    offset: int
    """A multiple of 256 bytes."""
    size: int


class Upload(NamedTuple):
    """Copies all of the staging memory to the start of the buffer."""

    staging: Staging
    buffer: Buffer


class Download(NamedTuple):
    """Fills the staging memory from the start of the buffer."""

    buffer: Buffer
    staging: Staging


class Launch(NamedTuple):
    program: Program
    bindings: Sequence[Binding]
    """In the order of the kernel's buffers."""
    grid: tuple[int, int, int]


Command = Upload | Download | Launch


class Recording(Resource):
    """Commands to replay. Each sees all that came before it, in earlier submissions too."""

    @abstractmethod
    def submit(self) -> None:
        """Start it without waiting. It is waited for before it is submitted again."""

    @abstractmethod
    def wait(self) -> None:
        """Return when its last submission has ended; at once if there is none."""

    @abstractmethod
    def launch_seconds(self) -> list[float]:
        """Device time from the end of one launch to the end of the next, after a timed recording has run."""


class Device(Resource):
    """An open device. Sizes are multiples of 16 bytes, within the limits of its target."""

    @abstractmethod
    def allocate(self, size: int) -> Buffer: ...

    @abstractmethod
    def allocate_staging(self, size: int, direction: Direction) -> Staging: ...

    @abstractmethod
    def load(self, kernel: Kernel, code: bytes) -> Program:
        """Make a program from what the backend's `compile` gave for this kernel."""

    @abstractmethod
    def record(self, commands: Sequence[Command], *, timed: bool = False) -> Recording: ...


class Backend(ABC):
    """Making one must be cheap: import drivers and bindings only when asked for devices."""

    name: ClassVar[str]

    @abstractmethod
    def devices(self) -> Sequence[DeviceInfo]:
        """At least one device, or else raise UnavailableError."""

    @abstractmethod
    def open(self, info: DeviceInfo) -> Device: ...

    @abstractmethod
    def compile(self, kernel: Kernel, target: Target) -> bytes:
        """The kernel's code for a target, which needs no device."""

    def spills(self, code: bytes) -> bool:
        """Whether compiled code ran out of registers, if that shows. d4r then tries a smaller schedule."""
        return False
