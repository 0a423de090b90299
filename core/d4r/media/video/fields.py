"""Makes whole pictures of interlaced frames: film is woven together again, and video gets one for each field.

Frames are decided a second at a time, from their near neighbours alone. So a run that starts a little
before any place gives the same pictures there as one that started at the beginning.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import chain, groupby, islice, pairwise
from statistics import median_high
from typing import Any, NamedTuple

import av
from numpy.typing import NDArray

from d4r.media.video.cadence import Cadence, Run, Step, is_top_first, sampled, step_between
from d4r.media.video.clip import Timed
from d4r.media.video.filters import Filters
from d4r.media.video.formats import arrays_of, planar

_CONTEXT, _LINGER, _LONGEST_BLOCK = 10, 6, 64
"""So many frames on each side bear on a block, and so many after a marked one are looked at too."""
LEAD_IN_FRAMES, LEAD_IN_SECONDS = _CONTEXT + _LINGER + 4, 1
"""Decoding must start so many frames before the time that lies so many seconds before the wanted frame."""
_FEWEST_ROWS = 8
NTSC = Fraction(30000, 1001)


@dataclass(frozen=True)
class Fields:
    """How a video's fields are to be taken."""

    are_unmarked: bool = False
    """If this is set, frames that are not marked as interlaced may be so as well."""
    usual: Cadence = Cadence.VIDEO

    def may_be_in(self, each: Timed) -> bool:
        return (self.are_unmarked or each.frame.interlaced_frame) and each.frame.height >= _FEWEST_ROWS


class _Seen(NamedTuple):
    timed: Timed
    step: Step | None
    """The first frame of a run has none."""
    is_top_first: bool | None
    """This is None if the frame is not marked as interlaced."""


class _Picture(NamedTuple):
    """Fields are counted from the first of the frames in view."""

    field: int
    fields: int
    cadence: Cadence


