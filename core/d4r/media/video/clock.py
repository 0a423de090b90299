"""Makes one unbroken clock of a recording's times, which may jump where it was spliced."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from math import inf
from typing import Any

_AHEAD = 10
"""A track's time leaps further than so many seconds only at a splice, and tracks lie no further apart."""
_BACK_IN_A_BROADCAST, _BACK_IN_A_FILE = 0.1, 1
_SEAMLESS = 0.05
_HELD_SECONDS, _HELD_PACKETS = 2, 2000
"""After one track has jumped, the others are awaited for so long."""


class Rising:
    """Makes a track's times rise by at least `step`, and fills in those that are missing."""

    def __init__(self, step: int = 1) -> None:
        self._step, self._least, self._next = step, -inf, 0

    def __call__(self, time: int | None, duration: int) -> int:
        time = int(max(self._next if time is None else time, self._least))
        self._least, self._next = time + self._step, time + duration
        return time


@dataclass
class _Track:
    """Times are in seconds. `latest` and `following` are on the source's clock, the ends on the result's."""

    offset: float
    latest: float
    following: float
    shown_until: float = -inf
    decoded_until: float = -inf


def _seconds(packet: Any) -> tuple[float, float, float]:
    """Return when it is decoded, when it is shown, and for how long."""
    tick, decoded = float(packet.time_base), packet.dts if packet.dts is not None else packet.pts
    return (
        decoded * tick,
        (decoded if packet.pts is None else packet.pts) * tick,
        (packet.duration or 0) * tick,
    )


def _is_timed(packet: Any) -> bool:
    has_time = packet.dts is not None or (packet.pts is not None and packet.stream.type != "video")
    return has_time and not packet.is_discard


class Clock:
    """After a splice all tracks move by the same amount, which is the least that lets none overlap itself.

    Only the `leaders`, by their streams' numbers, decide that amount. So the film's times do not depend on
    whether the tracks that start late were looked for.
    """

    def __init__(self, leaders: Collection[int], *, is_broadcast: bool) -> None:
        self._leaders = leaders
        self._back = _BACK_IN_A_BROADCAST if is_broadcast else _BACK_IN_A_FILE
        self._ahead = _AHEAD if is_broadcast else inf
        self._tracks: dict[int, _Track] = {}
        self._offset, self._now = 0.0, -inf
        self._held: list[tuple[Any, bool]] = []
        """Each packet since a jump, and whether it belongs after the splice."""
        self._crossed: dict[int, float] = {}
        """The first time after the splice, of each leader that has reached it."""
        self.has_jumped = False

    def mended(self, packets: Iterable[Any]) -> Iterator[Any]:
        for packet in packets:
            yield from self._take(packet)
        yield from self._release()

    def _take(self, packet: Any) -> Iterator[Any]:
        index = packet.stream.index
        track, is_after = self._tracks.get(index), index in self._crossed
        if _is_timed(packet):
            time, _, duration = _seconds(packet)
            if self._is_in_step(index) or is_after:
                assert track
                # A long pause is no jump if the frames before it were to be shown for that long.
                reach = (
                    track.following if is_after else max(track.following, track.shown_until - track.offset)
                )
                if not track.latest - self._back <= time <= reach + self._ahead:
                    if is_after:
                        yield from self._release()
                    self._crossed[index], is_after = time, True
            elif not track or abs(time - track.following) > _SEAMLESS:
                is_after = bool(self._crossed)
                track = self._tracks.setdefault(index, _Track(self._offset, time, time))
                track.offset = self._offset
            track.latest, track.following = time, time + duration
        if not self._crossed:
            yield self._moved(packet)
            return
        self._held.append((packet, is_after))
        waited = max(self._tracks[at].latest - first for at, first in self._crossed.items())
        have_all_crossed = all(at in self._crossed for at in self._tracks if self._is_in_step(at))
        if have_all_crossed or waited > _HELD_SECONDS or len(self._held) > _HELD_PACKETS:
            yield from self._release()

    def _is_in_step(self, index: int) -> bool:
        """A leader that was silent across a splice, or for long, follows the others when it comes back."""
        track = self._tracks.get(index)
        if not track or index not in self._leaders:
            return False
        return track.offset == self._offset and track.decoded_until >= self._now - _AHEAD

    def _release(self) -> Iterator[Any]:
        held, crossed, self._held, self._crossed = self._held, self._crossed, [], {}
        if not crossed:
            return
        before = [self._moved(packet) for packet, is_after in held if not is_after]
        after = [packet for packet, is_after in held if is_after]
        flowing = {each.stream.index for each, is_after in held[len(held) // 2 :] if not is_after}
        goes_on = bool(flowing & {*self._leaders} - crossed.keys())
        # While another track goes on unbroken, a small step is a flaw in this one's times, and no splice.
        if not (
            goes_on and all(abs(first + self._offset - self._now) < _AHEAD for first in crossed.values())
        ):
            self._offset = max(self._least_offset(each) for each in after if each.stream.index in crossed)
            self.has_jumped = True
        for packet in after:
            if track := self._tracks.get(packet.stream.index):
                track.offset = self._offset
        yield from before
        yield from map(self._moved, after)

    def _least_offset(self, packet: Any) -> float:
        if not _is_timed(packet):
            return -inf
        (decoded, shown, _), track = _seconds(packet), self._tracks[packet.stream.index]
        return max(track.decoded_until - decoded, track.shown_until - shown)

    def _moved(self, packet: Any) -> Any:
        track = self._tracks.get(packet.stream.index)
        if offset := track.offset if track else self._offset:
            ticks = round(offset / packet.time_base)
            packet.pts, packet.dts = (
                each if each is None else each + ticks for each in (packet.pts, packet.dts)
            )
        if track and _is_timed(packet):
            decoded, shown, duration = _seconds(packet)
            track.decoded_until = decoded + duration
            track.shown_until = max(track.shown_until, shown + duration)
            if packet.stream.index in self._leaders:
                self._now = max(self._now, decoded)
        return packet
