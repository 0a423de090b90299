"""Ways to read a sequence's motion and jitter, and the displacements that each predicts.

Pixel p shows the scene at p + ½ − jitter, so a point's displacement to the frame before is its motion, less
the step from that frame's jitter to this one's.
"""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from d4r.tools.motion.evidence import Evidence, Listing
from d4r.tools.motion.tracking import Array

Unit = Literal["listed", "render pixels", "output pixels", "UV", "clip space"]
Pair = tuple[float, float]


@dataclass(frozen=True)
class Axes:
    """Turns values into render pixels: first the swap, then the factors, then the unit."""

    unit: Unit = "listed"
    """`listed` is whatever the file says: `motion_scale`, or render pixels for jitter."""
    factors: Pair = (1, 1)
    is_swapped: bool = False

    def ordered(self, values: Array) -> Array:
        return values[..., ::-1] if self.is_swapped else values

    def scales(self, listing: Listing, listed: Array) -> Array:
        """For each frame, as `listed` is."""
        render = listing.render
        units = {"listed": listed, "render pixels": np.ones_like(render), "UV": render}
        units |= {"output pixels": render / listing.output, "clip space": render / 2}
        scales: Array = units[self.unit] * self.factors
        return scales


AS_LISTED, NO_JITTER = Axes(), Axes(factors=(0, 0))


@dataclass(frozen=True)
class Reading:
    """The defaults take the file as it is."""

    motion: Axes = AS_LISTED
    offset: float | None = None
    """In place of `motion_offset`, on both axes."""
    is_motion_early: bool = False
    """Whether a frame's vectors are in the file of the frame before."""
    carried: Pair = (0, 0)
    """So many of the jitter's steps must be added to the vectors, to free them of it."""
    jitter: Axes = AS_LISTED
    jitter_lag: int = 0
    """A frame's jitter is listed this many frames later."""

    def with_listed_jitter(self) -> "Reading":
        return replace(self, carried=(0, 0), jitter=AS_LISTED, jitter_lag=0)

    def with_listed_motion(self) -> "Reading":
        return Reading(jitter=self.jitter, jitter_lag=self.jitter_lag)

    def motion_scales(self, listing: Listing) -> Array:
        """For each frame, from stored values to render pixels."""
        return self.motion.scales(listing, listing.motion_scale * listing.render / listing.motion_size)

    def jitters(self, listing: Listing) -> Array:
        """For each frame, up to a constant, which no warp can show."""
        listed = self.jitter.ordered(np.roll(listing.jitter, -self.jitter_lag, 0))
        jitters: Array = listed * self.jitter.scales(listing, np.ones_like(listed))
        return jitters

    def jitter_steps(self, listing: Listing) -> Array:
        jitters = self.jitters(listing)
        steps: Array = np.diff(jitters, axis=0, prepend=jitters[:1])
        return steps

    def motions(self, listing: Listing, frames: Array, stored: Array) -> Array:
        """Turn the two vectors of each row into render pixels."""
        offset = listing.motion_offset[frames, None] if self.offset is None else self.offset
        motions: Array = (self.motion.ordered(stored) + offset) * self.motion_scales(listing)[frames, None]
        if any(self.carried):
            motions += self.jitter_steps(listing)[frames, None] * self.carried
        return motions

    def predict(self, listing: Listing, evidence: Evidence) -> Array:
        stored = evidence.stored_before if self.is_motion_early else evidence.stored
        steps = self.jitter_steps(listing)[evidence.frame, None]
        predicted: Array = self.motions(listing, evidence.frame, stored) - steps
        return predicted
