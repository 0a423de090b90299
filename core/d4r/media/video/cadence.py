"""Tells from a run of fields which of them show the same moment.

Fields are numbered in order of time, and link k joins field k to field k + 1. In video no link is clean.
Film comes as pairs of fields, or in NTSC as threes and twos in turn, where each three repeats a field.
"""

from collections.abc import Sequence
from enum import Enum
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_COLUMNS = 360
"""About so many columns of a picture are looked at."""
_NOISE = 6
"""A difference of so many 8-bit codes is taken for noise."""
_FAINT = 0.01
"""This is a mean difference, in codes beyond the noise, that says as good as nothing."""
_CLEAR = 0.35
"""A link that is combed twice as much as its neighbour is about so broken."""
_SWITCH, _UNEXPECTED = 2.5, 0.03
"""These are the costs of a change of cadence, and of each link that is not in the video's usual one."""


class Cadence(Enum):
    """Each has so many pictures to a frame."""

    VIDEO = Fraction(2)
    PAIRS = Fraction(1)
    PULLDOWN = Fraction(4, 5)


_PATTERNS = {Cadence.VIDEO: (0,), Cadence.PAIRS: (1, 0), Cadence.PULLDOWN: (1, 1, 0, 1, 0)}
"""A 1 stands for a link within one picture."""
_STATES = [(cadence, phase) for cadence, links in _PATTERNS.items() for phase in range(len(links))]


class Step(NamedTuple):
    """What a frame shows against the one before it. The pairs are for the top and the bottom field."""

    changes: tuple[float, float]
    """How far each field differs from the earlier one of its kind."""
    crossed: tuple[float, float]
    """How combed each field is with the earlier frame's other one."""
    own: float
    earlier: float
    """These two say how combed each frame is in itself. All combing is measured where something moves."""


def sampled(luma: NDArray[Any], bits: int) -> NDArray[np.int16]:
    part = luma[: len(luma) // 2 * 2, :: max(1, luma.shape[1] // _COLUMNS)]
    return np.asarray(part >> bits - 8 if bits > 8 else part, np.int16)


def step_between(earlier: NDArray[np.int16], later: NDArray[np.int16]) -> Step:
    change = (np.abs(later - earlier) - _NOISE).clip(0)
    moves = (change[0:-2:2] | change[1:-2:2] | change[2::2]) > 0

    def combing(top: NDArray[np.int16], bottom: NDArray[np.int16]) -> float:
        """How far the bottom field's rows lie outside those above and below them."""
        above, below, between = top[0:-2:2], top[2::2], bottom[1:-2:2]
        outside = np.maximum(between - np.maximum(above, below), np.minimum(above, below) - between)
        return float(((outside - _NOISE // 2).clip(0) * moves).sum() / max(moves.size, 1))

    return Step(
        (float(change[::2].mean()), float(change[1::2].mean())),
        (combing(later, earlier), combing(earlier, later)),
        combing(later, later),
        combing(earlier, earlier),
    )


def is_top_first(steps: Sequence[Step]) -> bool:
    """The first field is the one that fits better to the other field of the frame before."""
    return sum(each.crossed[0] for each in steps) <= sum(each.crossed[1] for each in steps)


def _costs(steps: Sequence[Step], is_top_first: bool) -> dict[str, NDArray[np.float64]]:
    """Return what speaks, at each link, against its being clean, a break, or video, and for a repeat."""
    first, second = (0, 1) if is_top_first else (1, 0)
    # The change at k is that from field k - 1 to field k + 1. Those at the ends are not known.
    changes = np.pad([each.changes[at] for each in steps for at in (first, second)], (1, 0), "edge")
    owns = np.maximum([*(each.earlier for each in steps), 0], [0, *(each.own for each in steps)])
    combs = np.empty(len(changes))
    combs[::2], combs[1::2] = owns, [each.crossed[first] for each in steps]

    def around(values: NDArray[np.float64]) -> NDArray[np.float64]:
        padded = np.pad(values, 1, "reflect")
        return np.stack([padded[:-2], padded[2:]])

    floor = np.minimum(combs, around(combs).min(0))
    broken = (combs - floor) / (combs + floor + _FAINT)
    beside = around(changes).min(0)
    repeat = ((beside - 3 * changes) / (beside + 3 * changes + _FAINT)).clip(0)
    motion = np.minimum(changes, around(changes)[1])
    contrast = (np.maximum(broken, around(broken).max(0)) / _CLEAR).clip(max=1)
    return {
        "clean": 2 * broken + motion / (motion + _FAINT) * (1 - contrast) / 2,
        "break": motion / (motion + _FAINT) * (1 - contrast) / 2,
        "video": contrast / 2,
        "repeat": repeat,
    }


def links_of(
    steps: Sequence[Step],
    is_whole: Sequence[bool],
    *,
    is_top_first: bool,
    first_field: int,
    usual: Cadence,
    may_pull_down: bool,
) -> list[tuple[Cadence, bool]]:
    """Return each link's cadence, and whether it lies within one picture, by the cheapest path.

    There is one frame more than there are steps. `is_whole` marks those whose fields are known to belong
    together. Where nothing moves the `usual` cadence stands, in a phase that `first_field` settles.
    """
    if not steps:
        return [(usual, is_whole[0] or usual is not Cadence.VIDEO)]
    costs = _costs(steps, is_top_first)
    count = len(costs["clean"])
    fields, table, joined = first_field + np.arange(count), [], []
    for cadence, phase in _STATES:
        places = (fields + phase) % len(_PATTERNS[cadence])
        is_joined = np.array(_PATTERNS[cadence], bool)[places]
        cost = np.where(is_joined, costs["clean"], costs["video" if cadence is Cadence.VIDEO else "break"])
        if cadence is Cadence.PULLDOWN:
            cost = cost - 3 * costs["repeat"] * (places == 1) + (0 if may_pull_down else np.inf)
        cost[::2] += np.where(np.array(is_whole) & ~is_joined[::2], 2 * _SWITCH + 1, 0)
        table.append(cost + _UNEXPECTED * (cadence is not usual) + 1e-6 * phase)
        joined.append(is_joined)
    totals, choices = np.zeros(len(_STATES)), []
    for column in np.transpose(table):
        best = int(totals.argmin())
        choices.append((best, totals > totals[best] + _SWITCH))
        totals = np.minimum(totals, totals[best] + _SWITCH) + column
    state, links = int(totals.argmin()), []
    for at in reversed(range(count)):
        links.append((_STATES[state][0], bool(joined[state][at])))
        best, switches = choices[at]
        state = best if switches[state] else state
    return links[::-1]
