"""Kernel → HIP source that needs no header and no device library, so that a bare clang can build it."""

from typing import ClassVar, Protocol

from d4r_shaders.ir import Instruction, Kernel
from d4r_shaders.text import COMMON_TEMPLATES, TextEmitter
from d4r_shaders.types import TileType, Type, f16

_PRELUDE = """\
#define HELPER static inline __attribute__((device, always_inline))
#define VECTOR(element, lanes) typedef element element##x##lanes __attribute__((ext_vector_type(lanes)));
typedef unsigned u32;
typedef int i32;
typedef float f32;
typedef _Float16 f16;
VECTOR(u32, 2) VECTOR(u32, 3) VECTOR(u32, 4) VECTOR(i32, 2) VECTOR(i32, 3) VECTOR(i32, 4)
VECTOR(f32, 2) VECTOR(f32, 3) VECTOR(f32, 4) VECTOR(f32, 8)
VECTOR(f16, 2) VECTOR(f16, 3) VECTOR(f16, 4) VECTOR(f16, 8) VECTOR(f16, 16)

// An offset of 32 bits takes one register where a whole address would take two.
template <class T> HELPER T* element(T* array, u32 index) {
  return (T*)((char*)array + index * (u32)sizeof(T));
}

// Left to itself, clang fuses a product with the sum after it.
template <class T> HELPER T rounded_product(T a, T b) {
#pragma clang fp contract(off)
  return a * b;
}

// A fence on workgroup memory alone leaves the caches be.
#if __clang_major__ >= 19
#define FENCE(order) __builtin_amdgcn_fence(order, "workgroup", "local")
#else
#define FENCE(order) __builtin_amdgcn_fence(order, "workgroup")
#endif
HELPER void workgroup_barrier() {
  FENCE(__ATOMIC_RELEASE);
  __builtin_amdgcn_s_barrier();
  FENCE(__ATOMIC_ACQUIRE);
}
HELPER void buffer_barrier() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}
"""

_TILES = """\
// WMMA leaves a column of the result in each lane. With the operands swapped it leaves a row: lane
// 16 * side + row holds columns 8 * side to 8 * side + 7 of that row, which lie together in memory.
typedef f32x8 sum_tile;
typedef f16x8 narrow_tile;
HELPER u32 my_row() { return __builtin_amdgcn_workitem_id_x() % 16; }
HELPER u32 my_side() { return __builtin_amdgcn_workitem_id_x() / 16 % 2; }
HELPER void subgroup_barrier() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}
template <class Line, class T> HELPER Line load_column(T* array, u32 index, u32 stride, u32 column) {
  Line values;
#pragma unroll
  for (u32 k = 0; k < sizeof(Line) / 2; k++) values[k] = ((f16*)element(array, index + k * stride))[column];
  return values;
}
// A row is read and written in parts of 16 bytes.
template <class Part, class T> HELPER Part& tile_part(T* array, u32 index, u32 stride, u32 row, u32 part) {
  return *(Part*)element(array, index + row * stride + part * (u32)(16 / sizeof(T)));
}

#ifdef __GFX12__
// A lane holds half of an operand's row.
typedef f16x8 left_tile, right_tile;
template <class T> HELPER f16x8 load_left(T* array, u32 index, u32 stride) {
  return tile_part<f16x8>(array, index, stride, my_row(), my_side());
}
template <class T> HELPER f16x8 load_right(T* array, u32 index, u32 stride) {
  return load_left(array, index, stride);
}
template <class T> HELPER f16x8 load_right_by_rows(T* array, u32 index, u32 stride) {
  return load_column<f16x8>(array, index + 8 * my_side() * stride, stride, my_row());
}
HELPER sum_tile multiply(left_tile left, right_tile right, sum_tile sum) {
  return __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(right, left, sum);
}
#else
// Both sides of the wave hold the same whole rows. Its results alternate between the sides, which
// reading the right operand's columns in the order 0, 8, 1, 9, ... undoes.
typedef f16x16 left_tile, right_tile;
template <class T> HELPER f16x16 load_row(T* array, u32 index, u32 stride, u32 row) {
  f16x8 low = tile_part<f16x8>(array, index, stride, row, 0);
  f16x8 high = tile_part<f16x8>(array, index, stride, row, 1);
  return __builtin_shufflevector(low, high, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
}
template <class T> HELPER f16x16 load_left(T* array, u32 index, u32 stride) {
  return load_row(array, index, stride, my_row());
}
template <class T> HELPER f16x16 load_right(T* array, u32 index, u32 stride) {
  return load_row(array, index, stride, my_row() % 2 * 8 + my_row() / 2);
}
template <class T> HELPER f16x16 load_right_by_rows(T* array, u32 index, u32 stride) {
  return load_column<f16x16>(array, index, stride, my_row() % 2 * 8 + my_row() / 2);
}
HELPER sum_tile multiply(left_tile left, right_tile right, sum_tile sum) {
  return __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(right, left, sum);
}
#endif

template <class T> HELPER sum_tile load_floats(T* array, u32 index, u32 stride) {
  f32x4 low = tile_part<f32x4>(array, index, stride, my_row(), 2 * my_side());
  f32x4 high = tile_part<f32x4>(array, index, stride, my_row(), 2 * my_side() + 1);
  return __builtin_shufflevector(low, high, 0, 1, 2, 3, 4, 5, 6, 7);
}
template <class T> HELPER narrow_tile load_narrow(T* array, u32 index, u32 stride) {
  return tile_part<f16x8>(array, index, stride, my_row(), my_side());
}
template <class T> HELPER sum_tile load_halves(T* array, u32 index, u32 stride) {
  return __builtin_convertvector(load_narrow(array, index, stride), f32x8);
}
template <class T> HELPER void store_tile(T* array, u32 index, u32 stride, sum_tile sum) {
  tile_part<f32x4>(array, index, stride, my_row(), 2 * my_side()) = sum.lo;
  tile_part<f32x4>(array, index, stride, my_row(), 2 * my_side() + 1) = sum.hi;
}
template <class T> HELPER void store_tile(T* array, u32 index, u32 stride, narrow_tile tile) {
  tile_part<f16x8>(array, index, stride, my_row(), my_side()) = tile;
}
"""

