"""The kernel language: Python functions are traced once, and emitters turn the result into GPU code."""

from d4r_shaders.control import barrier, lane_index, local_index, loop, subgroup_index, when, workgroup_id
from d4r_shaders.half import pack_exact, pack_half, unpack_half
from d4r_shaders.ir import Kernel
from d4r_shaders.memory import Array, Buffer, Shared, Tile, Variable
from d4r_shaders.target import MatrixUnits, Target
from d4r_shaders.tiles import (
    load_tile,
    map_tiles,
    multiply_add,
    store_tile,
    tile_from_words,
    tile_words,
    zero_tile,
)
from d4r_shaders.tracer import kernel
from d4r_shaders.types import boolean, f32, f32x4, i32, u32, u32x2, u32x4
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

__all__ = [
    "Array",
    "Buffer",
    "Kernel",
    "MatrixUnits",
    "Shared",
    "Target",
    "Tile",
    "Value",
    "Variable",
    "barrier",
    "boolean",
    "clamp",
    "exp2",
    "f32",
    "f32x4",
    "floor",
    "fma",
    "i32",
    "inverse_sqrt",
    "kernel",
    "lane_index",
    "load_tile",
    "local_index",
    "log2",
    "loop",
    "map_tiles",
    "maximum",
    "minimum",
    "multiply_add",
    "pack_exact",
    "pack_half",
    "round_even",
    "select",
    "sqrt",
    "store_tile",
    "subgroup_index",
    "tile_from_words",
    "tile_words",
    "typed",
    "u32",
    "u32x2",
    "u32x4",
    "unpack_half",
    "vector",
    "when",
    "workgroup_id",
    "zero_tile",
]
