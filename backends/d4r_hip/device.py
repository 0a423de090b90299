"""An open card with one stream."""

from collections.abc import Sequence

from hip import hip

from d4r.device.contract import Buffer, Command, Device, Direction, Program, Recording, Staging
from d4r_hip.native import Owner
from d4r_hip.recording import HipRecording
from d4r_hip.resources import HipBuffer, HipProgram, HipStaging
from d4r_shaders import Kernel


class HipDevice(Owner, Device):
    def __init__(self, ordinal: int) -> None:
        super().__init__(ordinal)
        with self.making():
            flags = hip.hipStreamNonBlocking
            self._stream = self.create("hipStreamCreateWithFlags", flags, destroy="hipStreamDestroy")

    def allocate(self, size: int) -> Buffer:
        return HipBuffer(self.ordinal, size)

    def allocate_staging(self, size: int, direction: Direction) -> Staging:
        return HipStaging(self.ordinal, size)

    def load(self, kernel: Kernel, code: bytes) -> Program:
        return HipProgram(self.ordinal, kernel, code)

    def record(self, commands: Sequence[Command], *, timed: bool = False) -> Recording:
        return HipRecording(self.ordinal, self._stream, commands, timed)
