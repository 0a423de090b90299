"""Writes YUV4MPEG2: a line of text, and then each frame's planes as they lie in memory."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from d4r.errors import InputError
from d4r.media.video.clip import Clip, Timed
from d4r.media.video.formats import FULL, Storage, arrays_of

_SITINGS = {"left": "mpeg2", "center": "jpeg", "topleft": "paldv"}
_FORMATS = [Storage(bits, steps).name for steps in ((2, 2), (1, 2), (1, 1)) for bits in (8, 10, 12, 16)]
_WITH_ALPHA = "yuva444p"
_MOST_AHEAD = 2
"""Frames that come faster than the rate are dropped only once the result would lag by so many."""


def pixel_format(source: Storage, wanted: str | None) -> str:
    if wanted and wanted not in (*_FORMATS, _WITH_ALPHA):
        raise InputError(f"Y4M cannot take the pixel format {wanted!r:.40}; try yuv420p or yuv444p16le")
    nearest = Storage(
        source.bits, (2, 2) if source.is_grey else source.steps, has_alpha=source.has_alpha
    ).name
    return wanted or (nearest if nearest == _WITH_ALPHA else nearest.replace("yuva", "yuv"))


def _header(clip: Clip) -> bytes:
    storage, (width, height) = clip.storage, clip.size
    colour = "444alpha" if storage.has_alpha else storage.name[3:].removesuffix("le").removesuffix("p")
    siting = _SITINGS.get(clip.tags.siting, "mpeg2") if colour == "420" else ""
    rate, aspect = (f"{each.numerator}:{each.denominator}" for each in (clip.rate, clip.pixel_aspect))
    levels = "FULL" if clip.tags.range == FULL else "LIMITED"
    return (
        f"YUV4MPEG2 W{width} H{height} F{rate} Ip A{aspect} C{colour}{siting} XCOLORRANGE={levels}\n".encode()
    )


def _steady(frames: Iterable[Timed], clip: Clip) -> Iterator[Timed]:
    """The format has one rate and no times. So a frame is repeated across a gap, or sound would drift."""
    count, first, previous = 0, 0, None
    for each in frames:
        first = first if previous else each.time
        due = (each.time - first) * clip.tick * clip.rate
        while previous and count + 0.75 <= due:
            count += 1
            yield previous
        if count <= due + _MOST_AHEAD:
            count += 1
            yield each
        previous = each


def write_y4m(file: Path | BinaryIO, clip: Clip, frames: Iterable[Timed]) -> None:
    if isinstance(file, Path):
        with file.open("wb") as opened:
            return write_y4m(opened, clip, frames)
    header = _header(clip)
    for each in _steady(frames, clip):
        file.write(header + b"FRAME\n")
        header = b""
        for plane in arrays_of(each.frame):
            file.write(plane.data)
    return None
