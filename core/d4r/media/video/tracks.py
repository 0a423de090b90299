"""A track other than the film, on its way into the result as it is."""

import math
from fractions import Fraction
from typing import Any, NamedTuple

from d4r.media.video.clock import Rising
from d4r.media.video.damage import Damage
from d4r.media.video.demuxing import is_cover

_OF_THE_OLD_FILE = (
    "duration", "encoder", "bps", "number_of_", "_statistics", "vendor_id", "alpha_mode", "stereo_mode",
    "major_brand", "minor_version", "compatible_brands",
)  # fmt: skip
"""Tags whose names start so would no longer be true."""
_PRIMING_SECONDS = 0.2
"""Sound may start so long before 0, to prime its decoder."""


class Stretch(NamedTuple):
    """The part of the source that is wanted, in its own seconds."""

    zero: float = 0
    """The result's clock starts here."""
    stop: float = math.inf
    is_cut: bool = False
    """If this is set, the source has more before `zero`."""

    @property
    def start(self) -> float:
        return self.zero if self.is_cut else -math.inf

    def shift(self, tick: Fraction) -> int:
        """The ticks that are taken off each time."""
        return round(self.zero / tick)


class Setting(NamedTuple):
    """What every track of a result is given."""

    output: Any
    stretch: Stretch
    damage: Damage


def copy_description(source: Any, result: Any) -> None:
    """Copy the tags and disposition of a stream, or of a whole file."""
    kept = {
        name: text for name, text in source.metadata.items() if not name.lower().startswith(_OF_THE_OLD_FILE)
    }
    result.metadata.update(kept)
    if hasattr(source, "disposition"):
        result.disposition = source.disposition.value


class Copied:
    """Making one adds its stream to the output."""

    def __init__(self, setting: Setting, stream: Any) -> None:
        (self.output, self.stretch, self.damage), self.source = setting, stream
        self.stream = self.add_stream()
        self.rising = Rising(
            0 if stream.type == "subtitle" or self.output.format.name in ("matroska", "webm") else 1
        )
        copy_description(stream, self.stream)

    def add_stream(self) -> Any:
        return self.output.add_stream_from_template(self.source, opaque=True)

    def take(self, packet: Any) -> None:
        """Move a packet of the source's to the result's clock, and send it if it is wanted."""
        if is_cover(self.source):
            return self.mux(packet)
        tick, kind = self.source.time_base, self.source.type
        if packet.pts is None:
            packet.pts = packet.dts
        if packet.pts is None:
            return self.send(packet) if kind == "audio" and not self.stretch.is_cut else None
        shift, end = self.stretch.shift(tick), packet.pts + (packet.duration or 0)
        if kind == "subtitle" and packet.pts < shift < end:
            packet.pts, packet.dts, packet.duration = shift, shift, end - shift
        earliest = shift - (0 if self.stretch.is_cut else _PRIMING_SECONDS / tick)
        if earliest <= packet.pts < self.stretch.stop / tick:
            packet.pts, packet.dts = packet.pts - shift, None if packet.dts is None else packet.dts - shift
            self.send(packet)
        return None

    def send(self, packet: Any) -> None:
        """A muxer fails on times that fall, so those are raised."""
        if packet.dts is not None or self.source.type != "video":
            packet.dts = self.rising(packet.pts if packet.dts is None else packet.dts, packet.duration or 0)
            packet.pts = max(packet.dts, packet.dts if packet.pts is None else packet.pts)
        self.mux(packet)

    def mux(self, packet: Any) -> None:
        packet.stream = self.stream
        self.output.mux(packet)

    def report(self, what: str, packet: Any) -> None:
        self.damage.add(what, float((packet.pts or 0) * packet.time_base) + self.stretch.zero)

    def finish(self) -> None:
        pass


class Attached(Copied):
    """Matroska keeps cover art as an attachment, which must be there before any packet."""

    def __init__(self, setting: Setting, stream: Any, *, content: bytes) -> None:
        self._content = content
        super().__init__(setting, stream)

    def add_stream(self) -> Any:
        kind = "png" if self.source.codec_context.name == "png" else "jpeg"
        name = self.source.metadata.get("filename", f"cover.{kind}")
        return self.output.add_attachment(name, f"image/{kind}", self._content)

    def take(self, packet: Any) -> None:
        pass
