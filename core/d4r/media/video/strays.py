"""Mends a wild time among a track's packets, which would otherwise pass for a pause or for two splices."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any

_LEAP, _CLOSE = 0.5, 0.2
"""A step of more seconds than the first is looked into. Two leaps undo each other to within the second."""
_OWN_PACKETS, _ALL_PACKETS = 48, 2000
"""So many are read ahead. A broadcast gives one time to a run of sound packets, so they stray together."""
_MOST_REORDERED = 16
_LONGEST_FIRST_PAUSE = 3600


def without_strays(packets: Iterable[Any], *, is_broadcast: bool) -> Iterator[Any]:
    """A None among the packets keeps its place. Only in a broadcast is a track's first time doubted."""
    source, ahead, due = iter(packets), deque[Any](), dict[int, int]()
    shown = defaultdict[int, deque[int | None]](lambda: deque(maxlen=_MOST_REORDERED))

    def following(stream: Any) -> list[Any]:
        own = [each for each in ahead if _is_timed(each) and each.stream is stream]
        while (
            len(own) < _OWN_PACKETS and len(ahead) < _ALL_PACKETS and (each := next(source, ...)) is not ...
        ):
            ahead.append(each)
            own += [each] * (_is_timed(each) and each.stream is stream)
        return own

    while (packet := ahead.popleft() if ahead else next(source, ...)) is not ...:
        if _is_timed(packet):
            stream, tick = packet.stream, float(packet.time_base)
            leap = packet.dts - due[stream.index] if stream.index in due else None
            if is_broadcast if leap is None else abs(leap) * tick > _LEAP:
                _bring_back([packet, *following(stream)], leap, tick)
            is_early = packet.pts is not None and (packet.pts - packet.dts) * tick > _LEAP
            if is_early and _is_never_reached(packet, later := following(stream), tick):
                packet.pts = _vacancy(packet, [*shown[stream.index], *(each.pts for each in later)])
            due[stream.index] = _end(packet)
            shown[stream.index].append(packet.pts)
        yield packet


def _is_timed(packet: Any) -> bool:
    return packet is not None and packet.dts is not None and packet.stream.type in ("audio", "video")


def _end(packet: Any) -> int:
    return int(packet.dts + (packet.duration or 0))


def _bring_back(run: Sequence[Any], leap: int | None, tick: float) -> None:
    """The first of the run has leapt by so many ticks, and strays if the next leap undoes that.

    A track's first has no leap. It strays if a lone one comes at once, and cannot be a pause.
    """
    steps = enumerate((later.dts - _end(earlier) for earlier, later in pairwise(run)), 1)
    if not (leaps := [(count, step) for count, step in steps if abs(step) * tick > _LEAP]):
        return
    count, back = leaps[0]
    if leap is None:
        is_brief = (run[count - 1].dts - run[0].dts) * tick < _CLOSE
        strays, shift = is_brief and not leaps[1:] and not 0 < back * tick < _LONGEST_FIRST_PAUSE, back
    else:
        strays, shift = abs(leap + back) * tick < _CLOSE, (back - leap) // 2
    for each in run[:count] if strays else ():
        each.dts += shift
        each.pts = None if each.pts is None else max(each.dts, each.pts + shift)


def _is_never_reached(packet: Any, later: Sequence[Any], tick: float) -> bool:
    """A frame may be stored before others that are shown first, but only before a few."""
    near = later[: _MOST_REORDERED + 1]
    return len(near) > _MOST_REORDERED and all(
        packet.dts <= each.dts and max(each.dts, each.pts or 0) < packet.pts - _LEAP / tick for each in near
    )


def _vacancy(packet: Any, taken: Iterable[int | None]) -> int | None:
    """Return the first time, once the packet is decoded, at which its neighbours leave room for a frame."""
    for earlier, later in pairwise(sorted(each for each in taken if each is not None)):
        if later > packet.dts and later - earlier > 1.5 * (packet.duration or later - earlier):
            return (earlier + later) // 2
    return None
