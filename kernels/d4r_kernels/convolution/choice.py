"""Which schedules suit a layer on a target, from the target's capabilities alone."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from d4r_kernels.borders import Window
from d4r_kernels.convolution.base import Convolution, ConvolutionSchedule
from d4r_kernels.convolution.computed import Computed
from d4r_kernels.convolution.direct import Direct
from d4r_kernels.convolution.gathered import Gathered
from d4r_kernels.convolution.linear import Linear
from d4r_kernels.convolution.loaders import suits_blind_loads
from d4r_kernels.convolution.resident import Resident
from d4r_kernels.convolution.source import JoinedInput, Run
from d4r_kernels.convolution.streamed import Streamed
from d4r_kernels.convolution.tile_writers import SharedWriter, bias_of, operands_of, writer_for
from d4r_kernels.convolution.tiled import suits_vectors
from d4r_kernels.convolution.winograd import Winograd
from d4r_kernels.fields import PerChannel, Sum
from d4r_kernels.index import ceil_div, round_up
from d4r_kernels.output import Output
from d4r_kernels.tensors import GROUP, Features
from d4r_shaders import MatrixUnits, Target

_MOST_UNROLLED_TAPS = 17
"""The taps are counted along one axis."""
_MOST_PREFETCHED_TAPS = 25
_MOST_UNROLLED_STEPS = 9 * 16
"""A step is one tap of one tile of input channels."""
_TALL, _SHALLOW = 9, 128
_MOST_JOINED = 2
"""The linear schedule waits for each joined tensor's loads in turn, so with more the streamed one wins."""
_FEWEST_TRANSFORMED = 16
"""With fewer channels on either side, Winograd's transforms cost what they save."""
_SOFTWARE_RESIDENT_TILES = 9
"""A software driver's compile time grows faster than the unrolled code."""


class _Block(NamedTuple):
    """A way for a streamed workgroup to share its output channels."""

    subgroups: int
    tiles: int
    rows: int
    staged_tiles: int
    speed: float
    """The relative speed on 3×3 layers that fill the block, as measured on an H100."""


_BLOCKS = (
    _Block(4, 3, 5, 2, 1.0),
    _Block(4, 2, 8, 1, 0.95),
    _Block(2, 2, 8, 1, 0.87),
    _Block(2, 3, 5, 2, 0.8),
    _Block(1, 3, 4, 1, 0.66),
    _Block(1, 2, 4, 1, 0.58),
    _Block(1, 1, 4, 1, 0.35),
)


def candidates(convolution: Convolution, target: Target) -> Iterator[ConvolutionSchedule]:
    """The schedules that fit the target, the fastest first. With matrix units, operands are f16."""
    schedules: list[ConvolutionSchedule] = []
    if max(convolution.window.taps) <= _MOST_UNROLLED_TAPS:
        if units := target.matrix:
            # A deep 1×1 layer waits on memory, and only the streamed form has enough loads under way.
            is_deep = convolution.window.taps == (1, 1) and convolution.source.channels > 4 * units.k
            if is_deep and len(convolution.source.runs) <= _MOST_JOINED:
                schedules += linear_candidates(convolution, target)
            schedules += _tall(convolution, target, units)
            # A pixel shuffle scatters a tile, and the subgroups then do best to store on their own.
            scatters = convolution.output.shuffle > 1 and suits_vectors(convolution.output, units)
            is_flat = (
                convolution.window.taps == (1, 1)
                and writer_for(convolution.output, units) is not SharedWriter
            )
            for kind in (_streamed, _resident) if is_deep or is_flat else (_resident, _streamed):
                schedules += (
                    replace(each, stores_vectors=scatters) for each in kind(convolution, target, units)
                )
        schedules += _winograd(convolution, target)
        schedules += _direct(convolution, target)
    schedules.append(Gathered(target, convolution))
    return (schedule for schedule in schedules if schedule.fits)


