"""Handles statuses and lifetimes for hip-python, whose calls return a status and then their outputs."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from hip import hip

from d4r.device.contract import Resource
from d4r.errors import CompileError, DeviceError, DeviceLostError, OutOfMemoryError

Handle = Any

_ERRORS: dict[str, type[DeviceError]] = {
    "hipErrorOutOfMemory": OutOfMemoryError,
    "hipErrorMemoryAllocation": OutOfMemoryError,
    "hipErrorInvalidImage": CompileError,
    "hipErrorInvalidKernelFile": CompileError,
    "hipErrorNoBinaryForGpu": CompileError,
    "hipErrorNotFound": CompileError,
    "hipErrorSharedObjectInitFailed": CompileError,
    "hipErrorIllegalAddress": DeviceLostError,
    "hipErrorLaunchFailure": DeviceLostError,
    "hipErrorLaunchTimeOut": DeviceLostError,
}


def call(name: str, *arguments: object) -> Any:
    """Call the runtime, and return the call's first output if it has one."""
    try:
        status, *outputs = getattr(hip, name)(*arguments)
    except RuntimeError as error:  # The binding looks each function up at its first use.
        raise DeviceError(f"the HIP runtime has no {name}; install ROCm 6.3 or later") from error
    if status != hip.hipError_t.hipSuccess:
        hip.hipGetLastError()  # Another library on this thread would take the error for its own.
        raise _ERRORS.get(status.name, DeviceError)(f"HIP failed in {name}: {status.name}")
    return outputs[0] if outputs else None


@contextmanager
def current(ordinal: int) -> Iterator[None]:
    """Make a card this thread's current one for a while. Other libraries rely on that setting too."""
    before = call("hipGetDevice")
    try:
        call("hipSetDevice", ordinal)
        yield
    finally:
        if before != ordinal:
            call("hipSetDevice", before)


class Owner(Resource):
    """Destroys what it created, last first, when it or its parent is closed, or when its making fails."""

    def __init__(self, parent: "Owner | int") -> None:
        """A device has its card's ordinal in place of a parent."""
        self.ordinal: int = parent if isinstance(parent, int) else parent.ordinal
        self._handles = ExitStack()
        self.children: dict[Owner, None] = {}
        self._siblings = {} if isinstance(parent, int) else parent.children
        self._siblings[self] = None

    @contextmanager
    def making(self) -> Iterator[None]:
        try:
            with current(self.ordinal):
                yield
        except BaseException:
            with suppress(DeviceError):
                self.close()
            raise

    def create(self, create: str, *arguments: object, destroy: str) -> Handle:
        return self.own(call(create, *arguments), destroy)

    def own(self, handle: Handle, destroy: str) -> Handle:
        self._handles.callback(call, destroy, handle)
        return handle

    def create_event(self) -> Handle:
        return self.create("hipEventCreate", destroy="hipEventDestroy")

    def close(self) -> None:
        for child in self.children:
            self._handles.callback(Owner.close, child)
        with current(self.ordinal):
            self._handles.close()
        self._siblings.pop(self, None)
