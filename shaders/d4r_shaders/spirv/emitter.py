"""Translates a kernel's instructions one by one. Variables stay in memory: drivers promote them."""

from d4r_shaders.ir import UNIFORM_VECTORS, Instruction, Kernel, Memory
from d4r_shaders.known_targets import WEBGPU
from d4r_shaders.spirv import codes
from d4r_shaders.spirv.codes import (
    BuiltIn,
    Capability,
    Decoration,
    Glsl,
    LoopControl,
    Op,
    Scope,
    Semantics,
    StorageClass,
)
from d4r_shaders.spirv.module import Module
from d4r_shaders.target import Target
from d4r_shaders.types import TileType, Type, boolean, f16, f16x2, f32, u32, u32x2

# Operation → type of its first operand → the one instruction that does it. f16 takes those of f32.
_ARITHMETIC: dict[str, dict[str, Op | Glsl]] = {
    "add": {"f32": Op.FAdd, "u32": Op.IAdd, "i32": Op.IAdd},
    "sub": {"f32": Op.FSub, "u32": Op.ISub, "i32": Op.ISub},
    "mul": {"f32": Op.FMul, "u32": Op.IMul, "i32": Op.IMul},
    "div": {"f32": Op.FDiv, "u32": Op.UDiv},
    "mod": {"u32": Op.UMod},
    "and": {"u32": Op.BitwiseAnd, "bool": Op.LogicalAnd},
    "or": {"u32": Op.BitwiseOr, "bool": Op.LogicalOr},
    "xor": {"u32": Op.BitwiseXor},
    "shl": {"u32": Op.ShiftLeftLogical},
    "shr": {"u32": Op.ShiftRightLogical},
    "lt": {"f32": Op.FOrdLessThan, "u32": Op.ULessThan, "i32": Op.SLessThan},
    "le": {"f32": Op.FOrdLessThanEqual, "u32": Op.ULessThanEqual, "i32": Op.SLessThanEqual},
    "eq": {"f32": Op.FOrdEqual, "u32": Op.IEqual, "i32": Op.IEqual},
    "min": {"f32": Glsl.FMin, "u32": Glsl.UMin, "i32": Glsl.SMin},
    "max": {"f32": Glsl.FMax, "u32": Glsl.UMax, "i32": Glsl.SMax},
    "neg": {"f32": Op.FNegate},
    "abs": {"f32": Glsl.FAbs},
    "floor": {"f32": Glsl.Floor},
    "round": {"f32": Glsl.RoundEven},
    "exp2": {"f32": Glsl.Exp2},
    "log2": {"f32": Glsl.Log2},
    "sqrt": {"f32": Glsl.Sqrt},
    "rsqrt": {"f32": Glsl.InverseSqrt},
    "pack_exact": {"f32": Glsl.PackHalf2x16},
    "fma": {"f32": Glsl.Fma},
    "unpack_half": {"u32": Glsl.UnpackHalf2x16},
}
_UNTYPED = {
    "bitcast": Op.Bitcast,
    "vector": Op.CompositeConstruct,
    "get": Op.Load,
    "tile_multiply": Op.CooperativeMatrixMulAddKHR,
}
_CONVERSIONS = {
    ("f32", "f16"): Op.FConvert,
    ("f16", "f32"): Op.FConvert,
    ("f32", "u32"): Op.ConvertFToU,
    ("f32", "i32"): Op.ConvertFToS,
    ("u32", "f32"): Op.ConvertUToF,
    ("i32", "f32"): Op.ConvertSToF,
    ("u32", "i32"): Op.Bitcast,
    ("i32", "u32"): Op.Bitcast,
}
_BUILTINS = {
    "workgroup_id": BuiltIn.WorkgroupId,
    "local_index": BuiltIn.LocalInvocationIndex,
    "subgroup_index": BuiltIn.SubgroupId,
    "lane_index": BuiltIn.SubgroupLocalInvocationId,
}
_ROUNDING = {"add", "sub", "mul", "fma", "convert"}


def emit_spirv(kernel: Kernel, target: Target = WEBGPU) -> bytes:
    """A module whose entry point is `main`, with the kernel's buffers bound in order in set 0."""
    emitter = _Emitter(kernel)
    emitter.block(kernel.body)
    return emitter.module.assemble(kernel.workgroup_size, target)


