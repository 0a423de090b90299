"""All of a file that is not its video: sound, subtitles, cover art, attachments and chapters."""

import io
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import av

from d4r.media.video.source import Rising, Source, is_cover

_STAND_INS = {
    "audio": {"webm": "libopus", None: "aac"},
    "subtitle": {"webm": "webvtt", "mp4": "mov_text", "mov": "mov_text", None: "ass"},
}
_BITS_A_CHANNEL = 96_000
_OF_THE_OLD_STREAM = ("duration", "encoder", "bps", "number_of_", "_statistics", "vendor_id")
"""Tags whose names start so would no longer be true."""


class Stretch(NamedTuple):
    """The part of the source that is wanted, in its own seconds."""

    start: float = -math.inf
    stop: float = math.inf

    def shift(self, tick: Any) -> int:
        """The ticks that are taken off each time, so that the result starts at 0."""
        return round(self.start / tick) if self.start > -math.inf else 0


def copy_description(source: Any, result: Any) -> None:
    """Copy the tags and disposition of a stream, or of a whole file."""
    result.metadata.update(
        {
            name: text
            for name, text in source.metadata.items()
            if not name.lower().startswith(_OF_THE_OLD_STREAM)
        }
    )
    if hasattr(source, "disposition"):
        result.disposition = source.disposition.value


class Copied:
    """A track that goes over as it is. Making one adds its stream to the output."""

    def __init__(self, output: Any, stream: Any, stretch: Stretch) -> None:
        self._output, self._source, self._stretch = output, stream, stretch
        self._stream = self._add()
        self._rising = Rising(float(stream.time_base or 1))
        copy_description(stream, self._stream)

    def _add(self) -> Any:
        return self._output.add_stream_from_template(self._source, opaque=True)

    def take(self, packet: Any) -> None:
        source, tick, duration = self._source, self._source.time_base, packet.duration or 0
        if is_cover(source):
            return self._send(packet)
        if source.type == "audio":
            packet.pts = packet.dts = self._rising(packet.pts, duration)
        if packet.pts is None:
            return None
        shift = self._stretch.shift(tick)
        if source.type == "subtitle" and packet.pts < shift < packet.pts + duration:
            packet.pts, packet.dts, packet.duration = shift, shift, packet.pts + duration - shift
        if packet.pts * tick < self._stretch.stop and (
            packet.pts >= shift or self._stretch.start == -math.inf
        ):
            packet.pts, packet.dts = packet.pts - shift, None if packet.dts is None else packet.dts - shift
            self._send(packet)
        return None

    def _send(self, packet: Any) -> None:
        packet.stream = self._stream
        self._output.mux(packet)

    def finish(self) -> None:
        pass


def _stand_in(kind: str, container: str) -> str:
    return _STAND_INS[kind].get(container) or _STAND_INS[kind][None]


class Sound(Copied):
    """An audio track that is encoded anew."""

    def _add(self) -> Any:
        codec, old = av.Codec(_stand_in("audio", self._output.format.name), "w"), self._source.codec_context
        rate = old.sample_rate if old.sample_rate in (codec.audio_rates or ()) else 48000
        layout = {1: "mono", 2: "stereo", 6: "5.1", 8: "7.1"}.get(old.channels, old.layout.name)
        return self._output.add_stream(
            codec.name, rate, layout=layout, bit_rate=_BITS_A_CHANNEL * old.channels
        )

    def _send(self, packet: Any) -> None:
        for frame in self._source.codec_context.decode(packet):
            self._output.mux(self._stream.encode(frame))

    def finish(self) -> None:
        self._output.mux(self._stream.encode(None))


class Text(Copied):
    """Subtitles in another notation."""

    def _add(self) -> Any:
        old = self._source.codec_context
        if not old.codec.text_sub:
            raise ValueError("they are pictures")
        old.open(strict=False)
        stream = self._output.add_stream(_stand_in("subtitle", self._output.format.name))
        stream.time_base = stream.codec_context.time_base = self._source.time_base
        stream.codec_context.subtitle_header = old.subtitle_header
        return stream

    def _send(self, packet: Any) -> None:
        if lines := self._source.codec_context.decode2(packet):
            new = self._stream.codec_context.encode_subtitle(lines)
            new.pts = new.dts = packet.pts
            new.duration, new.time_base = packet.duration, packet.time_base
            super()._send(new)


class Attached(Copied):
    """Matroska keeps cover art as an attachment, which must be there before any packet."""

    def __init__(self, output: Any, stream: Any, stretch: Stretch, *, content: bytes) -> None:
        self._content = content
        super().__init__(output, stream, stretch)

    def _add(self) -> Any:
        kind = "png" if self._source.codec_context.name == "png" else "jpeg"
        name = self._source.metadata.get("filename", f"cover.{kind}")
        return self._output.add_attachment(name, f"image/{kind}", self._content)

    def take(self, packet: Any) -> None:
        pass


Way = Callable[[Any, Any, Stretch], Copied]


def _ways(source: Source, stream: Any, container: str) -> Iterator[Way]:
    if is_cover(stream) and container == "matroska":
        yield partial(Attached, content=source.covers.get(stream.index, b""))
    elif stream.type == "attachment":
        yield from [Copied] if container == "matroska" else []
    elif stream.type != "data" and (container == "mp4" or not is_cover(stream)):
        yield Copied
        if stream.type in _STAND_INS:
            yield Sound if stream.type == "audio" else Text


def choose_ways(source: Source, container: str) -> tuple[dict[int, Way], list[str]]:
    """The first that the container accepts, by each stream's number; and what users should know."""
    ways, notes = {}, []
    for stream in source.container.streams:
        is_chapter_list = stream.type == "data" and stream.name == "bin_data" and source.container.chapters()
        if stream is source.stream or is_chapter_list:
            continue
        for way in _ways(source, stream, container):
            with (
                suppress(av.FFmpegError, ValueError, AttributeError),
                av.open(io.BytesIO(), "w", container) as trial,
            ):
                if stream.type == "attachment" or is_cover(stream):
                    trial.add_stream("aac")  # Neither can stand alone.
                way(trial, stream, Stretch())
                trial.start_encoding()
                ways[stream.index] = way
                break
        codec = stream.codec_context.codec.canonical_name if stream.codec_context else stream.name
        track = f"{container} cannot hold {stream.type} track {stream.index} ({codec or 'unknown'})"
        if stream.index not in ways:
            advice = "; .mkv may keep it" if container != "matroska" and stream.type != "data" else ""
            notes.append(f"{track}, so it is left out{advice}")
        elif ways[stream.index] in (Sound, Text):
            notes.append(f"{track}, so it becomes {_stand_in(stream.type, container).removeprefix('lib')}")
    return ways, notes


def chapters_within(source: Source, stretch: Stretch) -> Iterator[Any]:
    for chapter in source.container.chapters():
        tick = chapter["time_base"]
        shift = stretch.shift(tick)
        end = round(min(chapter["end"], stretch.stop / tick))
        if stretch == Stretch() or end > max(chapter["start"], shift):
            yield chapter | {"start": max(chapter["start"] - shift, 0), "end": end - shift}
