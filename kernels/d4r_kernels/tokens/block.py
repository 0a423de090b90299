"""A layer's norms, attention and MLP, for tokens that lie in workgroup memory."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

from d4r_kernels.index import Index
from d4r_kernels.rounding import LARGEST_FP8, near_f16, nearest_fp8, to_fp8
from d4r_kernels.tensors import GROUP
from d4r_kernels.tokens.functions import NORM_EPSILON, activation
from d4r_kernels.tokens.products import SharedSums, Staged, Sums
from d4r_kernels.tokens.row import RowSchedule
from d4r_kernels.tokens.scouts import Part, Scouts
from d4r_kernels.tokens.tile_math import WEIGHTS, unpack_group
from d4r_kernels.tokens.workgroup import Workgroup
from d4r_shaders import (
    Shared,
    Value,
    clamp,
    f32,
    f32x4,
    fma,
    local_index,
    loop,
    minimum,
    narrow,
    narrow_pair,
    pack_exact,
    sqrt,
    typed,
    vector,
)

_MOST_STEPS = 32


def rectified(z: Value) -> Value:
    return nearest_fp8(clamp(z, 0.0, LARGEST_FP8))


class Block(Workgroup, ABC):
    """The threads of `teams` work together on so many `tokens`, which lie in `lines`."""

    def __init__(self, schedule: RowSchedule, lines: Staged, tokens: int) -> None:
        super().__init__(schedule)
        self.layer, self.lines, self.tokens = schedule.layer, lines, tokens
        self.inner_fp8 = nearest_fp8 if self.layer.is_bounded else to_fp8
        self._squares = Shared("squares", f32, schedule.threads)
        self._scouts = Scouts(schedule.scout_rows)

    @property
    @abstractmethod
    def member(self) -> Value:
        """This thread's place among those that work together."""

    @abstractmethod
    def wait(self) -> None:
        """Wait for those threads, and see what they wrote."""

    @abstractmethod
    def attend(self, residual: Sums) -> None: ...

    @abstractmethod
    def feed_forward(self, residual: Sums) -> None: ...

    def looped_steps(self, count: int) -> Iterator[Value]:
        """The remainder shows a compiler that addresses cannot wrap, so it folds offsets into loads."""
        return (step % _MOST_STEPS for step in loop(self._scouts.rounds(count)))

    def activated(self, z: Value) -> Value:
        return nearest_fp8(activation(z) if self.layer.is_bounded else minimum(activation(z), LARGEST_FP8))

    def run(self) -> None:
        residual = SharedSums(self.teams, self.tokens, self.layer.width)
        residual.update(lambda _, row, column: self.lines.sums(self.math, row, column))
        self.add_bias(residual, "projection_bias")
        with self._scouts.part(Part.FIRST_NORM):
            self._normalise("attention_gain")
        with self._scouts.part(Part.ATTENTION):
            self.attend(residual)

        self.store(residual, self.lines)
        self.add_bias(residual, "output_bias")
        self.wait()
        with self._scouts.part(Part.SECOND_NORM):
            self._normalise("mlp_gain")
        with self._scouts.part(Part.MLP):
            self.feed_forward(residual)
        with self._scouts.part(Part.ROUNDING):
            self.store(residual, self.lines, to_fp8 if self.layer.rounds_result else None)

    def _normalise(self, gain: str) -> None:
        threads = self.teams.count * self.math.team_size
        for start in range(0, self.tokens, threads):
            self._normalise_some(gain, self.lines.after(start), min(self.tokens, threads), threads)

    def _normalise_some(self, gain: str, lines: Staged, tokens: int, threads: int) -> None:
        """Normalise in place. Threads that share a token sum its squares in workgroup memory."""
        share = lines.width * tokens // threads
        token, first = Index(self.member), Index()
        if threads > tokens:
            token, first = token % tokens, token // tokens * share
        channels = [first + step for step in range(0, share, GROUP)]
        groups = [lines.array[lines.at(token, channel).value] for channel in channels]
        squares = typed(0.0, f32x4)
        for four in (four for group in groups for four in unpack_group(group)):
            squares = fma(four, four, squares)
        total = sum(squares, typed(NORM_EPSILON * tokens / threads, f32))
        if threads > tokens:
            self._squares[local_index()] = total
        all_gains = [WEIGHTS[(channel // GROUP + self.layer.gains[gain]).value] for channel in channels]
        self.wait()
        if threads > tokens:
            own = token + (local_index() - self.member)
            total = sum(
                (self._squares[(own + at).value] for at in range(tokens, threads, tokens)),
                self._squares[own.value],
            )
        # Of the reference's roundings to f16, these decide the most FP8 codes.
        factor = near_f16(narrow(1.0 / sqrt(near_f16(total))))
        for channel, group, gains in zip(channels, groups, all_gains, strict=True):
            pairs = (
                self.inner_fp8(near_f16(narrow_pair(word) * near_f16(narrow_pair(each) * factor)))
                for word, each in zip(group, gains, strict=True)
            )
            lines.array[lines.at(token, channel).value] = vector(*(pack_exact(*pair) for pair in pairs))
        self.wait()
