"""Attention in f32, with no matrix units: a thread takes one query of one head, and walks over the keys."""

from dataclasses import dataclass
from functools import reduce

import numpy as np
from numpy.typing import NDArray

from d4r_kernels.attention.problem import AttentionSchedule, Heads, InWindows, Token
from d4r_kernels.elementwise import LOG2_E
from d4r_kernels.index import Index
from d4r_kernels.schedule import Grid
from d4r_kernels.tensors import GROUP
from d4r_shaders import (
    Buffer,
    Kernel,
    Value,
    Variable,
    exp2,
    f32,
    f32x4,
    fma,
    kernel,
    local_index,
    loop,
    maximum,
    select,
    typed,
    vector,
    when,
)

_THREADS = 64
_LEAST = -1e37


@dataclass(frozen=True)
class InThreads(AttentionSchedule):
    def grid(self, width: int, height: int) -> Grid:
        return self.attention.grid(width, height, _THREADS)

    def pack(self, bias: NDArray[np.float32]) -> bytes:
        """Neighbouring threads read neighbouring values."""
        return bias.swapaxes(1, 2).astype("<f4").tobytes()

    def trace(self) -> Kernel:
        attention = self.attention

        @kernel(self.target, workgroup_size=_THREADS)
        def attend_in_threads() -> None:
            attention.output.read_extents()
            head, block = attention.head_and_block()
            number = block * _THREADS + local_index()

            def fours(heads: Heads, token: Token) -> list[Value]:
                groups = (heads.values(token.x, token.y, head, group) for group in range(heads.groups))
                return [vector(*each[first : first + 4]) for each in groups for first in (0, 4)]

            with when((query := attention.query(number)).exists):
                own = fours(attention.queries, query)
                # The sums so far are relative to the largest score so far.
                largest, total = Variable(typed(_LEAST, f32)), Variable(typed(0.0, f32))
                sums = [Variable(typed(0.0, f32x4)) for _ in range(2 * attention.values.groups)]
                for at in map(Index, loop(attention.key_count)):
                    key = attention.key(at)
                    products = reduce(Value.__add__, map(Value.__mul__, own, fours(attention.keys, key)))
                    score = select(key.exists, reduce(Value.__add__, products), 0.0)
                    if isinstance(attention, InWindows):
                        place = (head * attention.key_count + at) * attention.query_count + number
                        score += Buffer("weights", f32)[place.value]
                    score, before = select(key.counts, score, 2 * _LEAST), largest.value
                    largest.value = after = maximum(before, score)
                    kept, weight = exp2((before - after) * LOG2_E), exp2((score - after) * LOG2_E)
                    total.value = fma(total.value, kept, weight)
                    for held, four in zip(sums, fours(attention.values, key), strict=True):
                        held.value = fma(four, select(key.exists, weight, 0.0), held.value * kept)
                results = [lane for held in sums for lane in held.value * (1.0 / total.value)]
                for group in range(attention.values.groups):
                    members = results[GROUP * group :][:GROUP]
                    attention.output.write(
                        query.x, query.y, head * attention.values.groups + group, [members]
                    )

        return attend_in_threads
