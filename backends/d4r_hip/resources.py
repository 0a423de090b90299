"""Memory and modules on a card."""

import ctypes
from contextlib import AbstractContextManager, nullcontext

from d4r.device.code_object import read_code_object
from d4r.device.contract import Buffer, Program, Staging
from d4r_hip.native import Owner, call
from d4r_shaders import Kernel
from d4r_shaders.hip import entry_point


class HipBuffer(Owner, Buffer):
    def __init__(self, ordinal: int, size: int) -> None:
        super().__init__(ordinal)
        with self.making():
            self.address = int(self.create("hipMalloc", size, destroy="hipFree"))


class HipStaging(Owner, Staging):
    """Pinned, so that copies run without the host."""

    def __init__(self, ordinal: int, size: int) -> None:
        super().__init__(ordinal)
        self.size = size
        with self.making():
            self.address = int(self.create("hipHostMalloc", size, 0, destroy="hipHostFree"))

    def mapped(self) -> AbstractContextManager[memoryview]:
        return nullcontext(memoryview((ctypes.c_char * self.size).from_address(self.address)).cast("B"))


class HipProgram(Owner, Program):
    def __init__(self, ordinal: int, kernel: Kernel, code: bytes) -> None:
        super().__init__(ordinal)
        read_code_object(code)  # The runtime would read past the end of one that is cut off.
        self.threads = kernel.workgroup_size
        self._code = code  # The runtime may come back to it.
        with self.making():
            module = self.create("hipModuleLoadData", code, destroy="hipModuleUnload")
            self.function = call("hipModuleGetFunction", module, entry_point(kernel).encode())
