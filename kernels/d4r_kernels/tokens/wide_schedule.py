"""A whole layer with windows of 8×8 tokens in one kernel. A workgroup takes one window."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from d4r_kernels.fields import CONSTANTS
from d4r_kernels.frame import FRAME
from d4r_kernels.index import Index, ceil_div
from d4r_kernels.schedule import Grid
from d4r_kernels.tensors import GROUP
from d4r_kernels.tokens.functions import activation, wide_attention_weight
from d4r_kernels.tokens.layer import HEAD
from d4r_kernels.tokens.products import Operand, SharedSums, Staged, Sums
from d4r_kernels.tokens.tile_math import Parts, pack_group, unpack_group
from d4r_kernels.tokens.wide_layer import SIDE, TOKENS, WideTokenLayer
from d4r_kernels.tokens.windows import Windows
from d4r_kernels.tokens.workgroup import TeamSchedule, Workgroup
from d4r_shaders import (
    Buffer,
    Kernel,
    Shared,
    Value,
    barrier,
    f32,
    f32x4,
    fma,
    i32,
    inverse_sqrt,
    kernel,
    local_index,
    maximum,
    typed,
    u32,
    u32x4,
    vector,
    when,
    workgroup_id,
)

_LEAST_SQUARES = 2.0**-60
"""With this under the root, a token of zeros stays so."""

Function = Callable[[Value], Value]


@dataclass(frozen=True, kw_only=True)
class WideSchedule(TeamSchedule):
    layer: WideTokenLayer
    hidden: int
    """The number of the MLP's channels that are made at a time."""
    is_tight: bool = False
    """Lines in workgroup memory are not padded. That is slower, and lets the widest layers fit 32 kB."""

    choices: ClassVar[Mapping[str, Sequence[int]]] = {
        "threads": (64, 128, 256, 512),
        "hidden": (16, 32, 64, 128),
    }

    def vectors(self, lines: int, width: int) -> int:
        return lines * (width // GROUP | (not self.is_tight))

    @property
    def scratch_vectors(self) -> int:
        """Values come first, and then keys and queries, whose place the weights and the results take."""
        layer, head = self.layer, self.vectors(TOKENS, HEAD)
        rest = (
            max(2 * head, self.vectors(TOKENS, TOKENS))
            if layer.is_scored
            else head * (not layer.projects_first)
        )
        needs = [
            self.vectors(HEAD, TOKENS) + rest,
            self.vectors(TOKENS, max(self.hidden, layer.head_columns)),
            *(self.vectors(TOKENS // 4, each.channels) for each in (layer.coarse, layer.merged) if each),
            self.threads,
        ]
        return max(needs)

    @property
    def token_vectors(self) -> int:
        return 0 if self.layer.spilled else self.vectors(TOKENS, self.layer.channels)

    @property
    def fits(self) -> bool:
        layer, math = self.layer, self.math
        parts, rest = divmod(self.threads, TOKENS)
        return (
            max(math.m, math.n, math.k) <= 16
            and self.threads % math.team_size == rest == layer.channels // GROUP % parts == 0
            and 4 * layer.channels % self.hidden == 0
            and self.threads <= self.target.workgroup_size
            and 16 * (self.token_vectors + self.scratch_vectors) <= self.target.workgroup_memory
        )

    def grid(self, width: int, height: int) -> Grid:
        return ceil_div(width + SIDE - 1, SIDE), ceil_div(height + SIDE - 1, SIDE), 1

    def trace(self) -> Kernel:
        @kernel(self.target, workgroup_size=self.threads)
        def transform_window() -> None:
            _Window(self).run()

        return transform_window


class _Window(Workgroup):
    """Each step starts with its input visible to all."""

    def __init__(self, schedule: WideSchedule) -> None:
        super().__init__(schedule)
        self.schedule, self.layer, width = schedule, schedule.layer, schedule.layer.channels
        if spilled := self.layer.spilled:
            (column, row, _), across = workgroup_id(), spilled.extent()[0] // SIDE
            tokens = Buffer(spilled.binding, u32x4, writable=True, coherent=True)
            self.lines = Staged(
                tokens, width, Index(row * across + column) * (TOKENS * width // GROUP), is_tight=True
            )
        else:
            self.lines = Staged(
                Shared("tokens", u32x4, schedule.token_vectors), width, is_tight=schedule.is_tight
            )
        self.scratch = Shared("scratch", u32x4, schedule.scratch_vectors)

    def _place(self, width: int, start: int = 0) -> Staged:
        return Staged(self.scratch, width, start, is_tight=self.schedule.is_tight)

    def run(self) -> None:
        layer, (column, row, _) = self.layer, workgroup_id()
        shift = vector(*list(CONSTANTS[FRAME.number % 8 + self.constants["shifts"]])[:2]).to(u32)
        cells = (shift + 1) >> 1
        corner, odd = vector(column, row).to(i32) * (SIDE // 2) - cells.to(i32), (shift & 1).to(i32)
        window = Windows(corner, 1, self.schedule.threads, not self.schedule.target.software, SIDE, odd)
        (x, y), (width, height, _) = corner * 2 + odd, layer.result.extent()

        # The launch is sized for the largest shift.
        with when((x < width.to(i32)) & (y < height.to(i32))):
            self._gather(window)
            result = self._operand(self._block(), self.lines)
            if layer.head_columns:
                result = self._operand(self.dense(result, TOKENS, "head"), self._place(layer.head_columns))
            window.scatter(result, layer.result)
            if layer.merged:
                sums = self.dense(self.lines.in_fours(), TOKENS // 4, "merge")
                window.scatter(
                    self._operand(sums, self._place(layer.merged.channels)), layer.merged, coarse=True
                )

    def _store(self, sums: Sums, place: Staged, function: Function | None = None) -> None:
        def store(tile: Parts, row: Index, column: Index) -> None:
            values = self.math.map(function, self.math.narrow(tile)) if function else tile
            place.store(self.math, values, row, column, exact=False)

        sums.for_each(store)

    def _operand(self, sums: Sums, place: Staged, function: Function | None = None) -> Staged:
        """Store sums where all can read them, for the next product."""
        self._store(sums, place, function)
        barrier()
        return place

    def _gather(self, window: Windows) -> None:
        layer, math = self.layer, self.math
        features = self._place(layer.source.channels) if layer.embeds else self.lines
        window.gather(layer.source, features)
        if layer.coarse:
            window.gather(layer.coarse, coarse := self._place(layer.coarse.channels), coarse=True)
        barrier()
        if layer.embeds:
            self._operand(self.dense(features, TOKENS, "embed"), self.lines, lambda z: maximum(z, 0.0))
        if layer.coarse:
            cells = self.lines.in_fours()

            def store_with_skip(tile: Parts, row: Index, column: Index) -> None:
                both = math.map(Value.__add__, math.narrow(tile), cells.narrow(math, row, column))
                cells.store(math, both, row, column, exact=False)

            self.dense(coarse, TOKENS // 4, "expand").for_each(store_with_skip)
            barrier()

    def _block(self) -> Sums:
        layer, hidden = self.layer, self._place(self.schedule.hidden)
        residual = SharedSums(self.teams, TOKENS, layer.channels)
        residual.update(lambda _, row, column: self.lines.sums(self.math, row, column))
        self.add_bias(residual, "projection_bias")
        self._normalise()
        for head in self.steps(layer.heads):
            self._attend(head, residual)
            barrier()

        tokens = self._operand(residual, self.lines)
        self.add_bias(residual, "output_bias")
        for step in self.steps(4 * layer.channels // hidden.width):
            sums = self.dense(tokens, TOKENS, "hidden", step * hidden.width, hidden.width)
            output = self.weights["output"].offset(depth=step * hidden.width)
            residual.add(self._operand(sums, hidden, activation), output, hidden.width)
            barrier()
        return residual

    def _normalise(self) -> None:
        """Give each token the length 1, in place. Threads that share one add their squares in the scratch."""
        threads, lines = self.schedule.threads, self.lines
        share = lines.width * TOKENS // threads
        token, first = Index(local_index()) % TOKENS, Index(local_index()) // TOKENS * share
        places = [lines.at(token, first + step).value for step in range(0, share, GROUP)]
        groups = [unpack_group(lines.array[place]) for place in places]
        squares = typed(0.0, f32x4)
        for four in (four for group in groups for four in group):
            squares = fma(four, four, squares)
        total = sum(squares, typed(_LEAST_SQUARES, f32))
        if threads > TOKENS:
            self.scratch[local_index()] = total.bits_as(u32)
        barrier()
        if threads > TOKENS:
            first_part, *parts = (
                self.scratch[(token + at).value][0].bits_as(f32) for at in range(0, threads, TOKENS)
            )
            total = sum(parts, first_part)
        factor = inverse_sqrt(total)
        for place, (low, high) in zip(places, groups, strict=True):
            lines.array[place] = pack_group(low * factor, high * factor, exact=False)
        barrier()

    def _attend(self, head: Index, residual: Sums) -> None:
        """Add one head's result."""
        layer, rest = self.layer, self.schedule.vectors(HEAD, TOKENS)
        # Transposed, for they are a right operand whose k runs over tokens.
        values, transposed = self._place(TOKENS), SharedSums(self.teams, HEAD, TOKENS)
        transposed.add(self.weights["value"].offset(head * HEAD), self.lines, layer.channels)
        self._store(transposed, values)
        attended = residual if layer.projects_first else SharedSums(self.teams, TOKENS, HEAD)
        if layer.is_scored:
            weights = self._weights(head, rest)
            attended.add(weights, values, TOKENS)
            # The division by a row's sum comes last. A product with ones puts that sum in every column.
            attended.divide_by_rows(weights, self.weights["ones"], TOKENS)
            barrier()
        else:
            barrier()
            attended.add(self.weights["table"].offset(head * TOKENS), values, TOKENS)
        if not layer.projects_first:
            projection = self.weights["projection"].offset(depth=head * HEAD)
            residual.add(self._operand(attended, self._place(HEAD, rest)), projection, HEAD)

    def _weights(self, head: Index, start: int) -> Operand:
        """Return how much each query heeds each key, up to a factor for each query."""
        keys, after_keys = self._place(HEAD, start), start + self.schedule.vectors(TOKENS, HEAD)
        self._store(self.dense(self.lines, TOKENS, "key", head * HEAD, HEAD), keys)
        queries = self._operand(
            self.dense(self.lines, TOKENS, "query", head * HEAD, HEAD), self._place(HEAD, after_keys)
        )

        def table(_: Parts, row: Index, column: Index) -> Parts:
            at = ((head * TOKENS + row) * TOKENS + column) // 4 + self.constants["scores"]
            return self.math.load_sums(CONSTANTS, at, TOKENS // 4, half=False)

        scores = SharedSums(self.teams, TOKENS, TOKENS)
        scores.update(table)
        scores.add(queries, keys, HEAD)
        scores.update(lambda tile, *_: self.math.map(wide_attention_weight, tile))
        barrier()
        return self._operand(scores, self._place(TOKENS, start))
