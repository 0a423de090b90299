"""Looks over a whole video before the work: at all of its packets, and at a few frames here and there."""

import math
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from fractions import Fraction
from itertools import takewhile
from typing import Any, NamedTuple

import av

from d4r.media.video.cadence import Cadence
from d4r.media.video.clip import Clip, Timed
from d4r.media.video.clock import Rising
from d4r.media.video.fields import Fields, misfits_of, usual_duration
from d4r.media.video.formats import is_opaque
from d4r.media.video.source import Source

SAMPLES, _SAMPLE_SECONDS, _SAMPLE_PACKETS = 24, 5, 30
"""At most so many runs of the film are decoded, at least so far apart, and each so long."""
_LISTENING_SECONDS = 0.25
_LOOKAHEAD_SECONDS = 5
_DVD_ROWS, _PAL, _FILM = 480, 25, Fraction(24000, 1001)


class SoundForm(NamedTuple):
    channels: int
    rate: int
    layout: str


@dataclass
class Survey:
    """Of a pipe, only the first frames are known."""

    clip: Clip
    """Most frames are like this, once their fields are dealt with. It has alpha only if any is used."""
    cadence: Cadence | None = None
    """This is the commonest among the frames that have fields, if any were seen."""
    growth: Fraction = Fraction(1)
    """Each stored frame gives about so many."""
    is_uniform: bool = True
    times: Sequence[int] = ()
    """These are the film's frames, as they are stored."""
    keys: dict[int, int] = field(default_factory=dict)
    """The frames at these times can start a decoder, and their packets have those times."""
    is_steady: bool = True
    """There is no splice, so the packets' times are the file's own."""
    sounds: dict[int, set[SoundForm]] = field(default_factory=dict)
    """Each sound track, by its stream's number, comes in these forms."""


class _Tally:
    """Finds what most of a video is like, from runs of its frames."""

    def __init__(self, fields: Fields | None) -> None:
        self._fields, self._clips, self._misfits = fields, Counter[Clip](), dict.fromkeys(Cadence, 0.0)
        self._rates = Counter[tuple[Fraction, bool]]()
        """Each run counts for its rate of frames, and for whether they have fields."""
        self.is_opaque = True

    def add(self, frames: Iterator[Timed]) -> None:
        if not (first := next(frames, None)):
            return
        clip, fields, rate = first.clip, self._fields, first.clip.rate
        self._clips[clip] += 1
        self.is_opaque &= is_opaque(first.frame)
        may_be_a_dvd = clip.size[1] <= _DVD_ROWS and rate > _PAL
        is_long = may_be_a_dvd or (fields and fields.may_be_in(first))
        run = [first, *takewhile(lambda each: each.clip == clip, frames if is_long else ())]
        # A header may give the rate of the fields, also for film that is stored whole.
        found = 1 / (usual_duration(run) * clip.tick)
        rate = next((each for each in (rate / 2, _FILM) if run[1:] and abs(found / each - 1) < 0.02), rate)
        has_fields = bool(fields and any(map(fields.may_be_in, run)))
        self._rates[rate, has_fields] += 1
        if fields and has_fields:
            for cadence, misfit in misfits_of(run, fields).items():
                self._misfits[cadence] += misfit

    def survey(self, first: Clip) -> Survey:
        clip = max(self._clips, key=self._clips.__getitem__, default=first)
        usual = min(self._misfits, key=self._misfits.__getitem__)
        rate, has_fields = max(self._rates, key=self._rates.__getitem__, default=(clip.rate, False))
        growth = usual.value if has_fields else Fraction(1)
        return Survey(
            replace(clip, rate=rate * growth),
            usual if any(has_fields for _, has_fields in self._rates) else None,
            growth,
            is_uniform=len({(each.size, each.shape) for each in self._clips}) <= 1,
        )


def survey_of(source: Source, fields: Fields | None, stop: float) -> Survey:
    """This reads a file up to about `stop`, in seconds, and leaves it at its start."""
    tally = _Tally(fields)
    if source.is_pipe:
        tally.add(iter(source.first_frames))
        return tally.survey(source.clip)
    demuxer, film = source.demuxer, source.demuxer.film
    times, keys, rising = array("q"), {}, Rising()
    sounds, heard = defaultdict[int, set[SoundForm]](set), defaultdict[int, float](lambda: -math.inf)
    run: list[Any] = []
    stride, next_position, next_time, is_regular = (
        (demuxer.container.size or 0) // SAMPLES,
        0,
        -math.inf,
        True,
    )
    for packet in source.packets():
        if packet.stream.type == "audio" and packet.pts is not None and packet.stream.codec_context:
            index, seconds = packet.stream.index, float(packet.pts * packet.time_base)
            if seconds >= heard[index] + _LISTENING_SECONDS and (forms := _forms_in(packet)):
                sounds[index] |= forms
                heard[index] = seconds
        if packet.stream is not film:
            continue
        is_regular &= packet.pts is not None
        decoded_at = rising(packet.dts, packet.duration or 1)
        time = source.ticks(packet.pts if is_regular else decoded_at)
        seconds = float(time * source.clip.tick)
        if seconds > stop + _LOOKAHEAD_SECONDS:
            break
        if not packet.is_discard:
            times.append(time)
            if packet.is_keyframe:
                keys[time] = packet.pts
        if run or (packet.is_keyframe and seconds >= next_time and (packet.pos or 0) >= next_position):
            next_position, next_time = (packet.pos or 0) + stride, seconds + _SAMPLE_SECONDS
            run.append(packet)
        if len(run) == _SAMPLE_PACKETS:
            tally.add(source.decode(run))
            run = []
    tally.add(source.decode(run))
    is_steady = not demuxer.clock.has_jumped
    source.rewind()
    survey = tally.survey(source.clip)
    if survey.clip.storage.has_alpha and tally.is_opaque:
        frames = (each for each in source.frames() if each.time * each.clip.tick < stop)
        if all(is_opaque(each.frame) for each in frames):
            survey.clip = replace(survey.clip, storage=survey.clip.storage._replace(has_alpha=False))
        source.rewind()
    return replace(
        survey, times=times, keys=keys if is_regular else {}, is_steady=is_steady, sounds=dict(sounds)
    )


def with_fields(survey: Survey, fields: Fields, runs: Iterable[Iterator[Timed]]) -> Survey:
    """Add what those runs of frames show of their cadence."""
    tally = _Tally(fields)
    for run in runs:
        tally.add(run)
    found = tally.survey(survey.clip)
    clip = replace(survey.clip, rate=found.clip.rate)
    return replace(survey, clip=clip, cadence=found.cadence, growth=found.growth)


def _forms_in(packet: Any) -> set[SoundForm]:
    with suppress(av.FFmpegError):
        return {
            SoundForm(each.layout.nb_channels, each.sample_rate, each.layout.name) for each in packet.decode()
        }
    return set()
