"""The schedule on matrix tiles for any layer: sums stay in registers, and weights stream past them."""

from dataclasses import dataclass

from d4r_kernels.convolution.tile_writers import Corner
from d4r_kernels.convolution.tiled import Tiled
from d4r_kernels.index import Index, ceil_div
from d4r_kernels.schedule import Grid
from d4r_shaders import (
    Kernel,
    Shared,
    Variable,
    barrier,
    kernel,
    local_index,
    loop,
    multiply_add,
    u32x4,
    workgroup_id,
    zero_tile,
)


@dataclass(frozen=True, kw_only=True)
class Streamed(Tiled):
    """A workgroup computes one block of `rows` rows, staging a few tiles of input channels at a time.

    A column of the kernel is loaded once for all the rows, and each staged row once for the column.
    """

    staged_tiles: int

    @property
    def staged_channels(self) -> int:
        return self.staged_tiles * self.units.k

    @property
    def staged_rows(self) -> int:
        return self.rows + self.convolution.kernel_height - 1

    @property
    def written_rows(self) -> int:
        return 1

    @property
    def held_tiles(self) -> tuple[int, int]:
        return self.convolution.kernel_height * self.channel_tiles, self.rows * self.channel_tiles

    def grid(self, width: int, height: int) -> Grid:
        return ceil_div(width, self.strip), ceil_div(height, self.rows), self.channel_blocks

    def trace(self) -> Kernel:
        convolution = self.convolution
        kernel_rows = range(convolution.kernel_height)

        @kernel(self.target, workgroup_size=self.threads)
        def convolve_streamed() -> None:
            block_x, block_y, channel_block = map(Index, workgroup_id())
            left, top = block_x * self.strip, block_y * self.rows
            first_channel = channel_block * self.block.channels
            writer = self.writer(convolution.output, self.block, first_channel)
            height = convolution.source.extent()[1]
            staged = Shared("staged", u32x4, self.staged_vectors)
            x, channels = self.subgroup_place()

            sums = [{each: Variable(zero_tile()) for each in channels} for _ in range(self.rows)]
            for chunk in map(Index, loop(self.input_tiles // self.staged_tiles)):
                self._stage(staged, left, top, chunk * self.staged_groups)
                barrier()
                for step in map(Index, loop(convolution.kernel_width * self.staged_tiles)):
                    dx, k = step // self.staged_tiles, step % self.staged_tiles
                    weights = {
                        (each, y): self.weight_tile(
                            first_channel + each, y, dx, chunk * self.staged_tiles + k
                        )
                        for each in channels
                        for y in kernel_rows
                    }
                    for row in range(self.staged_rows):
                        pixels = self.pixel_tile(staged, Index.of(row), x + dx, k)
                        for (channel, y), weight in weights.items():
                            if 0 <= row - y < self.rows:
                                held = sums[row - y][channel]
                                held.value = multiply_add(pixels, weight, held.value)
                barrier()

            for row, finished in enumerate(sums):
                corner = Corner(left, (top + row).value, top.value, height)
                for channel, held in finished.items():
                    writer.put(held.value, corner, 0, x, channel)
                writer.flush(corner)
                if writer.workgroup_memory(self.block):
                    barrier()

        return convolve_streamed

    def _stage(self, staged: Shared, left: Index, top: Index, first_group: Index) -> None:
        count = self.staged_rows * self.staged_width * self.staged_groups
        for item in map(Index, loop(count, start=local_index(), step=self.threads)):
            pixel, group = item // self.staged_groups, item % self.staged_groups
            row, x = pixel // self.staged_width, pixel % self.staged_width
            staged[self.staged_at(row, x, group)] = self.fetch(left + x, top + row, first_group + group)
