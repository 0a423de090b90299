"""Samples a sequence: how its corners really moved, beside what its files say of them."""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from d4r.media.sequence import Sequence
from d4r.tools.motion.tracking import RADIUS, Array, Picture, find_corners, track

_RUNS, _RUN = 4, 3
"""So many runs of so many frames are warped onto. In a run, each picture is read once and serves twice."""
_FEWEST_MATCHES = 8
_PLENTY = 30
_SMALLEST_HALF = 48
_FINEST = 0.2
"""A displacement that is uncertain by this many pixels counts half."""
_LONGEST_VECTOR = 1e9


@dataclass(frozen=True)
class Listing:
    """What a frames.json says, with a row of x and y for each frame."""

    output: Array
    render: Array
    motion_size: Array
    motion_scale: Array
    """To pixels of the motion's image."""
    motion_offset: Array
    jitter: Array

    @classmethod
    def of(cls, sequence: Sequence) -> "Listing":
        rows = [
            [sequence.output_size, each.sizes["color"], each.sizes["motion"]]
            + [each.settings[key] for key in ("motion_scale", "motion_offset", "jitter")]
            for each in sequence.entries
        ]
        return cls(*np.array(rows, float).swapaxes(0, 1))


@dataclass(frozen=True)
class Evidence:
    """A row for each corner that was found again in the frame before."""

    frame: Array
    displacement: Array
    """To the frame before, in render pixels. It includes the change of jitter."""
    weight: Array
    """2×2, at most the identity: less along a direction in which the displacement is uncertain."""
    purity: Array
    """From 1 where the patch has one motion, down to 0 where it has very different ones."""
    stored: Array
    """2×2: what the motion's image holds for the foreground of the corner's patch, and for its centre.

    An outline moves with the foreground, and a texture with its own surface, so either may be right.
    """
    stored_before: Array
    """The same pixels of the frame before."""

    def __len__(self) -> int:
        return len(self.frame)

    @cached_property
    def _terms(self) -> Array:
        # A patch's pixels differ in their motion, and the more so the faster they are.
        weight = self.weight / (1 + 0.002 * np.square(self.displacement).sum(1))[:, None, None]
        return np.stack([weight[:, 0, 0], 2 * weight[:, 0, 1], weight[:, 1, 1]])

    def losses(self, predicted: Array) -> Array:
        """Each row's square miss in pixels, up to 1, so that shadows and reflections have little say."""
        x, y = (predicted - self.displacement[:, None]).T
        xx, xy, yy = self._terms
        losses: Array = (x * (xx * x + xy * y) + yy * y * y).min(0, initial=1)
        return losses


class Survey(NamedTuple):
    evidence: Evidence | None
    compared: list[int]
    """The frames onto which the one before was warped."""
    lost: list[int]
    """Those of them that have corners, few of which were found again."""


def _chosen(sequence: Sequence) -> list[int]:
    entries = sequence.entries
    following = [
        number
        for number in range(1, len(entries))
        if not entries[number].settings["reset"]
        and entries[number].sizes["color"] == entries[number - 1].sizes["color"]
    ]
    if len(following) <= _RUNS * _RUN:
        return following
    starts = np.linspace(0, len(following) - _RUN, _RUNS).astype(int)
    return [following[start + step] for start in starts for step in range(_RUN)]


def _vectors(frame: dict[str, Any], places: Array) -> Array:
    """Return the stored motion at places of the render."""
    size = np.array(frame["motion"].shape[1::-1])
    at = ((places + 0.5) * size / frame["color"].shape[1::-1]).astype(int).clip(0, size - 1)
    vectors: Array = np.nan_to_num(frame["motion"][at[..., 1], at[..., 0]].astype(float), posinf=0, neginf=0)
    return vectors.clip(-_LONGEST_VECTOR, _LONGEST_VECTOR)