def _plain_type(instruction: Instruction) -> Type:
    assert isinstance(instruction.type, Type)
    return instruction.type


def _pair_starts(tile: Instruction) -> tuple[int, ...]:
    """Say where each of a tile's words starts among its values. NVIDIA's registers have this order."""
    return (0, 4, 2, 6) if tile.type == TileType("left") else (0, 2, 4, 6)


def _storage(memory: Memory) -> StorageClass:
    if memory.is_shared:
        return StorageClass.Workgroup
    return StorageClass.Uniform if memory.uniform else StorageClass.StorageBuffer


class _Emitter:
    """Each operation that is not in a table has a method `_NAME(instruction, *operand ids)`."""

    def __init__(self, kernel: Kernel) -> None:
        self.module = module = Module(kernel.matrix)
        self._has_narrow_sums = not kernel.matrix or kernel.matrix.has_narrow_sums
        self._ids: dict[Instruction, int] = {}
        self._arrays: dict[Memory, int] = {}
        self._builtins: dict[str, int] = {}
        self._image_variable = 0
        for binding, buffer in enumerate(kernel.buffers):
            block = module.buffer_type(buffer.element, UNIFORM_VECTORS if buffer.uniform else None)
            variable = module.global_variable(buffer.name, _storage(buffer), block)
            module.decorate(variable, Decoration.DescriptorSet, 0)
            module.decorate(variable, Decoration.Binding, binding)
            if not buffer.uniform:
                module.decorate(variable, Decoration.Restrict if buffer.writable else Decoration.NonWritable)
            if buffer.coherent and not kernel.matrix:  # Vulkan's memory model marks the accesses instead.
                module.decorate(variable, Decoration.Coherent)
            self._arrays[buffer] = variable
        for shared in kernel.shared:
            length = module.constant(u32, shared.length or 0)
            array = module.declare_type(Op.TypeArray, module.type(shared.element), length)
            self._arrays[shared] = module.global_variable(shared.name, StorageClass.Workgroup, array)

    def block(self, body: list[Instruction]) -> None:
        for step in body:
            operands = [
                self._ids.get(each) or self.module.constant(_plain_type(each), each.detail)
                for each in step.operands
            ]
            if step.op in _ARITHMETIC:
                self._ids[step] = self._arithmetic(step, *operands)
            elif step.op in _UNTYPED:
                self._ids[step] = self._result(step, _UNTYPED[step.op], *operands)
            else:
                self._ids[step] = getattr(self, f"_{step.op}")(step, *operands)
            if step.op in _ROUNDING and _plain_type(step).element == f16:
                self.module.decorate(self._ids[step], Decoration.NoContraction)

    def _type(self, step: Instruction) -> int:
        assert step.type
        return self.module.type(step.type)

    def _result(self, step: Instruction, code: Op | Glsl, *operands: int) -> int:
        if isinstance(code, Glsl):
            return self.module.value(Op.ExtInst, self._type(step), self.module.glsl, code, *operands)
        return self.module.value(code, self._type(step), *operands)

    # Values

    def _arithmetic(self, step: Instruction, *operands: int) -> int:
        scalar = _plain_type(step.operands[0]).scalar
        return self._result(step, _ARITHMETIC[step.op]["f32" if scalar == "f16" else scalar], *operands)

    def _builtin(self, step: Instruction) -> int:
        if step.detail not in self._builtins:
            variable = self.module.global_variable(step.detail, StorageClass.Input, self._type(step))
            self.module.decorate(variable, Decoration.BuiltIn, _BUILTINS[step.detail])
            self._builtins[step.detail] = variable
        return self._result(step, Op.Load, self._builtins[step.detail])

    def _convert(self, step: Instruction, value: int) -> int:
        types = (_plain_type(step.operands[0]).scalar, _plain_type(step).scalar)
        return self._result(step, _CONVERSIONS[types], value)

    def _select(self, step: Instruction, condition: int, if_true: int, if_false: int) -> int:
        lanes = _plain_type(step).lanes
        if lanes > 1:  # Before SPIR-V 1.4 each lane needs its own condition.
            conditions = self.module.type(Type("bool", lanes))
            condition = self.module.value(Op.CompositeConstruct, conditions, *[condition] * lanes)
        return self._result(step, Op.Select, condition, if_true, if_false)

    def _lane(self, step: Instruction, vector: int, index: int) -> int:
        if step.operands[1].op == "constant":
            return self._result(step, Op.CompositeExtract, vector, step.operands[1].detail)
        return self._result(step, Op.VectorExtractDynamic, vector, index)

    # Memory

    def _variable(self, step: Instruction, first: int) -> int:
        variable = self.module.local_variable(self._type(step))
        self.module.statement(Op.Store, variable, first)
        return variable

    def _set(self, step: Instruction, variable: int, value: int) -> None:
        self.module.statement(Op.Store, variable, value)

    def _element(self, memory: Memory, index: int) -> int:
        path = [index] if memory.is_shared else [self.module.constant(u32, 0), index]
        pointer = self.module.pointer(_storage(memory), self.module.type(memory.element))
        return self.module.value(Op.AccessChain, pointer, self._arrays[memory], *path)

    def _access(self, memory: Memory) -> list[int]:
        """Under Vulkan's memory model, barriers order only the accesses that are marked as shared."""
        return (
            [codes.NON_PRIVATE_POINTER]
            if (memory.is_shared or memory.coherent) and self.module.matrix
            else []
        )

    def _load(self, step: Instruction, index: int) -> int:
        return self._result(step, Op.Load, self._element(step.detail, index), *self._access(step.detail))

    def _load_now(self, step: Instruction, index: int) -> int:
        return self._result(step, Op.Load, self._element(step.detail, index), codes.VOLATILE)

    def _store(self, step: Instruction, index: int, value: int) -> None:
        self.module.statement(Op.Store, self._element(step.detail, index), value, *self._access(step.detail))

    def _image(self, use: int, x: int, y: int) -> tuple[int, int]:
        """Return the image, and a place in it. It has one layer, one sample and an unknown format."""
        module = self.module
        type = module.declare_type(Op.TypeImage, module.type(f32), codes.TWO_DIMENSIONS, 0, 0, 0, use, 0)
        if not self._image_variable:
            self._image_variable = module.global_variable("image", StorageClass.UniformConstant, type)
            module.decorate(self._image_variable, Decoration.DescriptorSet, 1)
            module.decorate(self._image_variable, Decoration.Binding, 0)
            if use == codes.STORAGE_IMAGE:
                module.decorate(self._image_variable, Decoration.NonReadable)
                module.capabilities.add(Capability.StorageImageWriteWithoutFormat)
        place = module.value(Op.CompositeConstruct, module.type(u32x2), x, y)
        return module.value(Op.Load, type, self._image_variable), place

    def _image_load(self, step: Instruction, x: int, y: int) -> int:
        return self._result(step, Op.ImageFetch, *self._image(codes.SAMPLED_IMAGE, x, y))

    def _image_store(self, step: Instruction, x: int, y: int, texel: int) -> None:
        self.module.statement(Op.ImageWrite, *self._image(codes.STORAGE_IMAGE, x, y), texel)

    # Control flow

    def _barrier(self, step: Instruction) -> None:
        semantics = Semantics.AcquireRelease | Semantics.WorkgroupMemory
        if any(each.coherent for each in self._arrays):
            semantics |= Semantics.UniformMemory
        if self.module.matrix:
            semantics |= Semantics.MakeAvailable | Semantics.MakeVisible
        scope = self.module.constant(u32, Scope.Workgroup)
        self.module.statement(Op.ControlBarrier, scope, scope, self.module.constant(u32, semantics))

    def _subgroup_barrier(self, step: Instruction) -> None:
        semantics = Semantics.AcquireRelease | Semantics.WorkgroupMemory
        semantics |= Semantics.MakeAvailable | Semantics.MakeVisible
        scope = self.module.constant(u32, Scope.Subgroup)
        self.module.statement(Op.ControlBarrier, scope, scope, self.module.constant(u32, semantics))

    def _fall_into(self, label: int) -> None:
        self.module.statement(Op.Branch, label)
        self.module.statement(Op.Label, label)

    def _when(self, step: Instruction, condition: int) -> None:
        inside, after = self.module.new_id(), self.module.new_id()
        self.module.statement(Op.SelectionMerge, after, 0)
        self.module.statement(Op.BranchConditional, condition, inside, after)
        self.module.statement(Op.Label, inside)
        self.block(step.body)
        self._fall_into(after)

    def _loop(self, step: Instruction, start: int, stop: int, stride: int) -> None:
        module = self.module
        header, test, inside, advance, after = (module.new_id() for _ in range(5))
        counter = self._variable(step, start)
        self._fall_into(header)
        control = LoopControl.Unroll if step.detail else LoopControl.DontUnroll
        module.statement(Op.LoopMerge, after, advance, control)
        self._fall_into(test)
        count = self._ids[step] = self._result(step, Op.Load, counter)
        goes_on = module.value(Op.ULessThan, module.type(boolean), count, stop)
        module.statement(Op.BranchConditional, goes_on, inside, after)
        module.statement(Op.Label, inside)
        self.block(step.body)
        self._fall_into(advance)
        module.statement(Op.Store, counter, self._result(step, Op.IAdd, count, stride))
        module.statement(Op.Branch, header)
        module.statement(Op.Label, after)

    # Matrix tiles

    def _tile_zero(self, step: Instruction) -> int:
        zero = self.module.constant(f32, 0.0)
        return self.module.declare_constant(Op.ConstantComposite, self._type(step), zero)

    def _tile_convert(self, step: Instruction, tile: int) -> int:
        return self._result(step, Op.FConvert, tile) if self._has_narrow_sums else tile

    def _tile_load(self, step: Instruction, index: int, stride: int) -> int:
        assert isinstance(step.type, TileType)
        module, memory = self.module, step.detail.memory
        by_columns = step.type.role == "right" and not step.detail.by_rows
        order = module.constant(u32, codes.COLUMN_MAJOR if by_columns else codes.ROW_MAJOR)
        stored_type = module.tile_type(step.type, half=step.detail.half)
        place = (self._element(memory, index), order, stride, *self._access(memory))
        tile = module.value(Op.CooperativeMatrixLoadKHR, stored_type, *place)
        return tile if stored_type == self._type(step) else self._result(step, Op.FConvert, tile)

    def _tile_store(self, step: Instruction, index: int, stride: int, tile: int) -> None:
        module, memory = self.module, step.detail.memory
        layout = (module.constant(u32, codes.ROW_MAJOR), stride, *self._access(memory))
        module.statement(Op.CooperativeMatrixStoreKHR, self._element(memory, index), tile, *layout)

    def _tile_words(self, step: Instruction, tile: int) -> int:
        module = self.module
        halves = [module.value(Op.CompositeExtract, module.type(f16), tile, at) for at in range(8)]
        pairs = [
            module.value(Op.CompositeConstruct, module.type(f16x2), *halves[at : at + 2])
            for at in _pair_starts(step.operands[0])
        ]
        words = [module.value(Op.Bitcast, module.type(u32), pair) for pair in pairs]
        return self._result(step, Op.CompositeConstruct, *words)

    def _tile_from_words(self, step: Instruction, words: int) -> int:
        module = self.module
        tile = module.declare_constant(Op.ConstantComposite, self._type(step), module.constant(f16, 0.0))
        for word, at in enumerate(_pair_starts(step)):
            bits = module.value(Op.CompositeExtract, module.type(u32), words, word)
            pair = module.value(Op.Bitcast, module.type(f16x2), bits)
            for part in (0, 1):
                half = module.value(Op.CompositeExtract, module.type(f16), pair, part)
                tile = self._result(step, Op.CompositeInsert, half, tile, at + part)
        return tile

    def _tile_length(self, step: Instruction) -> int:
        return self._result(step, Op.CooperativeMatrixLengthKHR, self.module.type(step.detail))

    def _tile_value(self, value: Instruction, variable: int, index: int) -> tuple[int, int]:
        """Return a pointer to a tile's value, and the type that the tile keeps it in."""
        kept = self._type(value) if self._has_narrow_sums else self.module.type(f32)
        pointer = self.module.pointer(StorageClass.Function, kept)
        return self.module.value(Op.AccessChain, pointer, variable, index), kept

    def _tile_get(self, step: Instruction, variable: int, index: int) -> int:
        pointer, kept = self._tile_value(step, variable, index)
        value = self.module.value(Op.Load, kept, pointer)
        return value if kept == self._type(step) else self._result(step, Op.FConvert, value)

    def _tile_set(self, step: Instruction, variable: int, index: int, value: int) -> None:
        pointer, kept = self._tile_value(step.operands[2], variable, index)
        if kept != self._type(step.operands[2]):
            value = self.module.value(Op.FConvert, kept, value)
        self.module.statement(Op.Store, pointer, value)