def can_compute_sources(target: Target, channels: int) -> bool:
    """Tell whether `linear_candidates` has a schedule for any layer with up to so many input channels."""
    tensor = Features(channels=channels, depth=channels, half=True)
    window = Window((1, 1), (1, 1), (1, 1), (0, 0))
    layer = Convolution(JoinedInput((Run(tensor, 0, channels // GROUP),)), window, Output(tensor, Sum()))
    return any(linear_candidates(layer, target, Computed(tensor, channels, 0.0)))


def linear_candidates(
    convolution: Convolution, target: Target, computed: Computed | None = None
) -> Iterator[Linear]:
    """The schedules that stage whole pixels, and so can compute them first."""
    window = convolution.window
    if not target.matrix or (window.taps, window.stride, window.lead) != ((1, 1), (1, 1), (0, 0)):
        return
    output_tiles, channels = ceil_div(convolution.sums, target.matrix.n), convolution.source.channels
    # These were the fastest on an H200. Filters gain by long columns, and take the registers of early reads.
    has_filters, is_shallow = bool(computed and computed.filters), channels <= _SHALLOW
    subgroups = min(2 if is_shallow else 4, ceil_div(output_tiles, 2))
    first_rows = 2 if target.software or (is_shallow and not has_filters) else 4
    shapes = [(rows, 4 // subgroups, min(2, output_tiles)) for rows in range(first_rows, 1, -1)]
    for rows, bands, tiles in (*shapes, (1, 1, 1)):
        schedule = Linear(
            target,
            convolution,
            computed=computed,
            rows=rows,
            columns=1,
            bands=bands,
            channel_subgroups=subgroups,
            channel_tiles=tiles,
            reads_early=not has_filters and channels <= 2 * _SHALLOW,
        )
        if schedule.fits:
            yield schedule


def _tall(convolution: Convolution, target: Target, units: MatrixUnits) -> Iterator[Streamed]:
    """With a large kernel and few channels, subgroups above one another share most of their input."""
    if convolution.kernel_height >= _TALL and convolution.sums <= 2 * units.n:
        for rows, bands in ((2, 2),) if target.software else ((4, 4), (4, 2)):
            yield Streamed(
                target,
                convolution,
                rows=rows,
                columns=1,
                bands=bands,
                channel_subgroups=ceil_div(convolution.sums, units.n),
                channel_tiles=1,
                staged_tiles=1,
            )


def _even_share(count: int, most: int) -> int:
    """The size of the fewest equal parts, none above `most`, that cover `count`."""
    return ceil_div(count, ceil_div(count, most))


def _resident(convolution: Convolution, target: Target, units: MatrixUnits) -> Iterator[Resident]:
    subgroups = _even_share(ceil_div(convolution.sums, units.n), 4)
    output, is_tall = convolution.output, convolution.kernel_height > 1
    in_registers, has_operands = writer_for(output, units) is not SharedWriter, bool(operands_of(output))
    sparing = Resident(
        target,
        convolution,
        rows=2,
        columns=4 // subgroups,
        channel_subgroups=subgroups,
        channel_tiles=1,
        stages_weights=has_operands or not in_registers,
        warms_operands=in_registers and has_operands and is_tall,
    )
    if not target.software:
        yield from _forms_of(sparing)
    elif sparing.held_tiles[0] <= _SOFTWARE_RESIDENT_TILES:
        yield replace(sparing, rows=1, loads_blindly=suits_blind_loads(convolution.source))


def _forms_of(sparing: Resident) -> Iterator[Resident]:
    """Yield forms that spend registers to spare instructions, and then those that need fewer."""
    convolution, in_registers = sparing.convolution, sparing.writer is not SharedWriter
    quick = replace(
        sparing,
        starts_from_bias=in_registers and bias_of(convolution.output) is not None,
        holds_constants=in_registers,
        loads_blindly=suits_blind_loads(convolution.source),
    )
    # Four workgroups of three subgroups just fill a multiprocessor's quarters, with no registers to spend.
    is_cramped = sparing.channel_subgroups == 3 and in_registers and sparing.occupancy == 4
    if is_cramped and sparing.units.has_half_tiles:
        yield _on_half_tiles(quick)
    may_spend = convolution.kernel_height > 1 and not is_cramped
    if may_spend and in_registers:
        # After as many rows as the kernel is high, the sums are back in their own registers.
        yield from (replace(quick, rows=rows) for rows in ((6, 3) if sparing.input_tiles == 1 else (3,)))
    # With registers for three subgroups in each quarter of a multiprocessor, one can afford to wait.
    is_roomy = 3 * sparing.likely_registers <= 2 * sparing.units.registers
    waits_for_bias = is_roomy and quick.starts_from_bias and not sparing.stages_weights
    for rows in (2, 1):
        if may_spend:
            yield replace(quick, rows=rows)
            if rows > 1 and quick.columns == 4 and not is_roomy:
                yield replace(quick, columns=2)
        yield replace(sparing, rows=rows, starts_from_bias=waits_for_bias)


def _on_half_tiles(quick: Resident) -> Resident:
    """Three tiles of channels are six half tiles, which four subgroups can share evenly, two by two."""
    constants = sum(isinstance(each, PerChannel) for each in {*quick.convolution.output.value.walk()})
    return replace(
        quick,
        target=replace(quick.target, matrix=quick.units.halved),
        rows=2 if quick.stages_weights else 3,
        columns=2,
        channel_subgroups=2,
        channel_tiles=3,
        stages_weights=True,
        holds_constants=constants < 2,
    )


def _streamed(convolution: Convolution, target: Target, units: MatrixUnits) -> Iterator[Streamed]:
    output_tiles = ceil_div(convolution.sums, units.n)
    input_tiles = ceil_div(convolution.source.channels, units.k)
    taps = convolution.kernel_height * convolution.kernel_width

    def schedule(subgroups: int, tiles: int, rows: int, staged: int, prefetches: bool) -> Streamed:
        return Streamed(
            target,
            convolution,
            rows=rows,
            columns=4 // subgroups,
            channel_subgroups=subgroups,
            channel_tiles=tiles,
            staged_tiles=_even_share(input_tiles, staged),
            prefetches=prefetches,
        )

    if not target.software:
        if taps == 1:
            # A chunk that lies within one tensor is fetched in one go.
            runs = [run.groups * GROUP // units.k for run in convolution.source.runs[:-1]]
            staged = next(tiles for tiles in (4, 3, 2, 1) if all(each % tiles == 0 for each in runs))
            tiles, rows = (2, 4) if output_tiles > 4 else (1, 2)
            yield schedule(_even_share(output_tiles, 4), tiles, rows, staged, True)
        elif convolution.source.runs[1:] and output_tiles <= 4 and taps * input_tiles <= _MOST_UNROLLED_STEPS:
            yield replace(schedule(output_tiles, 1, 8, 2, True), unrolls=True)
        best = min(_BLOCKS, key=lambda each: round_up(output_tiles, each.subgroups * each.tiles) / each.speed)
        for rows in (best.rows, best.rows // 2) if taps <= _MOST_PREFETCHED_TAPS else ():
            yield schedule(best.subgroups, best.tiles, rows, best.staged_tiles, True)
    for rows, channel_tiles, staged_tiles in (
        ((2, 1, 2), (2, 1, 1)) if target.software else ((4, 2, 2), (4, 1, 2), (2, 1, 1))
    ):
        tiles = _even_share(output_tiles, channel_tiles)
        yield schedule(_even_share(ceil_div(output_tiles, tiles), 4), tiles, rows, staged_tiles, False)


def _winograd(convolution: Convolution, target: Target) -> Iterator[Winograd]:
    output, source = convolution.output, convolution.source
    if min(source.channels, convolution.sums) < _FEWEST_TRANSFORMED:
        return
    if target.software:
        forms = [(2, True), (2, False)]
    else:
        is_roomy = not target.has_few_registers
        # Each form takes fewer registers than the one before, where the compiler keeps two f16 in one.
        forms = [*[(16, True)] * is_roomy, (8, True)]
        forms += [*[(8, False)] * (is_roomy and output.group_sums <= GROUP), (4, False), (2, False)]
    for blocks, in_pairs in forms:
        # More groups would share the transforms better, but then fewer blocks share each weight that is read.
        groups = _even_share(output.groups, 6 if blocks > 8 else 4)
        teams = 4 if blocks <= 8 and 64 * groups <= target.workgroup_size else 2
        if blocks > 8 and groups > 2:
            teams = 1
        # Each thread stages one item if it can, and makes one pixel from each exchange.
        depth = ceil_div(groups, 2) if in_pairs or blocks < 8 else 1
        exchanged = min(blocks, 4 if output.group_sums <= GROUP else 2)
        for count in (exchanged, exchanged // 2):
            yield Winograd(
                target,
                convolution,
                blocks=blocks,
                teams=teams,
                across=8 if blocks > 8 or blocks * teams > 16 else 4,
                groups=groups,
                staged_groups=depth if source.groups % depth == 0 else 1,
                exchanged=count,
                in_pairs=in_pairs,
            )


def _direct(convolution: Convolution, target: Target) -> Iterator[Direct]:
    output = convolution.output
    pixels = 8 if output.group_sums <= 12 else 4
    can_unroll = not target.software and convolution.kernel_height * convolution.kernel_width <= 9
    groups = _even_share(output.groups, 4)
    # Each form takes fewer registers than the one before.
    forms = [(pixels, can_unroll), (pixels, False), (4, can_unroll), (4, False)]
    forms = forms[-1:] if target.has_few_registers else forms
    # With few taps, adding a run to its totals takes as long as pairs save.
    paired = [(*forms[0], True)] * (convolution.kernel_height * convolution.kernel_width > 4)
    for own_pixels, unroll, in_pairs in dict.fromkeys([*paired, *((*each, False) for each in forms)]):
        shapes = ((4 * pixels // own_pixels, 8), (2, 8), (2, 4), (1, 4), (1, 1))
        schedules = (
            Direct(
                target,
                convolution,
                pixels=own_pixels,
                across=across,
                rows=rows,
                groups=groups,
                unroll_rows=unroll,
                in_pairs=in_pairs,
            )
            for across, rows in shapes
        )
        yield from islice((each for each in schedules if each.fits), 1)
