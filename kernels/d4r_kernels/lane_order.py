"""Puts operand tiles into the order in which a device's lanes hold them.

NVIDIA's compiler reads a tile from a buffer two bytes at a time. In lane order, each lane reads its part
with one load. That order is the device's secret, so the device does the reordering, once.
"""

from dataclasses import dataclass
from typing import Literal

from d4r_kernels.schedule import Grid, Schedule
from d4r_kernels.tensors import GROUP
from d4r_shaders import (
    Buffer,
    Kernel,
    MatrixUnits,
    barrier,
    kernel,
    lane_index,
    load_tile,
    tile_words,
    u32x4,
    workgroup_id,
)


def suits_lane_order(units: MatrixUnits) -> bool:
    """Tell whether a lane's part of either operand is one vector, and no two lanes hold the same."""
    return (
        units.has_known_lanes
        and units.m == units.n
        and units.operand_registers == 4
        and units.n * units.k == GROUP * units.subgroup_size
    )


@dataclass(frozen=True)
class IntoLaneOrder(Schedule):
    """Reorders in place tiles that lie whole, one after another. The grid's width counts vectors."""

    side: Literal["left", "right"]

    def grid(self, width: int, height: int) -> Grid:
        assert self.target.matrix
        return width // self.target.matrix.subgroup_size, 1, 1

    def trace(self) -> Kernel:
        units = self.target.matrix
        assert units

        @kernel(self.target, workgroup_size=units.subgroup_size)
        def into_lane_order() -> None:
            tiles, first = Buffer("tiles", u32x4, writable=True), workgroup_id()[0] * units.subgroup_size
            words = tile_words(load_tile(self.side, tiles, first, units.k // GROUP))
            barrier()
            tiles[first + lane_index()] = words

        return into_lane_order
