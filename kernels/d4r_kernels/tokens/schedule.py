"""A whole layer in one kernel. Tokens stay in workgroup memory, and the residual in registers."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from d4r_kernels.fields import CONSTANTS
from d4r_kernels.frame import FRAME
from d4r_kernels.index import Index, ceil_div
from d4r_kernels.rounding import LARGEST_FP8, near_f16, nearest_fp8, to_fp8
from d4r_kernels.schedule import Grid
from d4r_kernels.tensors import GROUP
from d4r_kernels.tokens.functions import MERGE_LIMIT, NORM_EPSILON, activation, attention_weight
from d4r_kernels.tokens.layer import HEAD, WINDOW, TokenLayer
from d4r_kernels.tokens.products import SharedSums, Staged, Sums, pitch_for
from d4r_kernels.tokens.tile_math import WEIGHTS, Parts, unpack_group
from d4r_kernels.tokens.windows import Windows
from d4r_kernels.tokens.workgroup import TeamSchedule, Workgroup
from d4r_shaders import (
    Kernel,
    Shared,
    Value,
    barrier,
    clamp,
    f32,
    f32x4,
    fma,
    i32,
    kernel,
    local_index,
    minimum,
    narrow,
    narrow_pair,
    pack_exact,
    select,
    sqrt,
    typed,
    u32x4,
    vector,
    when,
    workgroup_id,
)


@dataclass(frozen=True, kw_only=True)
class TokenSchedule(TeamSchedule):
    """A workgroup takes a row of windows, so that each weight tile that it reads serves them all."""

    layer: TokenLayer
    windows: int
    heads: int
    """The number of heads between barriers."""
    hidden: int
    """The number of the MLP's channels between barriers."""

    choices: ClassVar[Mapping[str, Sequence[int]]] = {
        "windows": (1, 2, 4),
        "threads": (64, 128, 256),
        "heads": (1, 2, 4),
        "hidden": (32, 64, 128),
    }

    @property
    def tokens(self) -> int:
        return self.windows * WINDOW

    @property
    def attention_starts(self) -> tuple[int, int, int]:
        """The scratch memory's offsets after the queries: the values, the attention weights, and the end."""
        values = self.tokens * pitch_for(self.heads * HEAD)
        weights = values + self.heads * HEAD * pitch_for(self.tokens)
        return values, weights, weights + self.tokens * pitch_for(self.heads * WINDOW)

    @property
    def scratch_vectors(self) -> int:
        layer = self.layer
        needs = [self.tokens // 4 * pitch_for(each.channels) for each in (layer.coarse, layer.merged) if each]
        if layer.heads:
            needs += [
                self.attention_starts[2],
                self.tokens * pitch_for(max(self.hidden, layer.embeds * layer.width)),
            ]
        return max(needs)

    @property
    def workgroup_memory(self) -> int:
        return 16 * (self.tokens * pitch_for(self.layer.width) + self.scratch_vectors) + 4 * self.threads

    @property
    def fits(self) -> bool:
        layer, math = self.layer, self.math
        line_parts, rest = divmod(self.threads, self.tokens)
        changes_grid = layer.coarse is not None or layer.merged is not None
        return (
            max(math.m, math.n, math.k) <= WINDOW
            and self.threads % math.team_size == 0
            and not (changes_grid and self.tokens // 4 % math.m)
            and not (layer.heads and (rest or layer.width // GROUP % line_parts))
            and layer.heads % self.heads == 4 * layer.width % self.hidden == 0
            and self.threads <= self.target.workgroup_size
            and self.workgroup_memory <= self.target.workgroup_memory
        )

    def grid(self, width: int, height: int) -> Grid:
        shift = 2 if self.layer.heads else 0
        return ceil_div(width + shift, 4 * self.windows), ceil_div(height + shift, 4), 1

    def trace(self) -> Kernel:
        @kernel(self.target, workgroup_size=self.threads)
        def transform_tokens() -> None:
            _Row(self).run()

        return transform_tokens


class _Row(Workgroup):
    """Each step starts with its input visible to all, and ends with a barrier."""

    def __init__(self, schedule: TokenSchedule) -> None:
        super().__init__(schedule)
        self.schedule, self.layer = schedule, schedule.layer
        width = self.layer.width
        self.lines = Staged(Shared("tokens", u32x4, schedule.tokens * pitch_for(width)), width)
        self.scratch = Shared("scratch", u32x4, schedule.scratch_vectors)

    def run(self) -> None:
        schedule, layer = self.schedule, self.layer
        shift_x, shift_y, _, _ = CONSTANTS[self.constants["shift"]].to(i32)
        if layer.heads:
            shift_x = select((FRAME.number & 1).equals(0), shift_x, 2 - shift_x)
        column, row, _ = workgroup_id().to(i32)
        corner = vector(column * (2 * schedule.windows) - minimum(shift_x, 1), row * 2 - minimum(shift_y, 1))
        windows = Windows(corner, schedule.windows, schedule.threads, not schedule.target.software)
        whole = layer.result or layer.source
        assert whole
        width, height, _ = whole.extent()

        # The launch is sized for the larger shift.
        with when((corner[0] * 2 < width.to(i32)) & (corner[1] * 2 < height.to(i32))):
            if layer.source:
                windows.gather(layer.source, self.lines, border=2 * layer.embeds)
            if layer.coarse:
                coarse = Staged(self.scratch, layer.coarse.channels)
                windows.gather(layer.coarse, coarse, coarse=True)
            barrier()
            if layer.coarse:
                self._expand(coarse)
            if layer.embeds:
                self._embed()
            if layer.heads:
                self._block()
            if layer.result:
                windows.scatter(self.lines, layer.result)
            if layer.merged:
                windows.scatter(self._merge(layer.merged.channels), layer.merged, coarse=True)

    def _store(self, sums: Sums, place: Staged, to_fp8: Callable[[Value], Value] | None = None) -> None:
        """Store sums through a function that ends in FP8, or else rounded to f16."""

        def store(tile: Parts, row: Index, column: Index) -> None:
            values = self.math.map(to_fp8, self.math.narrow(tile)) if to_fp8 else tile
            place.store(self.math, values, row, column, exact=to_fp8 is not None)

        sums.for_each(store)

    def _expand(self, coarse: Staged) -> None:
        sums, cells = self.dense(coarse, self.schedule.tokens // 4, "expand"), self.lines.in_fours()
        math = self.math

        def store_with_skip(tile: Parts, row: Index, column: Index) -> None:
            both = math.map(
                lambda z, skip: to_fp8(z) + skip, math.narrow(tile), cells.narrow(math, row, column)
            )
            cells.store(math, both, row, column, exact=False)

        if self.layer.source:
            sums.for_each(store_with_skip)
        else:
            self._store(sums, cells, to_fp8)
        barrier()

    def _embed(self) -> None:
        between = Staged(self.scratch, self.layer.width)
        sums = self.dense(self.lines, self.schedule.tokens, "embed")
        self._store(sums, between, lambda z: nearest_fp8(clamp(z, 0.0, LARGEST_FP8)))
        barrier()
        self._store(self.dense(between, self.schedule.tokens, "embedded"), self.lines)
        barrier()

    def _merge(self, channels: int) -> Staged:
        merged = Staged(self.scratch, channels)
        sums = self.dense(self.lines.in_fours(), self.schedule.tokens // 4, "merge")
        self._store(sums, merged, lambda z: nearest_fp8(clamp(z, -MERGE_LIMIT, MERGE_LIMIT)))
        barrier()
        return merged

    def _block(self) -> None:
        schedule, layer, math = self.schedule, self.layer, self.math
        residual = SharedSums(self.teams, schedule.tokens, layer.width)
        residual.update(lambda _, row, column: self.lines.sums(math, row, column))
        self.add_bias(residual, "projection_bias")
        self._normalise("attention_gain")
        for step in self.steps(layer.heads // schedule.heads):
            projection = self.weights["projection"].offset(depth=step * (schedule.heads * HEAD))
            attended = self._attend(step * schedule.heads)
            residual.add(attended, projection, attended.width)
            barrier()

        self._store(residual, self.lines)
        self.add_bias(residual, "output_bias")
        barrier()
        self._normalise("mlp_gain")
        hidden = Staged(self.scratch, schedule.hidden)
        for step in self.steps(4 * layer.width // hidden.width):
            sums = self.dense(self.lines, schedule.tokens, "hidden", step * hidden.width, hidden.width)
            output = self.weights["output"].offset(depth=step * hidden.width)
            self._store(sums, hidden, lambda z: nearest_fp8(minimum(activation(z), LARGEST_FP8)))
            barrier()
            residual.add(hidden, output, hidden.width)
            barrier()

        self._store(residual, self.lines, to_fp8 if layer.rounds_result else None)
        barrier()

    def _normalise(self, gain: str) -> None:
        """Normalise in place. A few threads share each token, and sum its squares in workgroup memory."""
        tokens, threads, lines = self.schedule.tokens, self.schedule.threads, self.lines
        share = lines.width * tokens // threads
        token, first = Index(local_index()) % tokens, Index(local_index()) // tokens * share
        channels = [first + step for step in range(0, share, GROUP)]
        groups = [lines.array[lines.at(token, channel).value] for channel in channels]
        squares = typed(0.0, f32x4)
        for four in (four for group in groups for four in unpack_group(group)):
            squares = fma(four, four, squares)
        partial = Shared("squares", f32, threads)
        partial[local_index()] = sum(squares, typed(NORM_EPSILON * tokens / threads, f32))
        barrier()
        total = sum(
            (partial[(token + at).value] for at in range(tokens, threads, tokens)), partial[token.value]
        )
        # Of the reference's roundings to f16, these decide the most FP8 codes.
        factor = near_f16(narrow(1.0 / sqrt(near_f16(total))))
        for channel, group in zip(channels, groups, strict=True):
            gains = WEIGHTS[(channel // GROUP + self.layer.gains[gain]).value]
            pairs = (
                to_fp8(near_f16(narrow_pair(word) * near_f16(narrow_pair(each) * factor)))
                for word, each in zip(group, gains, strict=True)
            )
            lines.array[lines.at(token, channel).value] = vector(*(pack_exact(*pair) for pair in pairs))
        barrier()

    def _attend(self, first_head: Index) -> Staged:
        """A few heads' results, side by side. They take the queries' place."""
        schedule, math, teams = self.schedule, self.math, self.teams
        tokens, heads = schedule.tokens, schedule.heads
        values_start, weights_start, _ = schedule.attention_starts
        queries = Staged(self.scratch, heads * HEAD)
        # Transposed, for they are a right operand whose k runs over tokens.
        values = Staged(self.scratch, tokens, values_start)
        weights = Staged(self.scratch, heads * WINDOW, weights_start)

        self._store(
            self.dense(self.lines, tokens, "query", first_head * HEAD, queries.width), queries, to_fp8
        )
        transposed = SharedSums(teams, queries.width, tokens)
        transposed.add(self.weights["value"].offset(first_head * HEAD), self.lines, self.layer.width)
        self._store(transposed, values)
        barrier()

        for head, window, row, (key,) in self._head_tiles(WINDOW, 1):
            at = (((first_head + head) * WINDOW + row) * WINDOW + key) // 4 + self.constants["score_bias"]
            bias = math.load_sums(CONSTANTS, at, WINDOW // 4, half=False)
            scores, own = Sums(teams, [row], [key], bias), queries.offset(window, head * HEAD)
            scores.add(own, own, HEAD)
            weight = math.map(attention_weight, math.narrow(scores[row, key]))
            weights.store(math, weight, window + row, head * WINDOW + key, exact=False)
        barrier()

        # The division by a row's sum comes last. A product with ones puts that sum in every column.
        for head, window, row, columns in self._head_tiles(HEAD, HEAD // math.n if teams.unroll else 1):
            own, anywhere = weights.offset(window, head * WINDOW), Index()
            totals, results = Sums(teams, [row], [anywhere]), Sums(teams, [row], columns)
            totals.add(own, self.weights["ones"], WINDOW)
            results.add(own, values.offset(head * HEAD, window), WINDOW)
            factors = math.map(lambda total: 1.0 / total, totals[row, anywhere])
            for column in columns:
                result = math.map(to_fp8, math.narrow(math.map(Value.__mul__, results[row, column], factors)))
                queries.store(math, result, window + row, head * HEAD + column, exact=True)
        barrier()
        return queries

    def _head_tiles(self, width: int, together: int) -> Iterator[tuple[Index, Index, Index, list[Index]]]:
        """This team's part of a 16×`width` result for each head and window, `together` tiles at a time.

        Yields the head, the window's first token, a row within it, and columns.
        """
        math, windows = self.math, self.schedule.windows
        across, down = width // (math.n * together), WINDOW // math.m
        for item in self.teams.share(self.schedule.heads * windows * down * across):
            pair, first = item // (across * down), item % across * (math.n * together)
            columns = [first + tile * math.n for tile in range(together)]
            yield pair // windows, pair % windows * WINDOW, item // across % down * math.m, columns
