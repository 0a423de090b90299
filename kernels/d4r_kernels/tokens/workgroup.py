"""What the kernels for both sizes of window share."""

from collections.abc import Iterator
from dataclasses import dataclass

from d4r_kernels.index import Index
from d4r_kernels.lane_order import IntoLaneOrder
from d4r_kernels.schedule import Preparation, Schedule
from d4r_kernels.tensors import GROUP
from d4r_kernels.tokens.layout import Layout
from d4r_kernels.tokens.products import Operand, SharedSums, Sums, Teams
from d4r_kernels.tokens.tile_math import SubgroupTiles, TileMath
from d4r_shaders import loop


@dataclass(frozen=True, kw_only=True)
class TeamSchedule(Schedule):
    layer: Layout
    math: TileMath
    threads: int
    unrolls_steps: bool = False
    """The loops over heads and hidden channels are written out, which saves registers on Intel."""

    @property
    def teams(self) -> Teams:
        unroll = isinstance(self.math, SubgroupTiles) and not self.target.software
        return Teams(self.math, self.threads // self.math.team_size, unroll)

    @property
    def preparations(self) -> list[Preparation]:
        if not (isinstance(self.math, SubgroupTiles) and self.math.in_lane_order):
            return []
        return [
            Preparation(IntoLaneOrder(self.target, matrix.side), each.start, each.lines * each.depth // GROUP)
            for matrix, each in zip(self.layer.matrices(), self.layer.weights.values(), strict=True)
        ]


class Workgroup:
    def __init__(self, schedule: TeamSchedule) -> None:
        self._unrolls_steps = schedule.unrolls_steps
        self.math, self.teams = schedule.math, schedule.teams
        self.weights, self.constants = schedule.layer.weights, schedule.layer.constants

    def steps(self, count: int) -> Iterator[Index]:
        return map(Index.of, range(count) if count == 1 or self._unrolls_steps else loop(count))

    def dense(self, source: Operand, rows: int, name: str, first: Index | int = 0, columns: int = 0) -> Sums:
        """Compute source · weights + bias, for all the columns or some."""
        weights = self.weights[name]
        sums = SharedSums(self.teams, rows, columns or weights.lines)
        if (bias := self.constants.get(f"{name}_bias")) is not None:
            sums.update(lambda _, row, column: self.teams.bias(bias, column + first))
        sums.add(source, weights.offset(first), weights.depth)
        return sums

    def add_bias(self, sums: Sums, name: str) -> None:
        start = self.constants[name]
        sums.update(
            lambda tile, _, column: self.math.map(lambda a, b: a + b, tile, self.teams.bias(start, column))
        )