def whole_pictures(frames: Iterable[Timed], fields: Fields) -> Iterator[Timed]:
    since = _LINGER

    def kind(each: Timed) -> tuple[object, ...]:
        nonlocal since
        since = 0 if fields.may_be_in(each) else since + 1
        is_near = since < _LINGER and each.frame.height >= _FEWEST_ROWS
        return (each.clip.size, each.clip.storage) if is_near else ()

    for is_near, run in groupby(frames, kind):
        if not is_near:
            yield from run
            continue
        for view, start, stop in _views(_seen(run)):
            pictures = [each for each in _pictures(view, fields) if start <= each.field // 2 < stop]
            yield from _rendered(view, pictures)


def misfits_of(frames: Sequence[Timed], fields: Fields) -> dict[Cadence, float]:
    """Say how much speaks against each cadence, in a run of like frames."""
    run = _run(list(_seen(frames)), fields)
    return {each: run.misfit(each) for each in Cadence}


def _seen(frames: Iterable[Timed]) -> Iterator[_Seen]:
    earlier: NDArray[Any] | None = None
    top_first = None
    for each in frames:
        frame = planar(each.frame)
        top_first = top_first or Filters(frame, "select=eq(interlace_type,TOPFIRST)")
        luma = sampled(arrays_of(frame)[0], each.clip.storage.bits)
        step = None if earlier is None else step_between(earlier, luma)
        earlier = luma
        yield _Seen(
            each._replace(frame=frame), step, bool(top_first(frame)) if frame.interlaced_frame else None
        )


def _views(frames: Iterator[_Seen]) -> Iterator[tuple[list[_Seen], int, int]]:
    """Yield each second's frames among their neighbours, and where they start and stop there."""
    before: deque[_Seen] = deque(maxlen=_CONTEXT)
    waiting = list(islice(frames, 1))

    def second(each: _Seen) -> int:
        return int(each.timed.time * each.timed.clip.tick // 1)

    while waiting:
        count = 0
        while count < min(len(waiting), _LONGEST_BLOCK) and second(waiting[count]) == second(waiting[0]):
            count += 1
            waiting += islice(frames, max(0, count + _CONTEXT - len(waiting)))
        yield [*before, *waiting], len(before), len(before) + count
        before += waiting[:count]
        del waiting[:count]


def usual_duration(frames: Sequence[Timed]) -> int:
    """A frame whose fields were stored apart tells the duration of one, so their times are asked instead."""
    gaps = [later.time - earlier.time for earlier, later in pairwise(frames)]
    return median_high(gaps or [frames[0].duration])


def _steps(view: Sequence[_Seen]) -> list[Step]:
    return [each.step for each in view[1:] if each.step]


def _is_top_first(view: Sequence[_Seen]) -> bool:
    marks = [each.is_top_first for each in view if each.is_top_first is not None]
    return is_top_first(_steps(view), 2 * sum(marks) >= len(marks) if marks else None)


def _run(view: Sequence[_Seen], fields: Fields) -> Run:
    first = view[0].timed
    rate = 1 / (first.clip.tick * usual_duration([each.timed for each in view]))
    return Run(
        _steps(view),
        [not fields.may_be_in(each.timed) for each in view],
        is_top_first=_is_top_first(view),
        first_field=2 * round(first.time * first.clip.tick * NTSC),
        may_pull_down=abs(rate / NTSC - 1) < 0.05,
    )


def _pictures(view: Sequence[_Seen], fields: Fields) -> list[_Picture]:
    """Where the cadence changes, a picture must not grow beyond three fields."""
    links = _run(view, fields).links(fields.usual)
    pictures = [_Picture(0, 1, links[0][0])]
    for field, (cadence, is_joined) in enumerate(links, 1):
        if is_joined and pictures[-1].fields < 3:
            pictures[-1] = _Picture(pictures[-1].field, pictures[-1].fields + 1, cadence)
        else:
            pictures.append(_Picture(field, 1, cadence))
    return pictures


def _rendered(view: Sequence[_Seen], pictures: Sequence[_Picture]) -> Iterator[Timed]:
    is_top_first = _is_top_first(view)
    usual = usual_duration([each.timed for each in view])
    alone = _interpolated(view, [each.field for each in pictures if each.fields == 1], is_top_first)
    for field, fields, cadence in pictures:
        # Of three fields, two are a frame as it stands.
        number, is_second = divmod(field + (fields == 3 and field % 2), 2)
        own, frame = view[field // 2].timed, view[number].timed.frame
        if fields == 1:
            frame = next(alone)
        elif is_second:
            frame = _woven(frame, view[number + 1].timed.frame, is_top_first)
        is_even = cadence is Cadence.PULLDOWN and fields > 1
        start = field % 2 + (0.5 if is_even and fields == 3 and field else 0)
        length = 2.5 if is_even else fields
        yield Timed(frame, own.time + round(start * usual / 2), round(length * usual / 2), own.clip)


def _woven(earlier: av.VideoFrame, later: av.VideoFrame, is_top_first: bool) -> av.VideoFrame:
    """Join the second field of one frame to the first of the next."""
    frame = av.VideoFrame(earlier.width, earlier.height, earlier.format.name)
    top, bottom = (later, earlier) if is_top_first else (earlier, later)
    for plane, even, odd in zip(*map(arrays_of, (frame, top, bottom)), strict=True):
        plane[::2], plane[1::2] = even[::2], odd[1::2]
    return frame


def _interpolated(
    view: Sequence[_Seen], wanted: Sequence[int], is_top_first: bool
) -> Iterator[av.VideoFrame]:
    """Yield a whole frame for each of those fields. bwdif looks at the frames on both sides."""
    start = max(0, wanted[0] // 2 - 1)
    frames = [each.timed.frame for each in view[start : wanted[-1] // 2 + 2]]
    marks = {each.is_top_first for each in view}
    parity = "auto" if marks >= {True, False} else "tff" if is_top_first else "bff"
    filters = Filters(frames[0], f"bwdif=mode=send_field:parity={parity}")
    for number, frame in enumerate(frames):
        frame.pts = number
    made = enumerate(chain.from_iterable(map(filters, [*frames, None])), 2 * start)
    yield from (frame for field, frame in made if field in wanted)


def evenly_timed(frames: Iterable[Timed]) -> Iterator[Timed]:
    """Film on a DVD may be stored whole, with every other frame marked to be shown for three fields."""
    shown = ((each, _fields_shown(each, later)) for each, later in pairwise(chain(frames, [None])) if each)
    before = 0
    for (each, own), (_, after) in pairwise(chain(shown, [(None, 0)])):
        if each and {before or after, own} == {2, 3}:
            field = 1 / (2 * NTSC * each.clip.tick)
            yield each._replace(time=each.time + round(field / 2 * (own == 3)), duration=round(2.5 * field))
        elif each:
            yield each
        before = own


def _fields_shown(each: Timed, later: Timed | None) -> int:
    """Matroska gives all frames one duration, so the next frame's time is asked."""
    count = (later.time - each.time if later else each.duration) * each.clip.tick * 2 * NTSC
    return round(count) if abs(count - round(count)) < 0.1 else 0
