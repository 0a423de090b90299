"""What the kernels for both sizes of window share."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from d4r_kernels.index import Index
from d4r_kernels.lane_order import IntoLaneOrder
from d4r_kernels.schedule import Preparation, Schedule
from d4r_kernels.tensors import GROUP
from d4r_kernels.tokens.layout import Layout
from d4r_kernels.tokens.products import Operand, SharedSums, Staged, Sums, Teams
from d4r_kernels.tokens.tile_math import Parts, SubgroupTiles, TileMath
from d4r_shaders import Value, barrier, loop


@dataclass(frozen=True, kw_only=True)
class TeamSchedule(Schedule):
    layer: Layout
    math: TileMath
    threads: int
    unrolls_steps: bool = False
    """The loops over heads and hidden channels are written out, which saves registers on Intel."""
    ahead: int = 0
    """So many of a product's inputs have their weights read before the barrier that it waits for."""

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
        self._unrolls_steps, self._ahead = schedule.unrolls_steps, schedule.ahead
        self.math, self.teams = schedule.math, schedule.teams
        self.weights, self.constants = schedule.layer.weights, schedule.layer.constants

    def steps(self, count: int) -> Iterator[Index]:
        return map(Index.of, range(count) if count == 1 or self._unrolls_steps else self.looped_steps(count))

    def looped_steps(self, count: int) -> Iterator[Value]:
        return loop(count)

    def dense(self, source: Operand, rows: int, name: str, first: Index | int = 0, columns: int = 0) -> Sums:
        """Compute source · weights + bias, for all the columns or some."""
        weights = self.weights[name]
        sums = SharedSums(self.teams, rows, columns or weights.lines)
        if (bias := self.constants.get(f"{name}_bias")) is not None:
            sums.update(lambda _, row, column: self.teams.bias(bias, column + first))
        sums.add(source, weights.offset(first), weights.depth)
        return sums

    def request(self, sums: Sums, weights: Operand, depth: int) -> None:
        if self.teams.unroll:
            sums.request(weights, min(depth, self._ahead))

    def dense_after_barrier(self, source: Operand, rows: int, name: str) -> Sums:
        weights = self.weights[name]
        self.request(SharedSums(self.teams, rows, weights.lines), weights, weights.depth)
        barrier()
        return self.dense(source, rows, name)

    def store(self, sums: Sums, place: Staged, to_fp8: Callable[[Value], Value] | None = None) -> None:
        """Store sums through a function that ends in FP8, or else rounded to f16."""

        def store(tile: Parts, row: Index, column: Index) -> None:
            values = self.math.map(to_fp8, self.math.narrow(tile)) if to_fp8 else tile
            place.store(self.math, values, row, column, exact=to_fp8 is not None)

        sums.for_each(store)

    def add_bias(self, sums: Sums, name: str) -> None:
        start = self.constants[name]
        sums.update(
            lambda tile, _, column: self.math.map(lambda a, b: a + b, tile, self.teams.bias(start, column))
        )
