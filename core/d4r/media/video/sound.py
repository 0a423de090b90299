"""Sound tracks: copied, or encoded anew. Either way they are decoded, since only that shows damage."""

from collections.abc import Collection
from fractions import Fraction
from typing import Any

import av
import numpy as np
from av.rational import AVRational

from d4r.media.video.survey import SoundForm
from d4r.media.video.tracks import Copied, Setting

_BITS_A_CHANNEL = 96_000
_LAYOUTS = {1: "mono", 2: "stereo", 3: "3.0", 4: "quad", 5: "5.0", 6: "5.1", 7: "6.1", 8: "7.1"}
_GAP_SECONDS, _OVERLAP_SECONDS = 0.015, 0.1
"""A longer gap is filled with silence, and sound that overlaps by more is dropped."""


def sound_codec(container: str, stream: Any) -> str:
    """A disc's uncompressed sound has a form that no other container holds, and loses nothing as FLAC."""
    if container == "matroska" and stream.codec_context and stream.codec_context.name.startswith("pcm"):
        return "flac"
    return "libopus" if container == "webm" else "aac"


def can_be_copied(stream: Any, forms: Collection[SoundForm], *, is_unforeseeable: bool) -> bool:
    """A container states one rate for a track, and for AAC one layout too, without which it is noise."""
    if stream.codec_context and stream.codec_context.name.startswith("aac"):
        return len(forms) <= 1 and not is_unforeseeable
    return len({each.rate for each in forms}) <= 1


class Sound(Copied):
    def __init__(self, setting: Setting, stream: Any, *, starts_anywhere: bool) -> None:
        """In a track that `starts_anywhere`, the first packets may be incomplete without being damaged."""
        super().__init__(setting, stream)
        self._starts_anywhere = starts_anywhere or setting.stretch.is_cut
        self._has_decoded, self._first_refused = False, None

    def decode(self, packet: Any) -> list[Any] | None:
        """Return None for a damaged packet. Until one has been decoded, the fault may be the decoder's."""
        try:
            frames: list[Any] = self.source.codec_context.decode(packet)
        except av.FFmpegError as error:
            if isinstance(error, av.PatchWelcomeError):
                return []
            if self._has_decoded:
                self.report("sound", packet)
                return None
            self._first_refused = self._first_refused or packet
            return []
        if not self._has_decoded and self._first_refused and not self._starts_anywhere:
            self.report("sound", self._first_refused)
        self._has_decoded = True
        return frames

    def send(self, packet: Any) -> None:
        if self.decode(packet) is None:
            return
        if self.output.format.name not in ("matroska", "webm"):
            # Here times must differ, and packets may be shorter than the source's tick.
            packet.rescale_ts(AVRational(1, self.stream.codec_context.sample_rate))
        super().send(packet)


class Converted(Sound):
    """It gets the most channels and the highest rate of its `forms`, and each frame is resampled to them."""

    def __init__(
        self, setting: Setting, stream: Any, *, starts_anywhere: bool, forms: Collection[SoundForm]
    ) -> None:
        own = stream.codec_context
        self._forms = forms or [SoundForm(own.channels, own.sample_rate, own.layout.name)]
        self._resampler: Any = None
        self._form: tuple[object, ...] = ()
        self._next: int | None = None
        """This is the number of the next sample, on the result's clock."""
        super().__init__(setting, stream, starts_anywhere=starts_anywhere)

    def add_stream(self) -> Any:
        codec: Any = av.Codec(sound_codec(self.output.format.name, self.source), "w")
        widest, rate = max(self._forms), max(each.rate for each in self._forms)
        if not widest.channels:
            raise ValueError("it has no sound")
        channels = min(widest.channels, max(_LAYOUTS))
        return self.output.add_stream(
            codec.name,
            rate if rate in (codec.audio_rates or [rate]) else 48000,
            format="s32" if codec.name == "flac" else codec.audio_formats[0].name,
            layout=_LAYOUTS[channels],
            bit_rate=_BITS_A_CHANNEL * channels,
        )

    def send(self, packet: Any) -> None:
        encoder = self.stream.codec_context
        for frame in self.decode(packet) or ():
            if (form := (frame.format.name, frame.layout.name, frame.sample_rate)) != self._form:
                self._resample(None)
                self._form, self._resampler = form, av.AudioResampler("flt", encoder.layout, encoder.rate)
            due = None if frame.pts is None else round(frame.pts * packet.time_base * encoder.rate)
            self._next = (due or 0) if self._next is None else self._next
            late = 0 if due is None else due - self._next
            if late > _GAP_SECONDS * encoder.rate:
                self._be_silent(late)
            if late >= -_OVERLAP_SECONDS * encoder.rate:
                self._resample(frame)

    def _be_silent(self, samples: int) -> None:
        encoder = self.stream.codec_context
        for left in range(samples, 0, -encoder.rate):
            zeros = np.zeros((1, min(left, encoder.rate) * encoder.channels), np.float32)
            frame = av.AudioFrame.from_ndarray(zeros, "flt", encoder.layout.name)
            frame.sample_rate = encoder.rate
            self._encode(frame)

    def _resample(self, frame: Any) -> None:
        for each in self._resampler.resample(frame) if self._resampler else ():
            self._encode(each)

    def _encode(self, frame: Any) -> None:
        frame.pts, frame.time_base = self._next, Fraction(1, frame.sample_rate)
        self._next += frame.samples
        self.output.mux(self.stream.encode(frame))

    def finish(self) -> None:
        self._resample(None)
        self.output.mux(self.stream.encode(None))
