"""Statuses and lifetimes for hip-python, whose calls return a status and then their outputs."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from hip import hip

from d4r.device.contract import Resource
from d4r.errors import DeviceError

Handle = Any


def call(name: str, *arguments: object) -> Any:
    """The output of a runtime call, if it has one. Every call but the first count of devices comes here."""
    try:
        status, *outputs = getattr(hip, name)(*arguments)
    except RuntimeError as error:  # The binding looks each function up at its first use.
        raise DeviceError(f"the HIP runtime has no {name}; install ROCm 6.3 or later") from error
    if status != hip.hipError_t.hipSuccess:
        raise DeviceError(f"HIP failed in {name}: {status.name}")
    return outputs[0] if outputs else None


class Owner(Resource):
    """Destroys the handles that it created, last first, when it is closed or its making fails.

    HIP keeps a current device for each thread, and any thread may call us, so each use sets it again.
    """

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self._handles = ExitStack()

    def make_current(self) -> None:
        call("hipSetDevice", self.ordinal)

    @contextmanager
    def making(self) -> Iterator[None]:
        try:
            self.make_current()
            yield
        except BaseException:
            with suppress(DeviceError):
                self.close()
            raise

    def create(self, create: str, *arguments: object, destroy: str) -> Handle:
        handle = call(create, *arguments)
        self._handles.callback(call, destroy, handle)
        return handle

    def close(self) -> None:
        with self._handles:
            self.make_current()
