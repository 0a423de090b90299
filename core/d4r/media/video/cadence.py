"""Tells from a run of fields which of them show the same moment.

Fields are numbered in order of time, and link k joins field k to field k + 1. In video no link is clean.
Film comes as pairs of fields, or in NTSC as threes and twos in turn, where each three repeats a field.
"""

from collections.abc import Sequence
from enum import Enum
from fractions import Fraction
from itertools import product
from operator import ge
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_COLUMNS = 360
"""About so many columns of a picture are looked at."""
_NOISE = 6
"""A difference of so many 8-bit codes is taken for noise."""
_FAINT, _LARGE = 0.01, 10
"""These are mean differences, in codes beyond the noise: one that says nothing, and one that is no noise."""
_PLAINLY = 1.6
"""One finding beats another plainly if it is so many times better."""
_SCATTER = 0.1
"""Combing that should be equal differs by about this share."""
_SWITCH, _HELD, _UNEXPECTED = 2.0, 0.05, 0.15
"""These are the costs of a change of cadence, of a film's picture that does not move, and of a frame that is
not in the video's usual cadence. A frame that does not fit at all costs about 1."""
_ERRATIC = 0.7
"""Video may move in any way, so it never fits worse than this."""
_TIE = 0.003
"""Where nothing else decides, video comes before film, and one phase before another."""


class Cadence(Enum):
    """Each has so many pictures to a frame."""

    VIDEO = Fraction(2)
    PAIRS = Fraction(1)
    PULLDOWN = Fraction(4, 5)


_PATTERNS = {Cadence.VIDEO: (0,), Cadence.PAIRS: (1, 0), Cadence.PULLDOWN: (1, 1, 0, 1, 0)}
"""A 1 stands for a link within one picture."""

Links = tuple[int, ...]
_LOOKS: dict[Links, tuple[tuple[float, ...], int]] = {
    (0, 0, 0): ((0, 0, 0, 1), 0),
    (1, 0, 1): ((0, 1, 0, 1), 0),
    (0, 1, 0): ((0.65, 0, 0.65, 1), 0),
    (1, 1, 0): ((0, 0, 1, 1), 1),
    (0, 1, 1): ((1, 0, 0, 1), -1),
    (1, 1, 1): ((0, 0, 0, 0), 0),
}
"""The four fields of two frames have three links. Each way to join them combs those links, and the first
field with the last, in its own way. It repeats the first field (1), the second (-1), or neither."""
_REPEAT = 0.3
"""A repeated field changes less than the other by at least this share of the two changes together."""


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


def is_top_first(steps: Sequence[Step], marked: bool | None) -> bool:
    """The first field is the one that fits better to the other field of the frame before.

    That overrules the frames' mark only where it is plain.
    """
    top, bottom = (sum(each.crossed[at] + _FAINT for each in steps) for at in (0, 1))
    is_plain = max(top, bottom) > _PLAINLY * min(top, bottom)
    return top <= bottom if marked is None or is_plain else marked


def _misfits(steps: Sequence[Step], is_top_first: bool) -> dict[Links, NDArray[np.float64]]:
    """Return how badly each step fits each way in which its four fields may be joined."""
    first, second = (0, 1) if is_top_first else (1, 0)
    combs = np.array([(each.earlier, each.crossed[first], each.own, each.crossed[second]) for each in steps])
    early, late = np.array([(each.changes[first], each.changes[second]) for each in steps]).T
    level = combs.mean(1)
    combs -= level[:, None]
    spread = (combs**2).sum(1)
    scale = spread + (_SCATTER * level + _FAINT) ** 2
    repeat = (late - early) / (late + early + _FAINT)
    moves = (late + early) / (late + early + _FAINT)
    # Fast motion combs all links alike, which film's never are.
    unexplained = (1 - spread / scale) * np.minimum(early, late) / (np.minimum(early, late) + _LARGE)
    misfits = {}
    for links, (combing, repeated) in _LOOKS.items():
        shape = np.array(combing) - np.mean(combing)
        explained = (combs @ shape).clip(0) ** 2 / (shape @ shape or 1)
        surprise = (
            (_REPEAT - repeated * repeat).clip(0) * moves if repeated else (abs(repeat) - _REPEAT).clip(0)
        )
        misfits[links] = (spread - explained) / scale + surprise + unexplained * any(links)
    return misfits


