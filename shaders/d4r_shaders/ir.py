"""The structured form that kernels are traced into and that emitters read.

A kernel is a list of instructions, each of which is also the value it yields. `when` and `loop` hold a
nested list. The operations, with their operands and `detail`:

    constant              detail: the number. Stands in no list; emitters write it in place
    builtin               detail: workgroup_id, local_index, subgroup_index or lane_index
    add sub mul div mod and or xor shl shr min max lt le eq     a, b
    neg abs floor round exp2 log2 sqrt rsqrt                    a
    fma                   a, b, c
    select                condition, if true, if false
    convert bitcast       a
    vector                one operand a lane
    lane                  vector, index
    pack_exact            f32x2 → u32, for values that f16 holds
    unpack_half           u32 → f32x2
    variable              first value
    get, set              variable; variable, value
    load, store           index; index, value. detail: the Memory
    load_now              index: a load that may not be moved down to its use
    image_load            x, y → f32x4. Only SPIR-V has an image: one at most, which is binding 0 of set 1
    image_store           x, y, f32x4
    barrier, subgroup_barrier
    when                  condition
    loop                  start, stop, step; yields the counter. detail: whether to unroll
    tile_zero
    tile_load, tile_store index, stride; index, stride, tile. detail: a TileAccess
    tile_words            operand tile → u32x4: this lane's part
    tile_from_words       u32x4
    tile_convert          sum tile → narrow tile, or back
    tile_multiply         left, right, sum
    tile_length           how many values of a sum tile each lane holds
    tile_get, tile_set    variable, index; variable, index, value

Values of type f16 appear only where `Target.computes_f16`. Where it `has_f16`, no two steps of their
arithmetic may be merged.
"""

import hashlib
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from d4r_shaders.target import MatrixUnits
from d4r_shaders.types import TileType, Type

UNIFORM_VECTORS = 1024
"""The most that every Vulkan device can bind as a uniform buffer."""


@dataclass(frozen=True)
class Memory:
    """An array that a kernel indexes: a storage buffer, or workgroup memory if it has a length."""

    name: str
    element: Type
    writable: bool
    length: int | None = None
    uniform: bool = False
    """A small buffer that all threads read alike. SPIR-V declares it as a uniform buffer."""
    coherent: bool = False
    """A buffer through which a workgroup's threads exchange values. Its kernel's barriers cover it too."""

    @property
    def is_shared(self) -> bool:
        return self.length is not None


@dataclass(frozen=True)
class TileAccess:
    """The memory that a tile lies in, and whether its values are f16 there."""

    memory: Memory
    half: bool
    by_rows: bool = False
    """True for a right operand whose rows lie together, and not its columns."""


@dataclass(eq=False, slots=True)
class Instruction:
    op: str
    type: Type | TileType | None
    operands: tuple["Instruction", ...] = field(default=(), repr=False)
    """Printing the operands would repeat each value for every path to it, and fill the memory."""
    detail: Any = None
    body: list["Instruction"] = field(default_factory=list)


def walk(body: list[Instruction]) -> Iterator[Instruction]:
    for instruction in body:
        yield instruction
        yield from walk(instruction.body)


@dataclass(frozen=True, eq=False)
class Kernel:
    """A traced kernel. Workgroups are one-dimensional; the grid of them has three axes."""

    name: str
    workgroup_size: int
    buffers: tuple[Memory, ...]
    """The buffers are in binding order."""
    shared: tuple[Memory, ...]
    body: list[Instruction]
    matrix: MatrixUnits | None
    """The units that its tiles were shaped for. It must be loaded at their subgroup size."""

    @property
    def workgroup_memory(self) -> int:
        """Each array takes a multiple of 16 bytes: HIP's are aligned so, and WebGPU counts them so."""
        sizes = ((array.length or 0) * array.element.bytes for array in self.shared)
        return sum(size + -size % 16 for size in sizes)

    @cached_property
    def key(self) -> str:
        """A digest that two kernels share only if they compute the same thing in the same way."""
        numbers: dict[Instruction, int] = {}
        rows: list[Hashable] = [self.workgroup_size, self.buffers, self.shared, self.matrix]
        for step in walk(self.body):
            numbers[step] = len(numbers)
            operands = tuple(numbers.get(each, (str(each.type), each.detail)) for each in step.operands)
            rows.append((step.op, str(step.type), operands, step.detail, len(step.body)))
        return hashlib.sha256(repr(rows).encode()).hexdigest()[:24]
