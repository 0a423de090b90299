"""Decides whether a sequence's motion and jitter are right, wrong, or more than its frames can tell."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from d4r.media.sequence import Sequence
from d4r.tools.motion import advice
from d4r.tools.motion.evidence import Evidence, Listing, survey
from d4r.tools.motion.readings import AS_LISTED, NO_JITTER, Axes, Reading
from d4r.tools.motion.search import FEWEST_TO_FIT, MISS, Search
from d4r.tools.motion.tracking import Array

_FEWEST_TO_BLAME = 24
"""So few corners in a frame may all belong to one shadow, spark or reflection."""
_LEAST_SHIFT = 0.25
"""In pixels. Jitter that fills its pixel takes steps of about 0.6."""
_SLIGHT = 0.7
"""A change of scale between this and its inverse is slight."""
_CLOSE_CALL = "another sign or scale fits a little better; try more frames, or faster ones with less noise"
_RENDER_MOTION = "render vectors that lead from each pixel to where its surface was in the previous frame"


@dataclass(frozen=True)
class Finding:
    result: Literal["right", "wrong", "unknown"]
    reason: str
    change: str | None = None
    """What to do about a wrong one."""


@dataclass(frozen=True)
class Findings:
    motion: Finding
    jitter: Finding
    compared: list[int]
    """The frames onto which the one before was warped."""
    breaks: list[int]
    """Those that do not follow from the one before, for no reason that the findings give."""


def check_sequence(sequence: Sequence) -> Findings:
    listing = Listing.of(sequence)
    evidence, compared, lost = survey(sequence)
    if evidence is None:
        reason = "the pictures are too flat, noisy or unlike each other to be followed"
        unknown = Finding("unknown", reason if compared else "no frame continues the one before it")
        return Findings(unknown, _wrong(*advice.on_jitter(Reading(), listing)) or unknown, compared, lost)
    motion, jitter, strays = _Judge(sequence, listing, evidence).findings()
    return Findings(motion, jitter, compared, sorted(lost + strays))


def _wrong(faults: list[str], changes: list[str], remark: str = "") -> Finding | None:
    return Finding("wrong", "; ".join(faults) + remark, "; then ".join(changes)) if changes else None


def _is_slight(factors: Array) -> bool:
    return bool(((factors > _SLIGHT) & (factors < 1 / _SLIGHT)).all())


def _length(vectors: Array) -> float:
    return float(np.median(np.hypot(*vectors.T)))


class _Judge:
    def __init__(self, sequence: Sequence, listing: Listing, evidence: Evidence) -> None:
        self._entry, self._listing, self._evidence = sequence.entries[-1], listing, evidence
        self._search, self._frames = Search(listing, evidence), np.unique(evidence.frame)
        self._is_short = len(self._frames) < FEWEST_TO_FIT
        self._has_vectors = evidence.stored.any()
        # Edges along the pixel grid move by whole pixels or not at all, whatever the fraction.
        whole = evidence.displacement.round()
        self._is_snapped = whole.any() and (np.abs(evidence.displacement - whole).max(1) < 0.05).mean() > 0.8

    def findings(self) -> tuple[Finding, Finding, list[int]]:
        """Return those on motion and on jitter, and the few frames that move otherwise than the rest."""
        search, listing = self._search, self._listing
        best = search.best()
        is_shaken = self._is_shaken(best)
        reading = self._proven(best, is_shaken)
        losses = self._losses(reading, is_shaken)
        strays = self._strays(losses)
        out_of_range = _wrong(*advice.on_jitter(Reading(), listing))
        if unexplained := self._unexplained_motion(reading, strays):
            unknown = Finding("unknown", "it cannot be judged until the motion is right")
            return unexplained, out_of_range or unknown, []
        if (share := (losses < MISS).mean()) < 0.5:
            unknown = Finding(
                "unknown", f"only {share:.0%} of the corners move as listed, for no clear reason"
            )
            return unknown, out_of_range or unknown, []
        is_motion_best = best.with_listed_jitter() == reading.with_listed_jitter()
        is_jitter_best = best.with_listed_motion() == reading.with_listed_motion()
        if reading != reading.with_listed_jitter():
            reading = search.with_jitter_in_motion(reading)
        if is_shaken:
            jitter = _wrong(*advice.on_unlisted_jitter(listing, search.shifts(reading), self._frames))
        else:
            jitter = _wrong(*advice.on_jitter(reading, listing))
        motion = self._motion(reading, share, is_motion_best)
        return motion, jitter or self._jitter(reading, is_jitter_best), strays

    def _losses(self, reading: Reading, is_shaken: bool) -> Array:
        """Shaken pictures are each given the shift that suits the reading."""
        search = self._search
        return search.shifted_losses(reading, search.shifts(reading)) if is_shaken else search.losses(reading)

    def _is_shaken(self, reading: Reading) -> bool:
        """Whether whole pictures jump to and fro, by more than the reading accounts for."""
        if self._is_short or self._is_snapped:
            return False
        search = self._search
        if search.is_better(reading, replace(reading, jitter=NO_JITTER)) and reading.jitter == AS_LISTED:
            return False  # The listed jitter shows, and long thin lines can alias alike all over a picture.
        shifts = search.shifts(reading)
        own = shifts[self._frames]
        steady = np.broadcast_to(np.median(own, 0), shifts.shape)
        # A camera changes its speed more slowly than that.
        is_erratic = _length(np.diff(own, axis=0)) > max(_length(own - steady[0]), _LEAST_SHIFT)
        losses = search.shifted_losses(reading, shifts)
        is_explained = (losses < MISS).mean() > 0.7
        return is_erratic and is_explained and search.beats(losses, search.shifted_losses(reading, steady))

    def _proven(self, best: Reading, is_shaken: bool) -> Reading:
        """Keep only the changes that win clearly. A slight change of scale may be the tracker's bias."""
        search = self._search
        if is_shaken or self._is_snapped:
            best = best.with_listed_jitter()
        new, old = (each.motion_scales(self._listing)[self._frames[0]] for each in (best, Reading()))
        is_doubtful = self._is_short or _is_slight(np.divide(old, new, out=np.zeros(2), where=new != 0))
        losses, listed = (self._losses(each, is_shaken) for each in (best, best.with_listed_motion()))
        # An offset that follows the jitter is as small as the jitter, and no shadow mimics it.
        is_offset = best.offset == 0 and best.motion == AS_LISTED and not best.is_motion_early
        is_won = (
            search.beats(losses, listed)
            if is_offset
            else search.routs(losses, listed, is_doubtful=is_doubtful)
        )
        if not is_won or (losses < MISS).mean() < 0.5:
            best = best.with_listed_motion()
        factors = best.jitter.factors
        is_slight = best.with_listed_motion() == Reading(jitter=Axes(factors=factors)) and _is_slight(
            np.array(factors)
        )
        wins = search.routs if self._is_short else search.beats
        if is_slight or not wins(search.losses(best), search.losses(best.with_listed_jitter())):
            best = best.with_listed_jitter()
        return best

    def _strays(self, losses: Array) -> list[int]:
        """The frames in which most corners miss. Zero vectors claim more, so less refutes them."""
        frames, purity = self._evidence.frame, self._evidence.purity
        has_vectors = np.bincount(frames, self._evidence.stored.any((1, 2))) > 0
        is_miss = losses > np.where(has_vectors, MISS, MISS / 2)[frames]
        is_stray, shares = np.bincount(frames) >= _FEWEST_TO_BLAME, np.where(has_vectors, 0.8, 0.5)
        for says in (purity, np.ones_like(purity)):
            is_stray &= np.bincount(frames, says * is_miss) > shares * np.bincount(frames, says)
        return [int(each) for each in np.flatnonzero(is_stray)]

    def _is_drifting(self, reading: Reading) -> bool:
        """Whether the pictures creep one way, by less than a pixel. Unlisted jitter comes back instead."""
        if self._is_short or len(self._evidence) < len(self._frames) * _FEWEST_TO_BLAME:
            return False
        search = self._search
        shifts = search.shifts(reading)
        drift = np.broadcast_to(np.median(shifts[self._frames], 0), shifts.shape)
        is_steady = np.hypot(*drift[0]) > 0.1 + shifts[self._frames].std(0).sum()
        return is_steady and search.beats(search.shifted_losses(reading, drift), search.losses(reading))

    def _unexplained_motion(self, reading: Reading, strays: list[int]) -> Finding | None:
        evidence, count = self._evidence, len(self._frames)
        misses = Reading().predict(self._listing, evidence)[:, 0] - evidence.displacement
        miss = _length(misses[np.isin(evidence.frame, strays or self._frames)])
        is_common = len(strays) >= max(min(count, 2), count / 3)
        if self._is_short:
            is_common &= miss > 1  # Less may be the jitter's fault.
        elif is_common and np.ptp(self._listing.jitter, axis=0).any():
            # Real motion lasts, but the steps of an aliased line jump about with the jitter.
            numbers = strays if self._has_vectors else self._frames
            usual = [np.median(misses[evidence.frame == each], 0) for each in numbers]
            is_common = _length(np.diff(usual, axis=0)) < 0.6 * miss
        if self._has_vectors and is_common:
            frames = f"frame{'s' * (len(strays) > 1)} {', '.join(map(str, strays))}"
            reason = f"it misses by about {miss:.1f} render pixels in {frames}, whatever its signs and scale"
        elif not self._has_vectors and (is_common or self._is_drifting(reading)):
            reason = f"it is missing: the vectors are zero, but the picture moves {miss:.1f} render pixels"
        else:
            return None
        return Finding("wrong", reason, f'{_RENDER_MOTION}, and name their file or layer as "motion"')

    def _blind_axes(self, reading: Reading, part: Literal["motion", "jitter"]) -> list[str]:
        """Those along which the other sign would fit as well."""
        axes, blind = getattr(reading, part), []
        for name, signs in (("x", (-1, 1)), ("y", (1, -1))):
            flipped = replace(axes, factors=tuple(np.multiply(axes.factors, signs)))
            if not self._search.is_better(reading, replace(reading, **{part: flipped})):
                blind.append(name)
        return blind

    def _motion(self, reading: Reading, share: float, is_best: bool) -> Finding:
        """`share` is that of the corners that move as the reading predicts."""
        blind = self._blind_axes(reading, "motion")
        remark = f"; too little moves along {blind[0]} to check that axis" if len(blind) == 1 else ""
        if wrong := _wrong(*advice.on_motion(reading, self._listing, self._entry), remark):
            return wrong
        if not is_best:
            return Finding("unknown", _CLOSE_CALL)
        if len(blind) < 2:
            return Finding("right", f"{share:.0%} of {len(self._evidence)} corners move as listed{remark}")
        if share < 0.95 and not self._has_vectors:
            reason = f"the vectors are zero, but {1 - share:.0%} of the corners move, as only shadows should"
            return Finding("unknown", reason)
        return Finding("unknown", "too little moves to show its sign or scale")

    def _jitter(self, reading: Reading, is_best: bool) -> Finding:
        if any(reading.carried):
            return Finding("right", "the pictures and the vectors shift as listed")
        if not np.ptp(self._listing.jitter, axis=0).any():
            return Finding("unknown", "none is listed or seen; without it, a still picture gains no detail")
        blind = self._blind_axes(reading, "jitter")
        if self._is_snapped or len(blind) == 2:
            return Finding("unknown", "the pictures do not show shifts of a part of a pixel clearly enough")
        if not is_best:
            return Finding("unknown", _CLOSE_CALL)
        remark = f"; they do not show that along {blind[0]}" if blind else ""
        return Finding("right", f"the pictures shift as listed{remark}")
