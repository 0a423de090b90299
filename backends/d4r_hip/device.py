"""An open card has a stream for launches, one for uploads and one for downloads."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress

from hip import hip

from d4r.device.contract import (
    Buffer,
    Command,
    Device,
    Direction,
    Interop,
    Memory,
    Program,
    Recording,
    Staging,
)
from d4r.errors import DeviceError
from d4r.executable import Shader
from d4r_hip.interop import HipInterop
from d4r_hip.native import Handle, Owner, call, current
from d4r_hip.recording import HipRecording, abandon_capture
from d4r_hip.resources import HipBuffer, HipProgram, HipStaging, PinnedMemory


class HipDevice(Owner, Device):
    def __init__(self, ordinal: int) -> None:
        super().__init__(ordinal)
        self._streams: dict[str, Handle] = {}
        with self.making():
            for use in ("launch", "upload", "download"):
                flags = hip.hipStreamNonBlocking
                self._streams[use] = self.create(
                    "hipStreamCreateWithFlags", flags, destroy="hipStreamDestroy"
                )

    def allocate(self, size: int) -> Buffer:
        return HipBuffer(self, size)

    def allocate_staging(self, size: int, direction: Direction) -> Staging:
        return HipStaging(self, size)

    def load(self, kernel: Shader, code: bytes) -> Program:
        return HipProgram(self, kernel, code)

    def record(self, commands: Sequence[Command], *, timed: bool = False) -> Recording:
        return HipRecording(self, self._streams["launch"], commands, timed)

    def record_copies(self, commands: Sequence[Command], direction: Direction) -> Recording:
        return HipRecording(self, self._streams[direction], commands, timed=False)

    def pin(self, address: int, size: int) -> Memory | None:
        try:
            return PinnedMemory(self, address, size)
        except DeviceError:
            return None

    def interop(self) -> Interop:
        return HipInterop(self, self._streams["launch"])

    def free_memory(self) -> int | None:
        with suppress(DeviceError), current(self.ordinal):
            return int(call("hipMemGetInfo"))
        return None

    def synchronize(self) -> None:
        """Wait for each stream, even if another has failed."""
        with current(self.ordinal), ExitStack() as steps:
            for stream in self._streams.values():
                steps.callback(call, "hipStreamSynchronize", stream)
                steps.callback(abandon_capture, stream)

    def close(self) -> None:
        """Free the resources that are still open too, since an interrupt may have hidden some from d4r."""
        with suppress(DeviceError):
            self.synchronize()
        self._streams = {}
        super().close()
