"""Which token schedules suit a layer on a target."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, product
from typing import NamedTuple

from d4r_kernels.tokens.layer import TokenLayer
from d4r_kernels.tokens.own_windows import OwnWindows
from d4r_kernels.tokens.row import RowSchedule
from d4r_kernels.tokens.shared_windows import SharedWindows
from d4r_kernels.tokens.tile_math import SubgroupTiles, ThreadTiles, TileMath
from d4r_kernels.tokens.wide_layer import WideTokenLayer
from d4r_kernels.tokens.wide_schedule import WideSchedule
from d4r_shaders import Target


class Form(NamedTuple):
    """These are the settings of `SharedWindows`."""

    windows: int
    threads: int
    heads: int = 1
    hidden: int = 64
    ahead: int = 0
    buffers: int = 1
    unrolls_steps: bool = False


# Windows, threads and hidden channels on an H200, by width. The widest tokens are too few for this schedule.
_OWN_WINDOWS = {32: (4, 64, 32), 64: (8, 128, 64), 96: (4, 64, 64)}
_WIDEST = Form(4, 128, 2, 128, ahead=32)
# Of the forms that any matrix units can run, these are the fastest on an H200, by role and width. There, room
# for more workgroups counts for more than fewer barriers. A lone merge has one product of few tiles, which
# leaves further subgroups idle.
_FASTEST = {
    ("merge", 32): Form(8, 64),
    ("expand", 32): Form(8, 128),
    ("encoder", 32): Form(4, 128, ahead=64, buffers=2, unrolls_steps=True),
    ("decoder", 32): Form(4, 128, hidden=128, ahead=32, unrolls_steps=True),
    ("encoder", 64): Form(4, 128, ahead=64, buffers=2, unrolls_steps=True),
    ("decoder", 64): Form(4, 128, ahead=64, unrolls_steps=True),
    ("encoder", 96): Form(4, 192, 2, 96),
    ("decoder", 96): Form(4, 128, 2, 128),
    ("plain", 128): Form(4, 128, 2, 128),
}
_ON_MATRIX_UNITS = {
    32: [Form(4, 128)],
    64: [Form(4, 128), Form(4, 256)],
    96: [Form(4, 256, 2, 128), Form(4, 256)],
    128: [Form(2, 128, 2, 128), Form(4, 256, 2, 128), Form(4, 256)],
}
_SMALLEST_ON_MATRIX_UNITS = [Form(4, 256, 1, 32), Form(4, 128, 1, 32)]
_IN_THREADS = {32: Form(4, 64), 64: Form(2, 64), 96: Form(2, 64), 128: Form(2, 128)}
_SMALLEST_IN_THREADS = [Form(2, 128, 1, 32), Form(1, 64, 1, 32)]
_IN_SOFTWARE = Form(2, 128)
"""With so many subgroups each has a tile or two, which compiles quickly."""
_IN_FEW_REGISTERS = [Form(4, 512), Form(2, 256), Form(4, 384), Form(2, 384), Form(2, 512), Form(4, 256)]
"""More threads share the residual, which stays in registers."""


def role(layer: TokenLayer) -> str:
    if not layer.heads:
        return "expand" if layer.coarse else "merge"
    return "decoder" if layer.coarse else "encoder" if layer.merged else "plain"


def _ever_leaner(tiles: SubgroupTiles) -> list[tuple[TileMath, bool]]:
    """List maths, and whether steps are unrolled. Each takes fewer registers than the last, and more code."""
    hidden = replace(tiles, hides_strides=True)
    return [(tiles, False), (hidden, False), (hidden, True)]


def candidates(layer: TokenLayer, target: Target) -> Iterator[RowSchedule]:
    yield from (each for each in chain(_for_nvidia(layer, target), _for_any(layer, target)) if each.fits)


def _for_nvidia(layer: TokenLayer, target: Target) -> Iterator[RowSchedule]:
    """Of the cards that Vulkan drives, only NVIDIA's suit lane order."""
    if target.software or target.architecture or not (layer.heads and target.matrix):
        return
    if not (math := SubgroupTiles.of(target.matrix)).in_lane_order:
        return
    if layer.width in _OWN_WINDOWS:
        windows, threads, hidden = _OWN_WINDOWS[layer.width]
        yield OwnWindows(
            target, layer=layer, math=math, windows=windows, threads=threads, hidden=hidden, scout_rows=1
        )
    else:
        yield SharedWindows(target, layer=layer, math=math, **_WIDEST._asdict(), scout_rows=1)


def _for_any(layer: TokenLayer, target: Target) -> Iterator[RowSchedule]:
    options: list[tuple[TileMath, Form]] = []
    if target.matrix:
        tiles, fastest = SubgroupTiles.of(target.matrix), _FASTEST.get((role(layer), layer.width))
        if target.matrix.has_few_registers:
            for (math, unrolls), form in product(_ever_leaner(tiles), _IN_FEW_REGISTERS):
                options.append((math, form._replace(unrolls_steps=unrolls)))
        forms = [_IN_SOFTWARE] if target.software else [fastest, *_ON_MATRIX_UNITS[layer.width]]
        options += [(tiles, form) for form in (*forms, *_SMALLEST_ON_MATRIX_UNITS) if form]
    options += [(ThreadTiles(), form) for form in (_IN_THREADS[layer.width], *_SMALLEST_IN_THREADS)]
    for math, form in dict.fromkeys(options):
        yield SharedWindows(target, layer=layer, math=math, **form._asdict())


# Threads and hidden channels, for each width of token.
_WIDE_ON_MATRIX_UNITS = {
    32: [(64, 64)],
    64: [(128, 64)],
    96: [(256, 64)],
    128: [(256, 128)],
    160: [(256, 64)],
}
_WIDE_IN_FEW_REGISTERS = [(512, 64), (384, 64), (640, 64), (320, 64), (256, 64), (1024, 64)]
_WIDE_OTHERWISE = [(256, 64), (256, 32), (128, 32)]


def wide_candidates(layer: WideTokenLayer, target: Target) -> Iterator[WideSchedule]:
    options: list[tuple[TileMath, list[tuple[int, int]], bool]] = []
    if target.matrix and not layer.spilled:
        sizes = [] if target.software else _WIDE_ON_MATRIX_UNITS[layer.channels]
        tiles = SubgroupTiles.of(target.matrix)
        usual = [(tiles, sizes + _WIDE_OTHERWISE, False)]
        lean = [(math, _WIDE_IN_FEW_REGISTERS, unrolls) for math, unrolls in _ever_leaner(tiles)]
        options += lean + usual if target.matrix.has_few_registers and layer.channels > 32 else usual + lean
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
