"""Puts a reading into words: what is wrong, and what to write in the frames.json."""

import numpy as np

from d4r.media.exr import ExrImage
from d4r.media.sequence import Entry
from d4r.tools.motion.evidence import Listing
from d4r.tools.motion.readings import AS_LISTED, NO_JITTER, Axes, Reading
from d4r.tools.motion.tracking import Array

_SIZE = ", where w×h is the frame's render size"


def _spelled(pair: Array, digits: int = 6) -> str:
    return f"[{pair[0] + 0:.{digits}g}, {pair[1] + 0:.{digits}g}]"


def _factor(values: Array, lengths: Array, name: str) -> str | None:
    """Write one value for each frame as a number, or as a formula in the render's width or height."""
    for constant, ending in (
        (values, ""),
        (values * lengths, f" / {name}"),
        (values / lengths, f" * {name}"),
    ):
        if np.allclose(constant, constant[0], atol=0):
            return f"{constant[0] + 0:.6g}{ending}"
    return None


def _factors(values: Array, listing: Listing) -> list[str | None]:
    return [_factor(values[:, axis], listing.render[:, axis], name) for axis, name in enumerate("wh")]


def _size_note(values: Array) -> str:
    return "" if np.allclose(values, values[0], atol=0) else _SIZE


def _faults(axes: Axes, changes: Array, both_flipped: str) -> list[str]:
    """`changes` are the factors by which the file's own scale must change."""
    faults = ["x and y are swapped"] * axes.is_swapped
    if axes.unit not in ("listed", "render pixels"):
        faults.append(f"the unit is {axes.unit}")
    elif not np.allclose(np.abs(changes), 1):
        sizes = (f"{1 / abs(each):.3g} times" if each else "far more than" for each in changes)
        faults.append(f"the values are about {' and '.join(dict.fromkeys(sizes))} what they should be")
    flipped = [name for name, change in zip("xy", changes, strict=True) if change < 0]
    return faults + ([both_flipped] if len(flipped) == 2 else [f"{name} is flipped" for name in flipped])


def on_motion(reading: Reading, listing: Listing, entry: Entry) -> tuple[list[str], list[str]]:
    """Return the faults and the changes. `entry` is any frame, to take a file's name from."""
    scales, listed = reading.motion_scales(listing), Reading().motion_scales(listing)
    changes = scales[-1] / np.where(listed[-1], listed[-1], np.nan)
    forward = "both axes are flipped, as when vectors lead from the previous frame to this one"
    if reading.is_motion_early:
        forward = "they point forward"
    faults = _faults(reading.motion, np.nan_to_num(changes, nan=1), forward)
    steps = []
    if np.isnan(changes).any():
        faults.append('"motion_scale" is 0 on one axis')
    if reading.is_motion_early:
        faults.insert(0, "each file holds the motion between its frame and the next")
        steps.append(
            'give each frame the "motion" file of the frame before, or better, render backward vectors'
        )
    if reading.motion.is_swapped and isinstance(image := entry.images["motion"], ExrImage):
        names = ",".join(each.name for each in reversed(image.channels))
        steps.append(
            f'name the channels of each "motion" in the other order, as in "{image.path.name}#{names}"'
        )
    elif reading.motion.is_swapped:
        steps.append('write the "motion" files again with their two channels swapped')
    if not np.allclose(scales, listed, atol=0):
        in_file = scales * listing.output / listing.render
        x, y = _factors(in_file, listing)
        if x and y:
            steps.append(f'set "motion_scale" to [{x}, {y}] in each frame{_size_note(in_file)}')
        else:
            meaning = "where [0, 0] stands for the output's size over the motion's"
            steps.append(f'multiply each frame\'s "motion_scale" by {_spelled(changes)}, {meaning}')
    if reading.offset is not None:
        faults.append("their zero is stored as 0.5" if reading.offset else '"motion_offset" is not wanted')
        steps.append(f'set "motion_offset" to {_spelled(np.full(2, reading.offset))} in each frame')
    if any(reading.carried):
        factors = reading.carried / np.where(scales, scales, 1)
        x, y = (each or "1" for each in _factors(factors, listing))
        example = listing.motion_offset[1] + factors[1] * reading.jitter_steps(listing)[1]
        faults.append("the vectors include the jitter")
        steps.append(
            f"add [{x}, {y}] times (its jitter - the previous frame's) to each frame's \"motion_offset\""
            f"{_size_note(factors)}; frame 1 gets {_spelled(example, 4)}"
        )
    return faults, steps


def on_jitter(reading: Reading, listing: Listing) -> tuple[list[str], list[str]]:
    """Return the faults and the changes. Both are empty if the listed jitter stands and is in range."""
    axes = reading.jitter
    if axes == NO_JITTER:
        return ["the pictures do not move with it"], [
            'render with that jitter, or remove "jitter" from each frame'
        ]
    faults, steps = [], []
    if reading.jitter_lag:
        which = "next" if reading.jitter_lag > 0 else "previous"
        faults.append(f"it is listed one frame {'late' if reading.jitter_lag > 0 else 'early'}")
        steps.append(f'give each frame the "jitter" that the {which} frame has now')
    scales, jitters = axes.scales(listing, np.ones_like(listing.jitter)), reading.jitters(listing)
    # No warp shows a constant, but the range does. A fitted factor may overshoot it by a little.
    is_off_centre = (np.abs(jitters).max() > 0.55) & (
        np.abs(np.sign(jitters).sum(0)) == np.count_nonzero(jitters, 0)
    )
    centres = np.where(is_off_centre, 0.5 * np.sign(jitters.sum(0)), 0)
    reach = np.abs(jitters - centres).max()
    faults += _faults(axes, scales[-1], "both axes are flipped")
    if centres.any():
        faults.append("it is measured from the pixel's corner, not its centre")
    if reach > 0.5 and (reach > 0.55 or axes == AS_LISTED):
        return [f"it reaches {reach:.3g} pixels"], [
            'render with a "jitter" from -0.5 to 0.5 render pixels, and list that'
        ]
    if reach > 0.5 or (reach > 0.49999 and (scales.round(4) != scales).any()):  # Printing rounds a factor.
        scales = scales * 0.49999 / reach
    if axes != AS_LISTED or centres.any():
        terms = []
        for factor, name, centre in zip(
            _factors(scales, listing), axes.ordered(np.array(["x", "y"])), centres, strict=True
        ):
            term = {"1": name, "-1": f"-{name}"}.get(factor or "", f"{factor} * {name}")
            terms.append(term + (f" {'-' if centre > 0 else '+'} 0.5" if centre else ""))
        steps.append(f'change each frame\'s "jitter" from [x, y] to [{", ".join(terms)}]{_size_note(scales)}')
    return faults, steps


def on_unlisted_jitter(listing: Listing, shifts: Array, frames: Array) -> tuple[list[str], list[str]]:
    """`shifts` are what is left of the displacements when the listed jitter is taken off."""
    steps = (Reading().jitter_steps(listing) - shifts).round(1)
    seen = ", ".join(f"{_spelled(steps[frame])} at frame {frame}" for frame in frames[:3])
    fault = (
        "the listed values are not the pictures'" if np.ptp(listing.jitter, axis=0).any() else "it is missing"
    )
    return [fault], [
        'set each frame\'s "jitter" to how far the renderer moved that picture right and down, '
        f"in render pixels; from the frame before it changes by about {seen}"
    ]
