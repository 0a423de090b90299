"""These resources hold memory and modules on a card."""

import ctypes
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from d4r.device.code_object import read_code_object
from d4r.device.contract import Buffer, Memory, Program, Staging
from d4r.executable import Shader
from d4r_hip.native import Owner, call
from d4r_shaders.hip import entry_point


class HipBuffer(Owner, Buffer):
    def __init__(self, device: Owner, size: int) -> None:
        super().__init__(device)
        with self.making():
            self.address = int(self.create("hipMalloc", size, destroy="hipFree"))


class HipStaging(Owner, Staging):
    """This memory is pinned, so that copies run without the host."""

    is_on_device = False

    def __init__(self, device: Owner, size: int) -> None:
        super().__init__(device)
        self.size = size
        with self.making():
            self.address = int(self.create("hipHostMalloc", size, 0, destroy="hipHostFree"))

    def mapped(self) -> AbstractContextManager[memoryview]:
        return nullcontext(memoryview((ctypes.c_char * self.size).from_address(self.address)).cast("B"))

    def first(self, size: int) -> Staging:
        return Part(self, self.address, size, self.is_on_device)


class HipMemory(Memory):
    address: int
    size: int
    is_on_device = False

    def part(self, offset: int, size: int) -> Staging:
        if not 0 <= offset <= offset + size <= self.size:
            raise ValueError(f"{size} bytes at {offset} do not lie within {self.size} bytes")
        return Part(self, self.address + offset, size, self.is_on_device)


@dataclass(eq=False)
class Part(Staging):
    """A part is a range of some memory, which it keeps alive."""

    memory: Memory | Staging
    address: int
    size: int
    is_on_device: bool

    def mapped(self) -> AbstractContextManager[memoryview]:
        raise TypeError("a part of pinned or shared memory cannot be mapped")

    def close(self) -> None:
        """Leave the bytes alone, since they belong to the memory."""


class PinnedMemory(Owner, HipMemory):
    def __init__(self, device: Owner, address: int, size: int) -> None:
        super().__init__(device)
        self.address, self.size = address, size
        with self.making():
            call("hipHostRegister", address, size, 0)
            self.own(address, "hipHostUnregister")


class HipProgram(Owner, Program):
    def __init__(self, device: Owner, kernel: Shader, code: bytes) -> None:
        read_code_object(code)  # The runtime would read past the end of one that is cut off.
        super().__init__(device)
        self.threads = kernel.workgroup_size
        self._code = code  # The runtime may come back to it.
        with self.making():
            module = self.create("hipModuleLoadData", code, destroy="hipModuleUnload")
            self.function = call("hipModuleGetFunction", module, entry_point(kernel).encode())
