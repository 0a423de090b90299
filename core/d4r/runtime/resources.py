"""Small steps that all users of a device take."""

from collections.abc import Callable
from typing import TypeVar

from d4r.device.contract import Buffer, Command, Device, Upload
from d4r.errors import DeviceError, DeviceLostError, OutOfMemoryError

Held = TypeVar("Held")


def allocated(allocate: Callable[..., Held], *arguments: object) -> Held:
    """Drivers differ in how they say that memory has run out, so any unexplained failure counts as that."""
    try:
        return allocate(*arguments)
    except DeviceLostError:
        raise
    except (DeviceError, MemoryError) as error:
        raise OutOfMemoryError(str(error) or "out of memory") from error


def run_now(device: Device, *commands: Command, timed: bool = False) -> float:
    """Return the seconds that the launches took, if they are `timed`."""
    with device.record(commands, timed=timed) as recording:
        try:
            recording.submit()
        finally:
            device.synchronize()
            recording.wait()
        return sum(recording.launch_seconds()) if timed else 0.0


def fill(device: Device, buffer: Buffer, content: bytes | bytearray) -> None:
    with allocated(device.allocate_staging, len(content), "upload") as staging:
        with staging.mapped() as memory:
            memory[:] = content
        run_now(device, Upload(staging, buffer))
