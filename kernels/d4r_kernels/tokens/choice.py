"""Which token schedules suit a layer on a target."""

from collections.abc import Iterator
from itertools import product

from d4r_kernels.tokens.layer import TokenLayer
from d4r_kernels.tokens.schedule import TokenSchedule
from d4r_kernels.tokens.tile_math import SubgroupTiles, ThreadTiles, TileMath
from d4r_kernels.tokens.wide_layer import WideTokenLayer
from d4r_kernels.tokens.wide_schedule import WideSchedule
from d4r_shaders import Target

# Windows, threads, heads and hidden channels, for each width of token. The fastest on an H100 comes first;
# there, room for more workgroups counts for more than fewer barriers.
_ON_MATRIX_UNITS = {
    32: [(4, 128, 1, 64)],
    64: [(4, 128, 1, 64)],
    96: [(4, 256, 2, 128), (4, 256, 1, 64)],
    128: [(2, 128, 2, 128), (4, 256, 2, 128), (4, 256, 1, 64)],
}
_LONE_MERGE_ON_MATRIX_UNITS = [(4, 64, 1, 64)]
"""A lone merge has one product of few tiles, which leaves further subgroups idle."""
_EXPANDING_64_ON_MATRIX_UNITS = [(4, 256, 1, 64)]
_SMALLEST_ON_MATRIX_UNITS = [(4, 256, 1, 32), (4, 128, 1, 32)]
_IN_THREADS = {
    32: [(4, 64, 1, 64)],
    64: [(2, 64, 1, 64)],
    96: [(2, 64, 1, 64)],
    128: [(2, 128, 1, 64)],
}
_SMALLEST_IN_THREADS = [(2, 128, 1, 32), (1, 64, 1, 32)]
_IN_SOFTWARE = [(2, 128, 1, 64)]
"""With so many subgroups each has a tile or two, which compiles quickly."""
_IN_FEW_REGISTERS = [(4, 512, 1, 64), (2, 256, 1, 64), (4, 384, 1, 64), (2, 384, 1, 64), (2, 512, 1, 64)]
"""More threads share the residual, which stays in registers."""


def candidates(layer: TokenLayer, target: Target) -> Iterator[TokenSchedule]:
    options: list[tuple[TileMath, list[tuple[int, int, int, int]], bool]] = []
    if target.matrix:
        sizes = _ON_MATRIX_UNITS[layer.width]
        if target.software:
            sizes = _IN_SOFTWARE
        elif layer.width == 32 and not (layer.heads or layer.coarse):
            sizes = _LONE_MERGE_ON_MATRIX_UNITS + sizes
        elif layer.width == 64 and layer.coarse:
            sizes = _EXPANDING_64_ON_MATRIX_UNITS + sizes
        tiles = SubgroupTiles.of(target.matrix)
        if target.matrix.has_few_registers:
            options += [(tiles, _IN_FEW_REGISTERS, unrolls_steps) for unrolls_steps in (False, True)]
        options.append((tiles, sizes + _SMALLEST_ON_MATRIX_UNITS, False))
    options.append((ThreadTiles(), _IN_THREADS[layer.width] + _SMALLEST_IN_THREADS, False))
    for math, sizes, unrolls_steps in options:
        for windows, threads, heads, hidden in sizes:
            schedule = TokenSchedule(
                target,
                layer=layer,
                math=math,
                windows=windows,
                threads=threads,
                heads=heads,
                hidden=hidden,
                unrolls_steps=unrolls_steps,
            )
            if schedule.fits:
                yield schedule


# Threads and hidden channels, for each width of token.
_WIDE_ON_MATRIX_UNITS = {
    32: [(64, 64)],
    64: [(128, 64)],
    96: [(256, 64)],
    128: [(256, 128)],
    160: [(256, 64)],
}
_WIDE_IN_FEW_REGISTERS = [(512, 64), (384, 64), (640, 64), (256, 64), (1024, 64)]
_WIDE_OTHERWISE = [(256, 64), (256, 32), (128, 32)]


def wide_candidates(layer: WideTokenLayer, target: Target) -> Iterator[WideSchedule]:
    options: list[tuple[TileMath, list[tuple[int, int]], bool]] = []
    if target.matrix and not layer.spilled:
        sizes = [] if target.software else _WIDE_ON_MATRIX_UNITS[layer.channels]
        tiles = SubgroupTiles.of(target.matrix)
        if target.matrix.has_few_registers and layer.channels > 32:
            options += [(tiles, _WIDE_IN_FEW_REGISTERS, unrolls_steps) for unrolls_steps in (False, True)]
        options.append((tiles, sizes + _WIDE_OTHERWISE, False))
    options.append((ThreadTiles(), _WIDE_OTHERWISE, False))
    for (math, sizes, unrolls_steps), is_tight in product(options, (False, True)):
        for threads, hidden in sizes:
            schedule = WideSchedule(
                target,
                layer=layer,
                math=math,
                threads=threads,
                hidden=hidden,
                is_tight=is_tight,
                unrolls_steps=unrolls_steps,
            )
            if schedule.fits:
                yield schedule