_BUILTINS = """\
  const u32x3 workgroup_id = {
    __builtin_amdgcn_workgroup_id_x(), __builtin_amdgcn_workgroup_id_y(), __builtin_amdgcn_workgroup_id_z()};
  const u32 local_index = __builtin_amdgcn_workitem_id_x();
  const u32 subgroup_index = local_index / 32, lane_index = local_index % 32;\
"""


class _HipEmitter(TextEmitter):
    definition = "const {type} {name} = {value};"
    templates: ClassVar[dict[str, str]] = {
        **COMMON_TEMPLATES,
        **{
            name: f"__builtin_elementwise_{name}({{all}})"
            for name in ("min", "max", "abs", "floor", "log2", "sqrt", "fma")
        },
        "round": "__builtin_elementwise_roundeven({0})",
        "exp2": "__builtin_amdgcn_exp2f({0})",
        "rsqrt": "1.0f / __builtin_elementwise_sqrt({0})",
        "select": "{0} ? {1} : {2}",
        "convert": "({type}){0}",
        "bitcast": "__builtin_bit_cast({type}, {0})",
        "vector": "{{{all}}}",
        "pack_exact": "__builtin_bit_cast(u32, __builtin_convertvector({0}, f16x2))",
        "unpack_half": "__builtin_convertvector(__builtin_bit_cast(f16x2, {0}), f32x2)",
        "variable": "{type} {name} = {0}",
        "load": "*element({detail.name}, {0})",
        "load_now": "*element({detail.name}, {0})",
        "store": "*element({detail.name}, {0}) = {1}",
        "barrier": "workgroup_barrier()",
        "buffer_barrier": "buffer_barrier()",
        "subgroup_barrier": "subgroup_barrier()",
        "loop": "for (u32 {name} = {0}; {name} < {1}; {name} += {2})",
        "tile_zero": "{{}}",
        **dict.fromkeys(("tile_words", "tile_from_words"), "__builtin_bit_cast({type}, {0})"),
        "tile_convert": "__builtin_convertvector({0}, {type})",
        "tile_store": "store_tile({detail.memory.name}, {all})",
        "tile_multiply": "multiply({all})",
        "tile_length": "8",
        "tile_get": "{0}[{1}]",
        "tile_set": "{0}[{1}] = {2}",
    }

    def type_name(self, type: Type | TileType) -> str:
        return str(type)

    def template(self, instruction: Instruction) -> str:
        type = instruction.type
        match instruction.op:
            case "convert" if isinstance(type, Type) and type.lanes > 1:
                return "__builtin_convertvector({0}, {type})"
            case "exp2" if isinstance(type, Type) and type.lanes > 1:
                return (
                    "{{"
                    + ", ".join(f"__builtin_amdgcn_exp2f({{0}}[{at}])" for at in range(type.lanes))
                    + "}}"
                )
            case "mul" if isinstance(type, Type) and type.element == f16:
                return "rounded_product({all})"
            case "loop":
                # Left to itself, clang unrolls until it spills.
                return (
                    f'_Pragma("{"unroll" if instruction.detail else "nounroll"}") ' + self.templates["loop"]
                )
            case "tile_load" if instruction.detail.by_rows:
                return "load_right_by_rows({detail.memory.name}, {all})"
            case "tile_load" if isinstance(type, TileType) and type.role != "sum":
                return f"load_{type.role}({{detail.memory.name}}, {{all}})"
            case "tile_load":
                values = "halves" if instruction.detail.half else "floats"
                return f"load_{values}({{detail.memory.name}}, {{all}})"
        return super().template(instruction)


class Named(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def key(self) -> str: ...


def entry_point(kernel: Named) -> str:
    """The name holds the key, so a code object cannot be launched as another kernel."""
    return f"{kernel.name}_{kernel.key}"


def emit_hip(kernel: Kernel) -> str:
    """Emit source for waves of 32 lanes. The function takes one pointer for each of the kernel's buffers."""
    emitter, threads = _HipEmitter(kernel), kernel.workgroup_size
    parameters = [
        f"    {'' if buffer.writable else 'const '}{buffer.element}* __restrict {buffer.name}"
        for buffer in kernel.buffers
    ]
    lines = [
        _PRELUDE,
        *([_TILES] if kernel.matrix else []),
        f'extern "C" __attribute__((global, amdgpu_flat_work_group_size({threads}, {threads})))',
        f"void {entry_point(kernel)}(",
        ",\n".join(parameters) + ") {",
        *(
            f"  static __attribute__((shared, aligned(16))) {array.element} {array.name}[{array.length}];"
            for array in kernel.shared
        ),
        _BUILTINS,
        *emitter.lines(kernel.body),
        "}",
    ]
    return "\n".join(lines) + "\n"
