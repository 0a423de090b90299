"""The contract between d4r and a backend. A backend moves bytes and launches kernels, and knows no more.

The abstract methods are required. The others are optional abilities, and without them d4r gives the same
results more slowly. Failures are raised as `d4r.DeviceError`, or as the subclass that names the cause.
A device is used by one thread at a time.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple, Self

from d4r.errors import InputError
from d4r.executable import Shader
from d4r_shaders import Kernel, Target

DeviceKind = Literal["discrete", "integrated", "software"]
Direction = Literal["upload", "download"]


class UnavailableError(InputError):
    """A backend cannot run on this machine. The message says what is missing and how to get it."""


@dataclass(frozen=True, kw_only=True)
class DeviceInfo:
    index: int
    """This is its place among the backend's devices."""
    name: str
    kind: DeviceKind
    driver: str
    target: Target
    memory: int | None = None
    """The device has so many bytes of memory, where the driver tells."""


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
        """Give its bytes, to fill before an upload is submitted, or to read once a download has ended."""

    def first(self, size: int) -> "Staging":
        """Return at least its first bytes, for a shorter `Upload`. That part is never mapped or closed."""
        return self


class Memory(Resource):
    """Memory that others use too, and that the device copies from or to where it lies."""

    @abstractmethod
    def part(self, offset: int, size: int) -> Staging:
        """Return any range of its bytes, for an `Upload` or a `Download`. It is never mapped or closed."""


class SharedMemory(Memory):
    """Device memory that CUDA or HIP reaches at `address`.

    The address stays valid while this object lives, even after it and its device have been closed.
    """

    address: int


class Interop(ABC):
    """Exchanges frames with the CUDA or HIP libraries on a device's card. No method waits on the host.

    Streams are given by the numbers that DLPack uses for them.
    """

    dlpack_device: tuple[int, int]
    """DLPack gives this type and number for tensors on the card."""

    @abstractmethod
    def allocate(self, size: int) -> SharedMemory: ...

    @abstractmethod
    def copy(self, destination: SharedMemory, address: int, size: int, stream: int) -> None:
        """Add to a stream a copy of the card's memory to the start of `destination`."""

    @abstractmethod
    def wait_for(self, stream: int) -> None:
        """Make all later submissions of the device's `record` wait for what is in a stream now."""

    @abstractmethod
    def hand_over(self, stream: int) -> None:
        """Make a stream wait for all that has been submitted of the device's `record`."""


class Binding(NamedTuple):
    buffer: Buffer
    offset: int
    """This is a multiple of 256 bytes."""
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
    """They come in the order of the kernel's buffers."""
    grid: tuple[int, int, int]


Command = Upload | Download | Launch


class Recording(Resource):
    """Commands to replay. Each sees all that came before it, in earlier submissions too."""

    @abstractmethod
    def submit(self) -> None:
        """Start it without waiting. It is waited for before it is submitted again."""

    def submit_after(self, earlier: "Recording") -> None:
        """Start it once the last submission of another recording has ended, on whichever queue that is."""
        self.submit()

    def is_running(self) -> bool:
        """Say, without waiting, whether its last submission is known to be unfinished."""
        return False

    @abstractmethod
    def wait(self) -> None:
        """Return when its last submission has ended; at once if there is none."""

    @abstractmethod
    def launch_seconds(self) -> list[float]:
        """Return the device's time from the end of each launch to the end of the next, once it has run."""


class Device(Resource):
    """An open device. Sizes are multiples of 16 bytes, within the limits of its target."""

    loads_in_parallel = False
    """If this is True, several threads may call `load` at once."""

    @abstractmethod
    def allocate(self, size: int) -> Buffer: ...

    @abstractmethod
    def allocate_staging(self, size: int, direction: Direction) -> Staging: ...

    @abstractmethod
    def load(self, kernel: Shader, code: bytes) -> Program:
        """Make a program from what the backend's `compile` gave for this kernel."""

    @abstractmethod
    def record(self, commands: Sequence[Command], *, timed: bool = False) -> Recording: ...

    def record_copies(self, commands: Sequence[Command], direction: Direction) -> Recording:
        """Record uploads alone, or downloads alone, for a queue that runs beside the launches.

        Those of one direction run in the order of submission. Only `submit_after` and `wait` order them with
        other recordings.
        """
        return self.record(commands)

    def pin(self, address: int, size: int) -> Memory | None:
        """Let the device copy from and to whole pages of the host's memory, or return None if it cannot."""
        return None

    def interop(self) -> Interop | None:
        """Return the link to CUDA or HIP on this card, if there is one. It is asked for once."""
        return None

    def free_memory(self) -> int | None:
        """Return how many more bytes can be allocated now, if the driver tells."""
        return None

    def synchronize(self) -> None:
        """Wait for all work, even that of a `submit` which an exception such as Ctrl-C cut short."""


class Backend(ABC):
    """Making one must be cheap: import drivers and bindings only when asked for devices."""

    name: ClassVar[str]

    @abstractmethod
    def devices(self) -> Sequence[DeviceInfo]:
        """Return at least one device, or else raise UnavailableError."""

    @abstractmethod
    def open(self, info: DeviceInfo) -> Device: ...

    @abstractmethod
    def compile(self, kernel: Kernel, target: Target) -> bytes:
        """Return the kernel's code for a target. This needs no device."""

    def spills(self, code: bytes) -> bool:
        """Say whether compiled code ran out of registers, if that shows. d4r then tries another schedule."""
        return False

    def spills_on(self, info: DeviceInfo, shader: Shader) -> int:
        """Measure the spills, in any unit, of code that only a device's own driver compiles in full."""
        return int(self.spills(shader.code))
