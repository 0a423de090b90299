"""Where a video's file is damaged or cut off. Places are in seconds on the source's clock."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import av

_APART = 1
"""Faults within so many seconds of each other count as one place."""
_MOST_NAMED = 8
_GAP = 1.5
"""A frame is missing if the next comes so many of its durations later."""
_SUSPECT_PACKETS = 3
"""A parser may put its mark on a neighbour of the packet that is incomplete."""
_UNFILLED_BYTES = 1024
_UNCOUNTED = 1 << 30
"""An AVI that was written to a pipe states so many frames."""
_TRANSPORT_PACKETS = (188, 192, 204)
_OGG_HEADER, TAIL_BYTES = 27, 1 << 16
"""An Ogg page has a header, whose last byte counts the lengths that follow, and is never longer than this."""


class Damage:
    def __init__(self) -> None:
        self.places: set[tuple[str, float]] = set()
        """Each is `picture`, `sound` or `end`, and a time."""

    def add(self, what: str, seconds: float) -> None:
        self.places.add((what, round(seconds, 1)))

    def described(self, origin: float, start: float, stop: float) -> str:
        """Name the places from `start` to before `stop`, on a clock that starts at `origin`."""
        within = sorted(each for each in self.places if start - 0.1 <= each[1] < stop)
        times = {what: [at - origin for kind, at in within if kind == what] for what, _ in within}
        end = min(times.pop("end", [math.inf]))
        parts = [
            f"its {what} is damaged at {_listed(before)}"
            for what, all_times in times.items()
            if (before := [each for each in all_times if each < end - _APART])
        ]
        return ", and ".join(parts + ([f"it is cut off at {_clock(end)}"] if end < math.inf else []))


def _clock(seconds: float) -> str:
    minutes, tenths = divmod(round(max(seconds, 0) * 10), 600)
    return (f"{minutes // 60}:{minutes % 60:02}" if minutes >= 60 else f"{minutes}") + f":{tenths / 10:04.1f}"


def _listed(times: list[float]) -> str:
    runs: list[list[float]] = []
    for time in times:
        if runs and time - runs[-1][1] <= _APART:
            runs[-1][1] = time
        else:
            runs.append([time, time])
    named = [_clock(first) + (f" to {_clock(last)}" if last - first > _APART else "") for first, last in runs]
    more = len(named) - _MOST_NAMED
    return ", ".join(named[:_MOST_NAMED]) + (f" and {more} more places" if more > 0 else "")


class Inspection:
    """Finds what a demuxer has passed over.

    Its complaint is no proof, since it also comes at a clean splice and after padding. So something must
    be missing as well.
    """

    def __init__(self, container: Any, film: Any, damage: Damage) -> None:
        self._container, self._film, self._damage = container, film, damage
        self._is_transport = container.format.name == "mpegts"
        self._interval = float(1 / (film.guessed_rate or 25))
        self._doubt = 0
        """So many more of the film's packets are looked at closely."""
        self._wants_key = False
        self._latest: float | None = None
        self._previous: dict[Any, int] = {}
        self._gaps = {False: -math.inf, True: math.inf}
        """The sound and the film last paused at these times."""
        self._film_end = self._reached = -math.inf
        self._count, self._position, self._size, self._is_partial = 0, 0, 0, False

    def complain(self) -> None:
        self._doubt = _SUSPECT_PACKETS + 1

    def inspected(self, packets: Iterable[Any]) -> Iterator[Any]:
        for packet in packets:
            self._is_partial = packet.is_corrupt
            if packet.pos is not None and packet.pos >= self._position:
                self._position, self._size = packet.pos, packet.size
            time = packet.dts if packet.pts is None else packet.pts
            end = -math.inf if time is None else float((time + (packet.duration or 0)) * packet.time_base)
            self._reached = max(self._reached, end)
            if packet.is_corrupt:
                self.complain()
                self._wants_key |= packet.stream is self._film and self._is_transport
            if self._is_transport and packet.dts is not None:
                self._compare_gaps(packet)
            if packet.stream is self._film:
                self._look_at(packet)
                self._count, self._film_end = self._count + 1, max(self._film_end, end)
            yield packet

    def _compare_gaps(self, packet: Any) -> None:
        """A loss may go unmarked. But picture and sound do not both pause, unless a key frame follows."""
        stream, duration = packet.stream, packet.duration or math.inf
        earlier, self._previous[stream] = self._previous.get(stream, math.inf), packet.dts
        is_film = stream is self._film
        if packet.dts - earlier > _GAP * duration and (
            stream.type == "audio" or (is_film and not packet.is_keyframe)
        ):
            self._gaps[is_film] = float(earlier * packet.time_base)
            if abs(self._gaps[True] - self._gaps[False]) < _APART:
                self._damage.add("picture", self._gaps[True])

    def _look_at(self, packet: Any) -> None:
        """A transport stream's counter also skips at a splice, but there a key frame follows."""
        time = None if packet.dts is None else float(packet.dts * packet.time_base)
        self._wants_key &= not packet.is_keyframe
        has_gap = (
            time is not None and self._latest is not None and time - self._latest > _GAP * self._interval
        )
        has_gap &= not (self._is_transport and packet.is_keyframe)
        if self._doubt and (has_gap or (self._wants_key and self._doubt == 1)):
            self._damage.add("picture", self._latest or time or 0)
            self._wants_key = False
        self._doubt, self._latest = max(0, self._doubt - 1), time
        self._interval = float((packet.duration or 0) * packet.time_base) or self._interval

    def finish(self, length: int | None, tail: bytes, *, has_read_all: bool) -> None:
        """Call it at the file's end, with its `length` in bytes and its last ones, as far as known."""
        container, film, rest = self._container, self._film, (length or 0) - self._position
        form, promised = container.format.name, (container.duration or math.inf) / av.time_base
        if self._is_transport:
            is_cut = bool(length) and all(rest % each not in (0, 188) for each in _TRANSPORT_PACKETS)
        elif form == "ogg":
            page = tail[tail.rfind(b"OggS") :].ljust(_OGG_HEADER)
            segments = page[_OGG_HEADER : _OGG_HEADER + page[_OGG_HEADER - 1]]
            is_cut = b"OggS" in tail and len(page) < _OGG_HEADER + page[_OGG_HEADER - 1] + sum(segments)
        elif form == "yuv4mpegpipe":
            is_cut = rest > self._size + len(b"FRAME\n")
        elif "mp4" in form and has_read_all:
            is_cut = self._count < len(film.index_entries)
        elif form == "avi":
            is_short = film.frames * film.time_base > self._film_end + _GAP * self._interval
            is_cut = is_short and film.frames < _UNCOUNTED
        else:
            is_cut = bool(self._doubt) and self._reached < promised - self._interval / 2
        # A download may be given its full size in advance.
        is_unfilled = form in ("mpegts", "ogg") and tail.endswith(bytes(_UNFILLED_BYTES))
        if is_cut or is_unfilled or self._is_partial:
            self._damage.add("end", max(self._film_end, self._latest or 0))
