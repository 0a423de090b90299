"""Finds the plainest reading of motion and jitter that fits the evidence as well as any."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from itertools import product

import numpy as np

from d4r.tools.motion.evidence import Evidence, Listing
from d4r.tools.motion.readings import AS_LISTED, NO_JITTER, Axes, Pair, Reading, Unit
from d4r.tools.motion.tracking import Array

_SIGNS = ((1, 1), (-1, -1), (1, -1), (-1, 1))
_UNITS: tuple[Unit, ...] = ("listed", "render pixels", "output pixels", "UV", "clip space")
_LEAST_GAIN = 0.008
"""In square pixels, on average. The tracker's own bias is smaller."""
MISS = 0.5
"""A row whose loss is greater has not moved as predicted."""
FEWEST_TO_FIT = 3
"""With fewer frames, some factor or lag would fit any jitter."""


class Search:
    def __init__(self, listing: Listing, evidence: Evidence) -> None:
        self._listing, self._evidence = listing, evidence
        self._says = evidence.purity / evidence.purity.mean()
        self.losses = cache(lambda reading: evidence.losses(reading.predict(listing, evidence)))
        """Each row's, under a reading."""

    def beats(self, losses: Array, others: Array, *, lead: float = 3, deviations: float = 5) -> bool:
        """Whether the first losses are lower: not by chance, and at the cost of few rows.

        A reading that suits a mirror or a moving shadow spoils the rest of the picture, so it does not win.
        """
        gains = (others - losses) * self._says
        won, lost = gains.clip(0).sum(), -gains.clip(None, 0).sum()
        chance = deviations * np.sqrt(gains @ gains)
        return bool(won > lead * lost and won - lost > max(chance, _LEAST_GAIN * len(gains)))

    def is_better(self, reading: Reading, other: Reading) -> bool:
        return self.beats(self.losses(reading), self.losses(other))

    def routs(self, losses: Array, others: Array, *, is_doubtful: bool = False) -> bool:
        """Whether the first losses beat the others with hardly a row against them, and by a wide margin.

        Patches that mix surfaces, shadows, and noise that stays on the screen each mimic a wrong scale,
        but some corners still move as listed, or much of the miss remains.
        """
        gains, says = others - losses, self._says * (np.minimum(losses, others) < MISS)
        is_unopposed = gains.clip(0).sum() > -8 * gains.clip(None, 0).sum()
        share_left = 0.2 if is_doubtful else 0.5 if self._evidence.purity.mean() > 0.6 else 1 / 3
        is_large = losses @ says < share_left * (others @ says) or (gains > MISS).mean() > 0.25
        return bool(is_unopposed and is_large) and self.beats(losses, others)

    def best(self) -> Reading:
        """Motion and jitter take turns, from two starts, since a fault of one blurs the other's evidence."""
        found = []
        for reading in dict.fromkeys([self._best_jitter(Reading()), Reading(jitter=NO_JITTER)]):
            for _ in range(2):
                start, reading = reading, self._best_jitter(self._best_motion(reading))
                if reading == start:
                    break
            found.append(reading)
        if self._listing.motion_offset.any():  # An offset that follows the jitter warps as wrong jitter does.
            found += [replace(each.with_listed_jitter(), offset=0) for each in found]
        found.sort(key=lambda each: (each.motion != AS_LISTED, each.jitter != AS_LISTED))
        return self._first_as_good(found)

    def shifts(self, reading: Reading) -> Array:
        """For each frame, the whole picture's shift that the reading leaves over, up to a jitter's."""
        evidence = self._evidence
        misses = evidence.displacement - reading.predict(self._listing, evidence)[:, 0]
        steps = reading.jitter_steps(self._listing)
        shifts = np.zeros_like(steps)
        for frame in np.unique(evidence.frame):
            own, says = misses[evidence.frame == frame], self._says[evidence.frame == frame]
            shift = np.median(own, 0)
            for _ in range(3):
                shift = np.average(own, 0, says / (1 + np.square(own - shift).sum(1)) ** 2)
            shifts[frame] = shift.clip(steps[frame] - 1, steps[frame] + 1)
        return shifts

    def shifted_losses(self, reading: Reading, shifts: Array) -> Array:
        evidence = self._evidence
        return evidence.losses(reading.predict(self._listing, evidence) + shifts[evidence.frame, None])

    def with_jitter_in_motion(self, reading: Reading) -> Reading:
        """Jitter in the vectors warps as wrong jitter does. But it makes them shake from frame to frame."""
        listing, evidence = self._listing, self._evidence
        has_earlier = np.isin(evidence.frame - 1, evidence.frame)
        if not has_earlier.any():
            return (
                replace(reading, jitter=AS_LISTED, carried=(1, 1)) if reading.jitter == NO_JITTER else reading
            )
        frames, stored, stored_before = (
            each[has_earlier] for each in (evidence.frame, evidence.stored, evidence.stored_before)
        )

        def shaking(each: Reading) -> float:
            changes = each.motions(listing, frames, stored) - each.motions(listing, frames - 1, stored_before)
            return float(np.median(np.abs(changes[:, 1]).sum(1)))

        others = (
            replace(reading, jitter=Axes("listed", signs, is_swapped), carried=carried)
            for is_swapped, signs, carried in product((False, True), _SIGNS, _SIGNS)
        )
        calmest = min(
            (each for each in others if not self.is_better(reading, each)), key=shaking, default=None
        )
        return calmest if calmest and shaking(calmest) < 0.7 * shaking(reading) else reading

    def _first_as_good(self, readings: list[Reading]) -> Reading:
        """The likelier readings come first."""
        least = min(map(self.losses, readings), key=lambda each: each @ self._says)
        return next(
            each for each in readings if not self.beats(least, self.losses(each), lead=2, deviations=3)
        )

    def _best_motion(self, reading: Reading) -> Reading:
        offsets: list[float | None] = [None]
        if self._listing.motion_offset.any():
            offsets.append(0)
        if np.abs(self._evidence.stored - 0.5).max() < 0.5:  # An unsigned image has its zero at a half.
            offsets.append(-0.5)
        starts = [replace(reading, offset=each, is_motion_early=False) for each in offsets]
        usual = [
            replace(start, motion=Axes(unit, signs, is_swapped))
            for is_swapped, unit, start, signs in product((False, True), _UNITS, starts, _SIGNS)
        ]
        steps = reading.jitter_steps(self._listing)[self._evidence.frame, None]
        fitted = []
        for is_swapped, start in product((False, True), starts):
            axes = Axes("render pixels", (1, 1), is_swapped)
            values = replace(start, motion=axes).predict(self._listing, self._evidence) + steps
            fitted += [
                replace(start, motion=replace(axes, factors=each)) for each in self._fits(values, -steps)
            ]
        early = [replace(each, is_motion_early=True) for each in usual if not each.motion.is_swapped]
        chosen = self._first_as_good(usual)
        for other in (self._first_as_good(each) for each in (early, fitted) if each):
            # What merely beats the listed motion is no proof of a fault, but leaves the question open.
            wins = self.beats if chosen.motion == AS_LISTED else self.routs
            chosen = other if wins(self.losses(other), self.losses(chosen)) else chosen
        return chosen

    def _best_jitter(self, reading: Reading) -> Reading:
        reading = reading.with_listed_jitter()
        units = (each for each in _UNITS if each != "render pixels")
        usual = [Axes(unit, signs, swap) for swap, unit, signs in product((False, True), units, _SIGNS)]
        usual.append(NO_JITTER)
        fitted, lagged = [], []
        if len(np.unique(self._evidence.frame)) >= FEWEST_TO_FIT:
            usual += [Axes(factors=(size * x, size * y)) for size, (x, y) in product((2, 0.5), _SIGNS)]
            lagged = [replace(reading, jitter_lag=lag) for lag in (1, -1)]
            motions = replace(reading, jitter=NO_JITTER).predict(self._listing, self._evidence)
            for is_swapped in (False, True):
                steps = Reading(jitter=Axes(is_swapped=is_swapped)).jitter_steps(self._listing)
                fits = self._fits(-steps[self._evidence.frame, None], motions)
                fitted += [replace(reading, jitter=Axes("listed", each, is_swapped)) for each in fits]
        chosen = self._first_as_good([replace(reading, jitter=each) for each in usual] + lagged)
        # Jitter spans a pixel, so a factor that makes it span much more has fitted something else.
        fitted = [each for each in fitted if np.ptp(each.jitters(self._listing), axis=0).max() < 1.1]
        other = self._first_as_good(fitted or [chosen])
        return other if self.is_better(other, chosen) else chosen

    def _fits(self, values: Array, rest: Array) -> Iterator[Pair]:
        """Yield factors for which factors × values + rest predicts well: of one size, and then of two."""
        given, wanted = values[:, 0], self._evidence.displacement - rest[:, 0]
        x, y = (self._fit(given[:, axis, None], wanted[:, axis, None]) for axis in (0, 1))
        if both := abs(self._fit(given * np.copysign(1, [x, y]), wanted)):
            yield from ((both * sign_x, both * sign_y) for sign_x, sign_y in _SIGNS)
        if x and y:
            yield x, y

    def _fit(self, given: Array, wanted: Array) -> float:
        """Return the factor between them to three digits, with little regard for rows that disagree."""
        is_large = np.abs(given) > max(np.abs(given).mean() / 2, 1e-12)
        if not is_large.any():
            return 0
        factor = np.median(wanted[is_large] / given[is_large])
        for _ in range(6):
            weights = given * self._says[:, None] / (0.5 + np.square(factor * given - wanted)) ** 2
            factor = (weights * wanted).sum() / (weights * given).sum()
        return float(f"{factor:.3g}")
