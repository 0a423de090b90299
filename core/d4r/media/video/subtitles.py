"""Subtitles that cannot be copied just as they are."""

import math
from contextlib import suppress
from typing import Any, NamedTuple

import av
from av.subtitles.subtitle import SubtitleSet

from d4r.media.video.tracks import Copied, Setting

_FIELDS_BEFORE_TEXT = 8
"""Decoders give each line in ASS, whose text follows so many fields."""


def subtitle_codec(container: str) -> str:
    return {"webm": "webvtt", "mp4": "mov_text", "mov": "mov_text"}.get(container, "ass")


class Drawn(Copied):
    """A DVD's subtitle tells its length only within itself, and without that MP4 cuts off the last one."""

    def take(self, packet: Any) -> None:
        with suppress(av.FFmpegError):
            if not packet.duration and (cue := self.source.codec_context.decode2(packet)):
                packet.duration = round(cue.end_display_time / 1000 / packet.time_base)
        super().take(packet)


class _Cue(NamedTuple):
    end: int
    line: bytes


class Text(Copied):
    """MP4 shows one cue at a time. So there, lines that overlap are joined for as long as they do."""

    def __init__(self, setting: Setting, stream: Any) -> None:
        super().__init__(setting, stream)
        self._showing: list[_Cue] = []
        self._sent_until = 0

    def add_stream(self) -> Any:
        old = self.source.codec_context
        if not old.codec.text_sub:
            raise ValueError("they are pictures")
        old.open(strict=False)
        stream = self.output.add_stream(subtitle_codec(self.output.format.name))
        stream.time_base = stream.codec_context.time_base = self.source.time_base
        stream.codec_context.subtitle_header = old.subtitle_header
        return stream

    def send(self, packet: Any) -> None:
        try:
            lines = [each.ass for each in self.source.codec_context.decode2(packet) or ()]
        except av.FFmpegError:
            return self.report("text", packet)
        start, end = packet.pts, packet.pts + (packet.duration or 0)
        self._send_until(start)
        for line in lines:
            if self.stream.codec_context.name == "mov_text":
                self._showing.append(_Cue(end, line))
            else:
                self._send_cue(line, start, end)
        return None

    def _send_until(self, time: float) -> None:
        while showing := [each for each in self._showing if each.end > self._sent_until]:
            end = int(min(time, *(each.end for each in showing)))
            if end <= self._sent_until:
                break
            further = (each.line.split(b",", _FIELDS_BEFORE_TEXT)[-1] for each in showing[1:])
            self._send_cue(rb"{\r}\N".join([showing[0].line, *further]), self._sent_until, end)
            self._sent_until = end
        self._showing = showing
        self._sent_until = max(self._sent_until, int(time) if math.isfinite(time) else 0)

    def _send_cue(self, line: bytes, start: int, end: int) -> None:
        packet = self.stream.codec_context.encode_subtitle(SubtitleSet.create(line, 0, 0))
        packet.pts, packet.dts, packet.duration, packet.time_base = (
            start,
            start,
            end - start,
            self.source.time_base,
        )
        super().send(packet)

    def finish(self) -> None:
        self._send_until(math.inf)
