"""Places that hold values: storage buffers, workgroup memory and variables."""

from typing import Generic, TypeVar

from d4r_shaders.ir import Instruction, Memory
from d4r_shaders.tracer import tracer
from d4r_shaders.types import Type, f32x4, u32x4
from d4r_shaders.values import Operand, Value, index_of, typed


class Array:
    def __init__(self, memory: Memory) -> None:
        if not (memory.name.isascii() and memory.name.isidentifier()):
            raise TypeError(f"{memory.name!r} cannot name an array")
        self._memory = memory

    @property
    def memory(self) -> Memory:
        return tracer().use(self._memory)

    def __getitem__(self, index: Value | int) -> Value:
        memory = self.memory
        emit = tracer().effect if memory.writable else tracer().pure
        return Value(emit("load", memory.element, index_of(index), detail=memory))

    def __setitem__(self, index: Value | int, value: Operand) -> None:
        memory = self.memory
        if not memory.writable:
            raise TypeError(f"{memory.name} is read-only")
        stored = typed(value, memory.element).instruction
        tracer().effect("store", None, index_of(index), stored, detail=memory)


class Buffer(Array):
    """A storage buffer, which the launch binds by name."""

    def __init__(self, name: str, element: Type, *, writable: bool = False, coherent: bool = False) -> None:
        super().__init__(Memory(name, element, writable, coherent=coherent))

    def load_now(self, index: Value) -> Value:
        """Start a load that is needed much later. NVIDIA's compiler moves a plain one down to its use."""
        memory = self.memory
        return Value(tracer().effect("load_now", memory.element, index_of(index), detail=memory))


class Uniforms(Array):
    """A buffer of at most UNIFORM_VECTORS. Cards read these as operands, with no load and no register."""

    def __init__(self, name: str) -> None:
        super().__init__(Memory(name, u32x4, False, uniform=True))


class Shared(Array):
    """Workgroup memory. It starts with any content."""

    def __init__(self, name: str, element: Type, length: int) -> None:
        super().__init__(Memory(name, element, True, length))


def load_texel(x: Value, y: Value) -> Value:
    """Read the kernel's sampled image. Only the C host binds an image, and only SPIR-V can name one."""
    return Value(tracer().effect("image_load", f32x4, index_of(x), index_of(y)))


def store_texel(x: Value, y: Value, texel: Value) -> None:
    """Write the kernel's storage image, whatever its format."""
    tracer().effect("image_store", None, index_of(x), index_of(y), typed(texel, f32x4).instruction)


class Tile:
    """A matrix tile; see `d4r_shaders.tiles`."""

    def __init__(self, instruction: Instruction) -> None:
        self.instruction = instruction


Held = TypeVar("Held", Value, Tile)


class Variable(Generic[Held]):
    """A value that a loop or branch can change."""

    def __init__(self, first: Held) -> None:
        self._wrap: type[Held] = type(first)
        self.instruction = tracer().effect("variable", first.instruction.type, first.instruction)

    @property
    def value(self) -> Held:
        return self._wrap(tracer().effect("get", self.instruction.type, self.instruction))

    @value.setter
    def value(self, new: Held) -> None:
        if new.instruction.type != self.instruction.type:
            raise TypeError(f"a {self.instruction.type} variable cannot hold {new.instruction.type}")
        tracer().effect("set", None, self.instruction, new.instruction)
