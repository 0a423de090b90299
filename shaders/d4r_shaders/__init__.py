"""The kernel language: Python functions are traced once, and emitters turn the result into GPU code."""

# mypy: implicit-reexport
# ruff: noqa: F401
from d4r_shaders.control import (
    barrier,
    kept,
    lane_index,
    local_index,
    loop,
    opaque,
    subgroup_barrier,
    subgroup_index,
    when,
    workgroup_id,
)
from d4r_shaders.half import narrow, narrow_pair, pack_exact, pack_half, unpack_half
from d4r_shaders.ir import Kernel
from d4r_shaders.memory import Array, Buffer, Shared, Tile, Uniforms, Variable, load_texel, store_texel
from d4r_shaders.target import MatrixUnits, Target
from d4r_shaders.tiles import (
    load_right_by_rows,
    load_tile,
    map_tiles,
    multiply_add,
    narrow_tile,
    store_tile,
    tile_from_words,
    tile_words,
    widen_tile,
    zero_tile,
)
from d4r_shaders.tracer import kernel
from d4r_shaders.types import boolean, f16, f16x2, f32, f32x2, f32x4, i32, u32, u32x2, u32x4
from d4r_shaders.values import (
    Value,
    clamp,
    exp2,
    floor,
    fma,
    inverse_sqrt,
    log2,
    maximum,
    minimum,
    round_even,
    select,
    sqrt,
    typed,
    vector,
)
