"""A SPIR-V module being written: its ids, sections, types and constants."""

import struct

from d4r_shaders.spirv import codes
from d4r_shaders.spirv.codes import Capability, Decoration, ExecutionMode, Op, StorageClass
from d4r_shaders.target import MatrixUnits, Target
from d4r_shaders.types import TileType, Type, f16, f32, u32


def encode(op: Op, *operands: int | str) -> list[int]:
    words: list[int] = []
    for operand in operands:
        if isinstance(operand, str):
            text = operand.encode() + bytes(4 - len(operand) % 4)
            words += struct.unpack(f"<{len(text) // 4}I", text)
        else:
            words.append(operand)
    return [(len(words) + 1) << 16 | op, *words]


class Module:
    """One compute entry point. Plain kernels come out as SPIR-V 1.3, for Vulkan 1.1; f16 needs 1.6."""

    def __init__(self, matrix: MatrixUnits | None) -> None:
        self.matrix = matrix
        self.capabilities = {Capability.Shader}
        if matrix:
            self.capabilities |= {
                Capability.CooperativeMatrixKHR,
                Capability.GroupNonUniform,
                Capability.VulkanMemoryModel,
            }
        self._last_id = 0
        self._declared: dict[tuple[int, ...], int] = {}
        self._globals: dict[int, StorageClass] = {}
        self._names: list[int] = []
        self._decorations: list[int] = []
        self._declarations: list[int] = []
        self._locals: list[int] = []
        self._code: list[int] = []
        self.glsl = self.new_id()

    def new_id(self) -> int:
        self._last_id += 1
        return self._last_id

    def statement(self, op: Op, *operands: int) -> None:
        self._code += encode(op, *operands)

    def value(self, op: Op, type_id: int, *operands: int) -> int:
        result = self.new_id()
        self.statement(op, type_id, result, *operands)
        return result

    def decorate(self, target: int, decoration: Decoration, *operands: int) -> None:
        self._decorations += encode(Op.Decorate, target, decoration, *operands)

    def declare_type(self, op: Op, *operands: int) -> int:
        if (op, *operands) not in self._declared:
            result = self._declared[op, *operands] = self.new_id()
            self._declarations += encode(op, result, *operands)
        return self._declared[op, *operands]

    def declare_constant(self, op: Op, type_id: int, *operands: int) -> int:
        if (op, type_id, *operands) not in self._declared:
            result = self._declared[op, type_id, *operands] = self.new_id()
            self._declarations += encode(op, type_id, result, *operands)
        return self._declared[op, type_id, *operands]

    def tile_type(self, tile: TileType, *, half: bool) -> int:
        assert self.matrix
        m, n, k = self.matrix.m, self.matrix.n, self.matrix.k
        shape_and_use = {
            "left": (m, k, 0),
            "right": (k, n, 1),
        }.get(tile.role, (m, n, 2))
        arguments = [self.constant(u32, number) for number in (codes.Scope.Subgroup, *shape_and_use)]
        element = self.type(f16 if half else f32)
        return self.declare_type(Op.TypeCooperativeMatrixKHR, element, *arguments)

    def type(self, type: Type | TileType) -> int:
        if isinstance(type, TileType):
            assert self.matrix
            is_wide = type.role == "sum" or (type.role == "narrow" and not self.matrix.has_narrow_sums)
            return self.tile_type(type, half=not is_wide)
        if type.lanes > 1:
            return self.declare_type(Op.TypeVector, self.type(type.element), type.lanes)
        if type.is_integer:
            return self.declare_type(Op.TypeInt, 32, type.scalar == "i32")
        if type == f16:
            self.capabilities |= {Capability.Float16, Capability.RoundingModeRTE}
        return (
            self.declare_type(Op.TypeFloat, 8 * type.bytes)
            if type.is_float
            else self.declare_type(Op.TypeBool)
        )

    def pointer(self, storage: StorageClass, type_id: int) -> int:
        return self.declare_type(Op.TypePointer, storage, type_id)

    def buffer_type(self, element: Type, length: int | None) -> int:
        """A block that holds an array of that length, or of any."""
        op, lengths = (Op.TypeArray, [self.constant(u32, length)]) if length else (Op.TypeRuntimeArray, [])
        key = (Op.TypeStruct, op, self.type(element), *lengths)
        if key in self._declared:
            return self._declared[key]
        # Workgroup memory must not share this type, for it may have no layout.
        array = self.new_id()
        self._declarations += encode(op, array, self.type(element), *lengths)
        block = self._declared[key] = self.declare_type(Op.TypeStruct, array)
        self.decorate(array, Decoration.ArrayStride, element.bytes)
        self.decorate(block, Decoration.Block)
        self._decorations += encode(Op.MemberDecorate, block, 0, Decoration.Offset, 0)
        return block

    def constant(self, type: Type, number: float) -> int:
        if type.scalar == "bool":
            return self.declare_constant(Op.ConstantTrue if number else Op.ConstantFalse, self.type(type))
        layout = {"u32": "<I", "i32": "<i", "f16": "<e2x", "f32": "<f"}[type.scalar]
        (word,) = struct.unpack("<I", struct.pack(layout, number))
        return self.declare_constant(Op.Constant, self.type(type), word)

    def global_variable(self, name: str, storage: StorageClass, type_id: int) -> int:
        pointer, result = self.pointer(storage, type_id), self.new_id()
        self._declarations += encode(Op.Variable, pointer, result, storage)
        self._names += encode(Op.Name, result, name)
        self._globals[result] = storage
        return result

    def local_variable(self, type_id: int) -> int:
        pointer, result = self.pointer(StorageClass.Function, type_id), self.new_id()
        self._locals += encode(Op.Variable, pointer, result, StorageClass.Function)
        return result

    def assemble(self, workgroup_size: int, target: Target) -> bytes:
        void = self.declare_type(Op.TypeVoid)
        signature = self.declare_type(Op.TypeFunction, void)
        main, first_label = self.new_id(), self.new_id()
        has_half = Capability.Float16 in self.capabilities
        is_recent = has_half or self.matrix is not None
        # From SPIR-V 1.4 on, an entry point lists all of its global variables, not only its inputs.
        interface = [
            each for each, storage in self._globals.items() if is_recent or storage == StorageClass.Input
        ]
        memory_model = codes.VULKAN_MEMORY_MODEL if self.matrix else codes.GLSL450_MEMORY_MODEL
        if target.asks_for_infinities:
            self.capabilities.add(Capability.SignedZeroInfNanPreserve)

        words = [codes.MAGIC, 0x10600 if is_recent else 0x10300, 0, self._last_id + 1, 0]
        for capability in sorted(self.capabilities):
            words += encode(Op.Capability, capability)
        if self.matrix:
            words += encode(Op.Extension, "SPV_KHR_cooperative_matrix")
        if target.asks_for_infinities and not is_recent:
            words += encode(Op.Extension, "SPV_KHR_float_controls")
        words += encode(Op.ExtInstImport, self.glsl, "GLSL.std.450")
        words += encode(Op.MemoryModel, codes.LOGICAL_ADDRESSING, memory_model)
        words += encode(Op.EntryPoint, codes.GL_COMPUTE, main, "main", *interface)
        words += encode(Op.ExecutionMode, main, ExecutionMode.LocalSize, workgroup_size, 1, 1)
        for bits in (16, 32) if has_half else (32,):
            if has_half and (bits == 16 or target.ties_rounding_modes):
                words += encode(Op.ExecutionMode, main, ExecutionMode.RoundingModeRTE, bits)
            if target.asks_for_infinities:
                words += encode(Op.ExecutionMode, main, ExecutionMode.SignedZeroInfNanPreserve, bits)
        words += self._names + self._decorations + self._declarations
        words += encode(Op.Function, void, main, 0, signature) + encode(Op.Label, first_label)
        words += self._locals + self._code + encode(Op.Return) + encode(Op.FunctionEnd)
        return struct.pack(f"<{len(words)}I", *words)