class Run:
    """Frames that follow one another, of which there is one more than there are steps.

    `is_whole` marks those whose fields are known to belong together. `first_field` numbers the first field,
    which settles the phase where nothing moves.
    """

    def __init__(
        self,
        steps: Sequence[Step],
        is_whole: Sequence[bool],
        *,
        is_top_first: bool,
        first_field: int,
        may_pull_down: bool,
    ) -> None:
        self._is_whole, self._first_field = is_whole, first_field
        cadences = [each for each in Cadence if may_pull_down or each is not Cadence.PULLDOWN]
        self._states = [(each, phase) for each in cadences for phase in range(len(_PATTERNS[each]))]
        self._costs, self._doubts = np.zeros((2, len(steps), len(self._states)))
        if not steps:
            return
        misfits = _misfits(steps, is_top_first)
        fits = {links: _allowing_holds(misfits, links) for links in misfits}
        # An encoder may smooth away slow video's combing, but its fields still fit the next ones unequally.
        near, far = np.transpose([each.crossed[:: 1 if is_top_first else -1] for each in steps])
        lopsided = ((far - near) / (far + near + _FAINT) / _SCATTER - 0.25).clip(0.05, 1.2)
        for step, at in product(range(len(steps)), range(len(self._states))):
            (cadence, phase), links = self._states[at], self._links(step, at)
            tears = (is_whole[step] and not links[0]) or (is_whole[step + 1] and not links[2])
            self._costs[step, at] = fits[links][step] + _SWITCH * tears + _TIE * (any(links) + phase / 10)
            self._doubts[step, at] = lopsided[step] * (cadence is Cadence.PAIRS and links[0])

    def _links(self, step: int, state: int) -> Links:
        cadence, phase = self._states[state]
        field = (self._first_field + 2 * step + phase) % len(_PATTERNS[cadence])
        return (_PATTERNS[cadence] * 3)[field : field + 3]

    def _cheapest(self, costs: NDArray[np.float64], usual: Cadence) -> tuple[float, list[int]]:
        """Return the cost of the cheapest path, and its state at each step."""
        totals, choices = np.zeros(len(self._states)), []
        for row in costs + [_UNEXPECTED * (cadence is not usual) for cadence, _ in self._states]:
            best = int(totals.argmin())
            choices.append((best, totals > totals[best] + _SWITCH))
            totals = np.minimum(totals, totals[best] + _SWITCH) + row
        path = [int(totals.argmin())]
        for best, switches in reversed(choices[1:]):
            path.append(best if switches[path[-1]] else path[-1])
        return float(totals.min()), path[::-1]

    def misfit(self, usual: Cadence) -> float:
        """Say how much speaks against that cadence being the video's usual one.

        Film must fit plainly better, since wrongly woven fields show more than needless interpolation.
        """
        cost, _ = self._cheapest(self._costs + self._doubts, usual)
        return cost if usual is Cadence.VIDEO else _PLAINLY * cost

    def links(self, usual: Cadence) -> list[tuple[Cadence, bool]]:
        """Return each link's cadence, and whether it lies within one picture."""
        if not len(self._costs):
            return [(usual, self._is_whole[0] or usual is not Cadence.VIDEO)]
        weight = {Cadence.PAIRS: 0, Cadence.PULLDOWN: 1, Cadence.VIDEO: _PLAINLY**2}[usual]
        _, path = self._cheapest(self._costs + weight * self._doubts, usual)
        links: list[tuple[Cadence, bool]] = []
        for step, state in enumerate(path):
            own = [(self._states[state][0], bool(link)) for link in self._links(step, state)]
            # Two steps share a frame. Where the cadence changes, the one that fits better speaks for it.
            if step and self._costs[step - 1, path[step - 1]] <= self._costs[step, state]:
                own[0] = links[-1]
            links[-1:] = own
        return links


def _allowing_holds(misfits: dict[Links, NDArray[np.float64]], links: Links) -> NDArray[np.float64]:
    """A drawing may be held for several pictures, so film's breaks need not show."""
    if not any(links):
        return np.minimum(misfits[links], _ERRATIC) + _HELD
    alike = [each for each in misfits if all(map(ge, each, links))]
    return np.asarray(np.min([misfits[each] + _HELD * (each != links) for each in alike], 0))
