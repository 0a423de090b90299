"""A layer whose products the whole workgroup shares, so that each weight tile serves all its windows."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from d4r_kernels.index import Index
from d4r_kernels.tensors import GROUP
from d4r_kernels.tokens.block import Block, rectified
from d4r_kernels.tokens.functions import attention_weight
from d4r_kernels.tokens.layer import HEAD, WINDOW
from d4r_kernels.tokens.products import SharedSums, Staged, Sums, pitch_for
from d4r_kernels.tokens.row import RowSchedule
from d4r_shaders import Shared, Value, barrier, local_index


@dataclass(frozen=True, kw_only=True)
class SharedWindows(RowSchedule):
    heads: int
    """The number of heads between barriers."""
    buffers: int = 1
    """With two, a step need not wait until the one before has read its operand."""

    choices: ClassVar[Mapping[str, Sequence[int]]] = {
        "windows": (1, 2, 4, 8),
        "threads": (64, 128, 256),
        "heads": (1, 2, 4),
        "hidden": (32, 64, 128),
        "ahead": (0, 32, 64, 128),
        "buffers": (1, 2),
    }

    @property
    def attention_starts(self) -> tuple[int, int, int]:
        """The offsets in scratch memory, after the queries, of the values, the weights and their end."""
        values = self.tokens * pitch_for(self.heads * HEAD)
        weights = values + self.heads * HEAD * pitch_for(self.tokens)
        return values, weights, weights + self.tokens * pitch_for(self.heads * WINDOW)

    @property
    def block_vectors(self) -> int:
        queries, _, end = self.attention_starts
        return max(
            end + (self.buffers - 1) * queries,
            self.buffers * self.tokens * pitch_for(self.hidden),
            self.layer.embeds * self.tokens * pitch_for(self.layer.width),
        )

    @property
    def fits(self) -> bool:
        layer, (line_parts, rest) = self.layer, divmod(self.threads, self.tokens)
        return (
            super().fits
            and not (layer.heads and (rest or layer.width // GROUP % line_parts))
            and layer.heads % self.heads == 0
        )

    def transform(self, lines: Staged, scratch: Shared) -> None:
        _SharedBlock(self, lines, scratch).run()


class _SharedBlock(Block):
    def __init__(self, schedule: SharedWindows, lines: Staged, scratch: Shared) -> None:
        super().__init__(schedule, lines, schedule.tokens)
        self.schedule, self.scratch = schedule, scratch

    @property
    def member(self) -> Value:
        return local_index()

    def wait(self) -> None:
        barrier()

    def run(self) -> None:
        if self.layer.embeds:
            between = Staged(self.scratch, self.layer.width)
            self.store(self.dense_after_barrier(self.lines, self.tokens, "embed"), between, rectified)
            self.store(self.dense_after_barrier(between, self.tokens, "embedded"), self.lines)
        barrier()
        super().run()

    def _wait_for_readers(self, step: Index) -> None:
        """Wait until the step before has read what this one overwrites. That comes as late as it can."""
        if self.schedule.buffers == 1 and step.known != 0:
            barrier()

    def feed_forward(self, residual: Sums) -> None:
        tokens, width = self.tokens, self.schedule.hidden
        for step in self.steps(4 * self.layer.width // width):
            turn = step % 2 if self.schedule.buffers == 2 else Index()
            hidden = Staged(self.scratch, width, turn * (tokens * pitch_for(width)))
            output = self.weights["output"].offset(depth=step * width)
            sums = self.dense(self.lines, tokens, "hidden", step * width, width)
            self.request(residual, output, width)
            self._wait_for_readers(step)
            self.store(sums, hidden, self.activated)
            barrier()
            residual.add(hidden, output, width)

    def attend(self, residual: Sums) -> None:
        for step in self.steps(self.layer.heads // self.schedule.heads):
            self._attend(step, residual)

    def _attend(self, step: Index, residual: Sums) -> None:
        """Add a few heads' results. With one buffer, these take the queries' place."""
        schedule, math, teams = self.schedule, self.math, self.teams
        tokens, heads, first_head = schedule.tokens, schedule.heads, step * schedule.heads
        values_start, weights_start, end = schedule.attention_starts
        queries = Staged(self.scratch, heads * HEAD)
        # Transposed, for they are a right operand whose k runs over tokens.
        values = Staged(self.scratch, tokens, values_start)
        weights = Staged(self.scratch, heads * WINDOW, weights_start)
        attended = Staged(self.scratch, heads * HEAD, end * (schedule.buffers - 1))

        transposed = SharedSums(teams, queries.width, tokens)
        transposed.add(self.weights["value"].offset(first_head * HEAD), self.lines, self.layer.width)
        self.store(transposed, values)
        sums = self.dense(self.lines, tokens, "query", first_head * HEAD, queries.width)
        self._wait_for_readers(step)
        self.store(sums, queries, self.inner_fp8)
        barrier()

        # The biases are an operand, because those are quicker to read than sums.
        for head, window, row, (key,) in self._head_tiles(WINDOW, 1):
            scores, own = Sums(teams, [row], [key]), queries.offset(window, head * HEAD)
            biases = self.weights["score_bias"].offset((first_head + head) * WINDOW)
            scores.add(biases, self.weights["identity"], WINDOW)
            scores.add(own, own, HEAD)
            weight = math.map(attention_weight, math.narrow(scores[row, key]))
            weights.store(math, weight, window + row, head * WINDOW + key, exact=False)
        projection = self.weights["projection"].offset(depth=first_head * HEAD)
        self.request(residual, projection, attended.width)
        barrier()

        # The division by a row's sum comes last. A product with ones puts that sum in every column.
        for head, window, row, columns in self._head_tiles(HEAD, 2 if teams.unroll else 1):
            own, anywhere = weights.offset(window, head * WINDOW), Index()
            totals, results = Sums(teams, [row], [anywhere]), Sums(teams, [row], columns)
            totals.add(own, self.weights["ones"], WINDOW)
            results.add(own, values.offset(head * HEAD, window), WINDOW)
            factors = math.map(lambda total: 1.0 / total, totals[row, anywhere])
            for column in columns:
                means = math.narrow(math.map(Value.__mul__, results[row, column], factors))
                attended.store(
                    math, math.map(self.inner_fp8, means), window + row, head * HEAD + column, exact=True
                )
        barrier()
        residual.add(attended, projection, attended.width)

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
