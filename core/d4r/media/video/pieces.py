"""Cuts a video into pieces that are encoded apart, so that work can be resumed and shared.

The cuts depend only on the source and the result's size. So the frames do not depend on who encodes a piece.
"""

import math
from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import msgpack
import numpy as np

from d4r.errors import InputError
from d4r.files import replacing
from d4r.media.video.encoding import Coded
from d4r.media.video.source import Rising, Source

_FEWEST, _USUAL = 24, 900
_PIXELS_FOR_EACH_FRAME = 4000
"""Starting an encoder afresh costs more for larger frames, so they get longer pieces."""
_LOOKAHEAD_SECONDS = 5


class Piece(NamedTuple):
    """The frames from `start` to before `stop`."""

    start: float
    stop: float
    number: int
    """The number of the piece's first frame in the whole video."""
    frames: int | None
    can_seek: bool = False
    """True if decoding may start just before the piece."""


def cut_into_pieces(source: Source, start: float, stop: float, pixels: int) -> list[Piece]:
    """Cut at key frames, where there are any near. This reads the packets and decodes none."""
    clip, times, keys = source.clip, array("q"), array("q")
    rising, is_regular, count = Rising(float(clip.tick)), True, 0
    for packet in source.packets():
        if packet.stream is not source.stream:
            continue
        decoded_at = rising(packet.dts, clip.frame_ticks)
        count += not packet.is_corrupt
        is_regular &= packet.pts is not None and not rising.has_jumped
        time = packet.pts if is_regular else decoded_at
        if time > stop + _LOOKAHEAD_SECONDS / clip.tick:
            break
        if not packet.is_discard:
            times.append(time)
            keys.extend([time] if packet.is_keyframe else [])
    else:
        is_cut_off = "mp4" in source.container.format.name and count < len(source.stream.index_entries)
        if is_cut_off and stop > max(times, default=0):
            raise InputError(
                f"cannot read {source.name}: it is cut off after {count} frames; --end can stop before"
            )
    ordered = np.sort(times)
    is_regular &= bool(np.diff(ordered).all())
    first, end = np.searchsorted(ordered, (start, stop)).tolist()
    if first == end:
        raise InputError(f"{source.name} has no frames between --start and --end")
    key_numbers = np.searchsorted(ordered, np.sort(keys))
    least = min(max(pixels // _PIXELS_FOR_EACH_FRAME, _FEWEST), _USUAL)
    cuts = [first]
    while end - cuts[-1] >= 2 * least:
        later = key_numbers[np.searchsorted(key_numbers, cuts[-1] + least) :]
        cuts.append(min(*later[:1].tolist(), cuts[-1] + 2 * least, end))
    cuts = [each for each in cuts if each < end]
    edges = [start, *ordered[cuts[1:]].tolist(), stop]
    return [
        Piece(edges[at], edges[at + 1], number, following - number, is_regular and edges[at] > -math.inf)
        for at, (number, following) in enumerate(zip(cuts, [*cuts[1:], end], strict=True))
    ]


def write_piece(path: Path, packets: Iterable[Coded]) -> None:
    with replacing(path, purpose="a piece of the video") as temporary, temporary.open("wb") as file:
        for packet in packets:
            file.write(msgpack.packb(packet))


def read_piece(path: Path) -> Iterator[Coded]:
    with path.open("rb") as file:
        yield from (Coded(*each) for each in msgpack.Unpacker(file, max_buffer_size=0))
