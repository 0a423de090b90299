"""All of a file that is not its film, and how each part gets into the result: tracks, chapters and tags."""

import io
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import av
from av.stream import Disposition

from d4r.media.video.damage import Damage
from d4r.media.video.demuxing import is_cover
from d4r.media.video.sound import Converted, Sound, can_be_copied, sound_codec
from d4r.media.video.source import Source
from d4r.media.video.subtitles import Drawn, Text, subtitle_codec
from d4r.media.video.survey import SoundForm
from d4r.media.video.tracks import Attached, Copied, Setting, Stretch, copy_description

_FINEST_MOVIE_TICKS = 10_000_000

Way = Callable[[Setting, Any], Copied]


class Companions:
    """Making one tries each track in the container, and takes the first way that it accepts."""

    def __init__(self, source: Source, container: str, sounds: Mapping[int, set[SoundForm]]) -> None:
        self._source, self._container, self._sounds = source, container, sounds
        self._ways: dict[int, Way] = {}
        self.notes: list[str] = []
        """These tell the user what is converted or left out."""
        file = source.demuxer.container
        for stream in file.streams:
            # The muxer makes these anew, from the chapters and from a tag.
            is_made_anew = stream.type == "data" and (
                (stream.name == "bin_data" and file.chapters()) or "timecode" in stream.metadata
            )
            # A DVD's navigation is about places on the disc.
            if stream is not source.demuxer.film and not is_made_anew and stream.name != "dvd_nav_packet":
                self._choose(stream)

    def _is_steady(self, stream: Any) -> bool:
        is_unforeseeable = self._source.is_pipe and self._source.demuxer.is_broadcast
        return can_be_copied(stream, self._sounds.get(stream.index, ()), is_unforeseeable=is_unforeseeable)

    def _candidates(self, stream: Any) -> Iterator[tuple[Way, str]]:
        """Yield each way with the codec that it converts to."""
        container = self._container
        if is_cover(stream) and container == "matroska":
            yield partial(Attached, content=self._source.covers.get(stream.index, b"")), ""
        elif stream.type == "attachment":
            yield from [(Copied, "")] * (container == "matroska")
        elif stream.type == "audio":
            forms, anywhere = self._sounds.get(stream.index, set()), self._source.demuxer.is_broadcast
            yield from [(partial(Sound, starts_anywhere=anywhere), "")] * self._is_steady(stream)
            yield partial(Converted, starts_anywhere=anywhere, forms=forms), sound_codec(container, stream)
        elif stream.type != "data" and (container == "mp4" or not is_cover(stream)):
            yield Drawn if stream.name == "dvdsub" else Copied, ""
            yield from [(Text, subtitle_codec(container))] * (stream.type == "subtitle")

    def _choose(self, stream: Any) -> None:
        container = self._container
        codec = stream.codec_context.codec.canonical_name if stream.codec_context else stream.name
        track = f"{stream.type} track {stream.index} ({codec or 'unknown'})"
        trouble = f"{container} cannot hold {track}"
        if not self._is_steady(stream):
            trouble = (
                f"{track} {'may change' if self._source.is_pipe else 'changes'} its rate or its channels"
            )
        for way, stand_in in self._candidates(stream):
            with (
                suppress(av.FFmpegError, ValueError, AttributeError),
                av.open(io.BytesIO(), "w", container) as trial,
            ):
                if stream.type == "attachment" or is_cover(stream):
                    trial.add_stream("aac")  # Neither can stand alone.
                way(Setting(trial, Stretch(), Damage()), stream)
                trial.start_encoding()
                self._ways[stream.index] = way
                self.notes += [f"{trouble}, so it becomes {stand_in.removeprefix('lib')}"] * bool(stand_in)
                return
        advice = "; .mkv may keep it" if container != "matroska" and stream.type != "data" else ""
        self.notes.append(f"{trouble}, so it is left out{advice}")

    @property
    def movie_ticks(self) -> int:
        """A track's late start is stored in so many ticks to a second."""
        streams = self._source.demuxer.container.streams
        units = [each.time_base.denominator for each in streams if each.type == "audio" and each.time_base]
        own = math.lcm(1000, self._source.clip.tick.denominator)
        return min(
            common if (common := math.lcm(own, *units)) <= _FINEST_MOVIE_TICKS else own, _FINEST_MOVIE_TICKS
        )

    @property
    def has_keyed_tags(self) -> bool:
        """Phones name their tags as in com.apple.quicktime.make, which QuickTime stores in another way."""
        return any("." in name for name in self._source.demuxer.container.metadata)

    def add_to(self, output: Any, film: Any, stretch: Stretch) -> dict[int, Copied]:
        """Return the tracks by their streams' numbers in the source. `film` is the result's stream."""
        demuxer, setting = self._source.demuxer, Setting(output, stretch, self._source.damage)
        copy_description(demuxer.film, film)
        copy_description(demuxer.container, output)
        output.set_chapters(list(_chapters_within(demuxer.container, stretch)))
        # Matroska wants attachments after the tracks.
        streams = sorted(
            (demuxer.container.streams[at] for at in self._ways),
            key=lambda each: each.type not in ("audio", "subtitle"),
        )
        tracks = {each.index: self._ways[each.index](setting, each) for each in streams}
        for rival in (
            tracks[each.index].stream for each in streams if each.type == "video" and not is_cover(each)
        ):
            rival.disposition = (rival.disposition & ~Disposition.default).value
            film.disposition = (film.disposition | Disposition.default).value
        return tracks


def _chapters_within(file: Any, stretch: Stretch) -> Iterator[Any]:
    for chapter in file.chapters():
        tick = chapter["time_base"]
        shift, end = stretch.shift(tick), round(min(chapter["end"], stretch.stop / tick))
        if stretch == Stretch() or end > max(chapter["start"], shift):
            yield chapter | {"start": max(chapter["start"] - shift, 0), "end": end - shift}
