"""Which schedules suit a layer on a target, from the target's capabilities alone."""

from collections.abc import Iterator

from d4r_kernels.convolution.base import Convolution, ConvolutionSchedule
from d4r_kernels.convolution.direct import Direct
from d4r_kernels.convolution.resident import Resident
from d4r_kernels.convolution.streamed import Streamed
from d4r_kernels.index import ceil_div
from d4r_shaders import MatrixUnits, Target

_SOFTWARE_RESIDENT_TILES = 9
"""A software driver's compile time grows faster than the unrolled code."""


def candidates(convolution: Convolution, target: Target) -> Iterator[ConvolutionSchedule]:
    """The schedules that fit the target, the fastest first. With matrix units, operands are f16."""
    schedules: list[ConvolutionSchedule] = [*_direct(convolution, target)]
    if target.matrix:
        units = target.matrix
        schedules[:0] = [*_resident(convolution, target, units), *_streamed(convolution, target, units)]
    return (schedule for schedule in schedules if schedule.fits)


def _even_share(count: int, most: int) -> int:
    """The size of the fewest equal parts, none above `most`, that cover `count`."""
    return ceil_div(count, ceil_div(count, most))


def _resident(convolution: Convolution, target: Target, units: MatrixUnits) -> Iterator[Resident]:
    subgroups = _even_share(ceil_div(convolution.sums, units.n), 4)
    for rows in (1,) if target.software else (4, 2, 1):
        schedule = Resident(
            target,
            convolution,
            rows=rows,
            columns=4 // subgroups,
            channel_subgroups=subgroups,
            channel_tiles=1,
        )
        if not target.software or schedule.held_tiles[0] <= _SOFTWARE_RESIDENT_TILES:
            yield schedule


def _streamed(convolution: Convolution, target: Target, units: MatrixUnits) -> Iterator[Streamed]:
    output_tiles = ceil_div(convolution.sums, units.n)
    input_tiles = ceil_div(convolution.source.channels, units.k)
    for rows, channel_tiles, staged_tiles in ((8, 2, 2), (4, 2, 2), (4, 1, 2), (2, 1, 1)):
        if target.software and rows > 4:
            continue
        tiles = _even_share(output_tiles, channel_tiles)
        subgroups = _even_share(ceil_div(output_tiles, tiles), 4)
        yield Streamed(
            target,
            convolution,
            rows=rows,
            columns=4 // subgroups,
            channel_subgroups=subgroups,
            channel_tiles=tiles,
            staged_tiles=_even_share(input_tiles, staged_tiles),
        )


def _direct(convolution: Convolution, target: Target) -> Iterator[Direct]:
    output = convolution.output
    pixels = 8 if output.group_sums <= 12 else 4
    can_unroll = not target.software and convolution.kernel_height * convolution.kernel_width <= 9
    groups = _even_share(output.groups, 4)
    for unroll in (True, False) if can_unroll else (False,):
        for across, rows in ((4, 8), (2, 8), (2, 4), (1, 4), (1, 1)):
            yield Direct(
                target,
                convolution,
                pixels=pixels,
                across=across,
                rows=rows,
                groups=groups,
                unroll_rows=unroll,
            )
