"""The fastest schedule, for layers whose weights fit in registers."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import product
from typing import ClassVar

from d4r_kernels.convolution.loaders import BlindLoader, CarefulLoader, suits_blind_loads
from d4r_kernels.convolution.prefetch import Prefetch
from d4r_kernels.convolution.tile_writers import (
    BiasedWriter,
    Corner,
    RegisterWriter,
    SharedWriter,
    TileWriter,
    bias_of,
    operands_of,
)
from d4r_kernels.convolution.tiled import Tiled
from d4r_kernels.convolution.weight_tiles import WEIGHTS, WeightTiles
from d4r_kernels.index import Index, ceil_div, round_up
from d4r_kernels.schedule import Grid
from d4r_kernels.tensors import GROUP, SIZES
from d4r_shaders import (
    Kernel,
    Shared,
    Tile,
    Value,
    Variable,
    barrier,
    kernel,
    load_tile,
    local_index,
    loop,
    maximum,
    minimum,
    multiply_add,
    typed,
    u32,
    u32x4,
    when,
    workgroup_id,
    zero_tile,
)

_SHORTEST_SHARE = 8
"""With fewer rows than this, loading the weights costs more than a second workgroup gains."""
_SHARE_WHEN_UNKNOWN = 48
"""A workgroup takes this many rows if the device does not say how many multiprocessors it has."""


@dataclass(frozen=True, kw_only=True)
class Resident(Tiled):
    """Each subgroup loads the weights of its output channels once, and then walks down strips.

    Every input row is read once. It adds to as many output rows as the kernel is high, and finishes the
    oldest of them. While one half of the staging memory is multiplied, the next rows are on their way
    to the other. The strips, laid end to end, are shared out evenly among as many workgroups as the
    device runs at once, so that none waits for a last wave.
    """

    stages_weights: bool
    """True if the weights reach the registers through workgroup memory. NVIDIA's compiler reads a tile
    from a buffer two bytes at a time, and with a long epilogue the addresses cost it half its occupancy."""
    starts_from_bias: bool = False
    """Starting from the bias shortens the epilogue, but the first products wait for it."""
    warms_operands: bool = False
    """True if the epilogue's stored operands are prefetched a step ahead."""
    holds_constants: bool = False
    """True if the epilogue's biases and slopes stay in registers."""
    loads_blindly: bool = False
    """True for a `BlindLoader`. Its loads start earlier, and so take more registers."""

    choices: ClassVar[Mapping[str, Sequence[int]]] = {
        "rows": (1, 2, 3, 4, 6, 8),
        "columns": (1, 2, 4),
        "channel_subgroups": (1, 2, 3, 4),
        "channel_tiles": (1, 2, 3),
        "stages_weights": (False, True),
        "starts_from_bias": (False, True),
        "warms_operands": (False, True),
        "holds_constants": (False, True),
        "loads_blindly": (False, True),
        "stores_vectors": (False, True),
    }

    @property
    def writer(self) -> type[TileWriter]:
        return BiasedWriter if self.starts_from_bias else super().writer

    @property
    def weights(self) -> WeightTiles:
        return super().weights._replace(may_reorder=False)

    @property
    def likely_registers(self) -> int:
        """`registers` allows for the worst. Short steps keep fewer pixels in flight."""
        return self.registers - (28 if self.rows <= 2 and self.writer is not SharedWriter else 0)

    @property
    def occupancy(self) -> int:
        """Workgroups that a multiprocessor has the registers for. Each of its four quarters has twice
        what one subgroup may use."""
        subgroups = 4 * (2 * self.units.registers // self.likely_registers)
        return max(1, subgroups * self.units.subgroup_size // self.threads)

    @property
    def fits(self) -> bool:
        """A lone workgroup leaves the matrix units idle at each barrier, so there must be room for two."""
        window, output = self.convolution.window, self.convolution.output
        in_registers = super().writer is RegisterWriter
        return (
            (window.stride[0], window.dilation[0]) == (1, 1)
            and (not self.starts_from_bias or (in_registers and bias_of(output) is not None))
            and (not self.warms_operands or (in_registers and bool(operands_of(output))))
            and (not self.holds_constants or in_registers)
            and (not self.loads_blindly or suits_blind_loads(self.convolution.source))
            and super().fits
            and 2 * self.workgroup_memory <= self.target.workgroup_memory
        )

    @property
    def staged_channels(self) -> int:
        return round_up(self.convolution.source.channels, self.units.k)

    @property
    def staged_rows(self) -> int:
        return 2 * self.rows

    @property
    def staged_vectors(self) -> int:
        one_weight_each = self.block.channels * self.units.k // GROUP
        return max(super().staged_vectors, one_weight_each * self.stages_weights)

    @property
    def written_rows(self) -> int:
        return self.rows

    @property
    def held_tiles(self) -> tuple[int, int]:
        column = self.convolution.kernel_height * self.channel_tiles
        return column * self.convolution.kernel_width * self.input_tiles, column

    def grid(self, width: int, height: int) -> Grid:
        rows = ceil_div(width, self.strip) * height
        workgroups = ceil_div(rows, _SHARE_WHEN_UNKNOWN)
        if self.target.compute_units:
            at_once = max(1, self.target.compute_units * self.occupancy // self.channel_blocks)
            workgroups = min(at_once, ceil_div(rows, _SHORTEST_SHARE))
        return min(workgroups, self.target.grid_size), self.channel_blocks, 1

    def trace(self) -> Kernel:
        convolution = self.convolution
        kernel_height = convolution.kernel_height
        depth_steps = list(product(range(convolution.kernel_width), range(self.input_tiles)))
        across, gap = convolution.window.stride[1], convolution.window.dilation[1]

        @kernel(self.target, workgroup_size=self.threads)
        def convolve_resident() -> None:
            first_channel = Index(workgroup_id()[1]) * self.block.channels
            writer = self.writer(convolution.output, self.block, first_channel)
            staged = Shared("staged", u32x4, self.staged_vectors)
            x, channels = self.subgroup_place()
            places = list(product(*map(range, (*convolution.window.taps, self.input_tiles))))
            if self.stages_weights:
                weights = self._staged_weights(staged, first_channel, channels, places)
            else:
                weights = {
                    (channel, *place): self.weight_tile(first_channel + channel, *place)
                    for channel, place in product(channels, places)
                }
            warmed = operands_of(convolution.output) if self.warms_operands else []
            staged_half = Variable(typed(0, u32))
            if self.holds_constants and isinstance(writer, RegisterWriter):
                writer.hold_constants(channels)
            if self.loads_blindly:
                BlindLoader.clear(self, staged)

            for left, top, bottom in self._my_strips():
                loader = (BlindLoader if self.loads_blindly else CarefulLoader)(self, staged, left, top)
                prefetch = Prefetch(warmed, self.block, left, first_channel)
                carried = [
                    {each: Variable(zero_tile()) for each in channels} for _ in range(kernel_height - 1)
                ]
                for first in loop(bottom + (kernel_height - 1), start=top, step=self.rows):
                    first_staged = Index(staged_half.value) * self.rows
                    staged_half.value = 1 - staged_half.value
                    prefetch.finish(staged)
                    loader.advance(first, first_staged)
                    prefetch.start(first + self.rows - (kernel_height - 1))

                    corner = Corner(left, first - (kernel_height - 1), top, bottom)
                    unfinished = [{each: held.value for each, held in row.items()} for row in carried]
                    for row in range(self.rows):
                        for channel in channels:
                            writer.expect(corner, row, x, channel)
                        unfinished.append({each: writer.start(each) for each in channels})
                        for dx, k in depth_steps:
                            pixels = self.pixel_tile(staged, first_staged + row, x * across + dx * gap, k)
                            for y, sums in enumerate(reversed(unfinished)):
                                for each in channels:
                                    sums[each] = multiply_add(pixels, weights[each, y, dx, k], sums[each])
                        writer.put_row(unfinished.pop(0), corner, row, x)
                    for held_row, sums in zip(carried, unfinished, strict=True):
                        for channel in channels:
                            held_row[channel].value = sums[channel]
                    writer.flush(corner)

        return convolve_resident

    def _staged_weights(
        self, staged: Shared, first_channel: Index, channels: list[Index], places: list[tuple[int, ...]]
    ) -> dict[tuple[Index | int, ...], Tile]:
        """Load weights by first channel and place (y, x, input tile). As many as fit are staged at once."""
        units = self.units
        output_tiles, vectors = self.block.channels // units.n, units.n * units.k // GROUP
        together = self.staged_vectors // (output_tiles * vectors)
        weights: dict[tuple[Index | int, ...], Tile] = {}
        for first in range(0, len(places), together):
            some = places[first : first + together]
            run = len(some) * vectors
            count = output_tiles * run
            for start in range(0, count, self.threads):
                item = Index(local_index()) + start
                tile = (first_channel // units.n + item // run) * len(places) + first
                with when(item.value < count) if start + self.threads > count else nullcontext():
                    staged[item.value] = WEIGHTS[(tile * vectors + item % run).value]
            barrier()
            for channel, (at, place) in product(channels, enumerate(some)):
                index = channel // units.n * run + at * vectors
                weights[channel, *place] = load_tile("right", staged, index.value, units.k // GROUP)
            barrier()
        return weights

    def _my_strips(self) -> Iterator[tuple[Index, Value, Value]]:
        """Loops over this workgroup's share: a strip's left edge, its first row and the row to stop at."""
        self.convolution.source.extent()
        width, height = self.convolution.output.extent()
        rows, workgroups = (width + (self.strip - 1)) // self.strip * height, SIZES[0][0]
        share = (rows + workgroups - 1) // workgroups
        begin = minimum(workgroup_id()[0] * share, rows)
        end = minimum(begin + share, rows)
        for strip in loop((end + height - 1) // height, start=begin // height):
            first = strip * height
            yield Index(strip) * self.strip, maximum(begin, first) - first, minimum(end - first, height)