def _two_vectors(frame: dict[str, Any], places: Array, radius: int) -> tuple[Array, Array]:
    """Return each patch's purity, and the vectors of its foreground and of its centre.

    Without depth, the vector that is least like the centre's stands in for the foreground's.
    """
    steps = np.linspace(-radius, radius, 2 * RADIUS + 1).round()
    around = places[:, None] + np.stack(np.meshgrid(steps, steps), -1).reshape(-1, 2)
    vectors, central = _vectors(frame, around), _vectors(frame, places)
    if "depth" in frame:
        x, y = around.astype(int).clip(0, np.subtract(frame["depth"].shape[::-1], 1)).transpose(2, 0, 1)
        ranks = np.nan_to_num(frame["depth"][y, x]) * (1 if frame["depth_inverted"] else -1)
    else:
        ranks = np.abs(vectors - central[:, None]).sum(2)
    # Across one surface, however it slants, opposite pixels' vectors have the centre's as their mean.
    bends = np.abs(vectors + vectors[:, ::-1] - 2 * central[:, None]).max(2)
    rows, nearest = np.arange(len(places)), ranks.argmax(1)
    foreground = vectors[rows, nearest]
    is_apart = bends[rows, nearest] > np.abs(foreground - central).max(1) / 2
    # Purity has no unit, for the file's may be wrong.
    lengths = np.abs(vectors).max((1, 2))
    spread = bends.max(1) / (lengths + lengths.sum() / max(len(places), 1) + 1e-30)
    both = np.stack([np.where(is_apart[:, None], foreground, central), central], 1)
    return 1 / (1 + (8 * spread) ** 2), both


def _attempts(
    frame: dict[str, Any], earlier: dict[str, Any], now: Picture, before: Picture
) -> Iterator[tuple[Evidence, int]]:
    """Track at the render size, and then in smaller pictures, where noise hides less.

    Yields the corners that were found again, and how many were looked for.
    """
    to_render = np.divide(now.size, frame["motion"].shape[1::-1]) * frame["motion_scale"]
    jitter_step = np.subtract(frame["jitter"], earlier["jitter"])
    for shrink in (1, 2, 4):
        corners = find_corners(now)
        places, reach = (corners + 0.5) * shrink - 0.5, RADIUS * shrink
        listed = to_render * (_vectors(frame, places) + frame["motion_offset"]) - jitter_step
        is_found, displacements, covariances = track(now, before, corners, listed / shrink)
        weights = np.linalg.inv(np.eye(2) + covariances * (shrink / _FINEST) ** 2)
        purity, stored = _two_vectors(frame, places[is_found], reach)
        _, stored_before = _two_vectors(earlier, places[is_found], reach)
        numbers = np.full(len(weights), frame["number"])
        yield Evidence(numbers, displacements * shrink, weights, purity, stored, stored_before), len(corners)
        if len(weights) >= _PLENTY or min(now.size) < 2 * _SMALLEST_HALF:
            return
        now, before = now.halved, before.halved


def survey(sequence: Sequence) -> Survey:
    """Frames that start anew, by a reset or a change of size, are left out."""
    compared, lost = _chosen(sequence), []
    parts: list[Evidence] = []
    held: dict[int, tuple[dict[str, Any], Picture]] = {}
    for number in compared:
        held = {each: held[each] for each in held if each == number - 1}
        for each in {number - 1, number} - held.keys():
            frame = {**sequence.read(each), "number": each}
            held[each] = frame, Picture.of(frame["color"])
        (earlier, before), (frame, now) = held[number - 1], held[number]
        found, tried = max(_attempts(frame, earlier, now, before), key=lambda each: len(each[0]))
        if len(found) >= max(_FEWEST_MATCHES, tried / 5):
            parts.append(found)
        elif tried >= _PLENTY:
            lost.append(number)
    if not parts:
        return Survey(None, compared, lost)
    columns = (np.concatenate([getattr(part, each.name) for part in parts]) for each in fields(Evidence))
    return Survey(Evidence(*columns), compared, lost)
