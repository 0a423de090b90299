"""A convolution's weights as operand tiles of f16, each [output channel][input channel]."""

from typing import NamedTuple

from d4r_kernels.index import Index
from d4r_kernels.lane_order import IntoLaneOrder, suits_lane_order
from d4r_kernels.schedule import Preparation
from d4r_kernels.tensors import GROUP
from d4r_shaders import Buffer, MatrixUnits, Target, Tile, lane_index, load_tile, tile_from_words, u32x4

WEIGHTS = Buffer("weights", u32x4)


class WeightTiles(NamedTuple):
    """So many tiles lie one after another in `WEIGHTS`."""

    target: Target
    units: MatrixUnits
    tiles: int
    may_reorder: bool = True

    @property
    def _in_lane_order(self) -> bool:
        return self.may_reorder and suits_lane_order(self.units) and self.tiles <= self.target.grid_size

    @property
    def preparations(self) -> list[Preparation]:
        vectors = self.tiles * self.units.subgroup_size
        return [Preparation(IntoLaneOrder(self.target, "right"), 0, vectors)] * self._in_lane_order

    def load(self, number: Index) -> Tile:
        at = number * (self.units.n * self.units.k // GROUP)
        if self._in_lane_order:
            return tile_from_words("right", WEIGHTS[(at + lane_index()).value])
        return load_tile("right", WEIGHTS, at.value, self.units.k // GROUP)
