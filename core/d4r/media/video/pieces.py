"""Cuts a video into pieces that are encoded apart, so that work can be resumed and shared.

The cuts depend only on the source and the result's size. So the frames do not depend on who encodes a piece.
"""

import hashlib
import math
from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import msgpack
import numpy as np

from d4r.errors import Error
from d4r.files import replacing
from d4r.media.video.damage import Damage
from d4r.media.video.encoding import Coded
from d4r.media.video.fields import LEAD_IN_FRAMES, LEAD_IN_SECONDS
from d4r.media.video.survey import Survey

_FEWEST, _USUAL = 24, 900
_PIXELS_FOR_EACH_FRAME = 4000
"""Starting an encoder afresh costs more for larger frames, so they get longer pieces."""
_CHUNK = 1 << 20


class Piece(NamedTuple):
    """The frames from `start` to before `stop`."""

    start: float
    stop: float
    number: int = 0
    """The number of the piece's first frame, in a result of the whole source."""
    frames: int | None = None
    """It gives about so many frames."""
    key: int | None = None
    """Decoding may start at the packet with this time."""
    may_seek: bool = False
    """If this is set, the file knows that packet by the same time."""


def cut_into_pieces(survey: Survey, start: float, stop: float, pixels: int) -> list[Piece]:
    """Cut at key frames, where there are any near."""
    ordered, key_times = np.sort(survey.times), np.sort(np.array([*survey.keys], np.int64))
    first, end = np.searchsorted(ordered, (start, stop)).tolist()
    key_numbers = np.searchsorted(ordered, key_times)
    least = min(max(pixels // _PIXELS_FOR_EACH_FRAME, _FEWEST), _USUAL)
    cuts = [first]
    while end - cuts[-1] >= 2 * least:
        later = key_numbers[np.searchsorted(key_numbers, cuts[-1] + least) :]
        cuts.append(min(*later[:1].tolist(), cuts[-1] + 2 * least, end))
    cuts = [each for each in cuts if each < end]
    edges = [start, *ordered[cuts[1:]].tolist(), stop]

    def piece(at: int, number: int, following: int) -> Piece:
        lead_in = (
            np.searchsorted(ordered, edges[at] - float(LEAD_IN_SECONDS / survey.clip.tick)) - LEAD_IN_FRAMES
        )
        earlier = key_times[: np.searchsorted(key_numbers, lead_in, "right")]
        key = survey.keys[int(earlier[-1])] if earlier[1:].size else None
        begun, ended = (math.ceil(each * survey.growth) for each in (number, following))
        return Piece(edges[at], edges[at + 1], begun, ended - begun, key, survey.is_steady)

    return [piece(at, *span) for at, span in enumerate(pairwise([*cuts, end]))]


def write_piece(path: Path, packets: Iterable[Coded], damage: Damage) -> None:
    """The packets are followed by the damage that was known at their end, and by a digest of it all."""
    digest = _digest_for(path)
    with replacing(path, purpose="a piece of the video") as temporary, temporary.open("wb") as file:

        def write(record: object) -> None:
            file.write(content := msgpack.packb(record))
            digest.update(content)

        for packet in packets:
            write(packet)
        write({"damage": [*damage.places.copy()]})
        file.write(digest.digest())


def _digest_for(path: Path) -> "hashlib._Hash":
    """With the name in it, a piece is not taken for another."""
    return hashlib.sha256(path.name.encode())


def is_whole(path: Path) -> bool:
    digest = _digest_for(path)
    try:
        with path.open("rb") as file:
            for left in range(path.stat().st_size - digest.digest_size, 0, -_CHUNK):
                digest.update(file.read(min(left, _CHUNK)))
            return file.read() == digest.digest()
    except OSError:
        return False


def read_piece(path: Path, damage: Damage) -> Iterator[Coded]:
    """Yield its packets, and add what it knows to `damage`."""
    if not is_whole(path):
        raise Error(f"{path} was changed or removed during the run; the same command makes it again")
    with path.open("rb") as file:
        for record in msgpack.Unpacker(file, max_buffer_size=0):
            if isinstance(record, dict):
                damage.places.update(map(tuple, record["damage"]))
                return
            yield Coded(*record)
