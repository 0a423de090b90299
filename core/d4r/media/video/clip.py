"""What a video's frames are like. That may change part-way, so each frame comes with its own."""

import re
import struct
from collections.abc import Callable
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, NamedTuple

import av
from numpy.typing import NDArray

from d4r.graph.conversions import COSITED
from d4r.media.video.filters import Filters, shown
from d4r.media.video.formats import (
    FULL,
    LIMITED,
    RGB,
    UNKNOWN,
    Storage,
    Tags,
    storage_of,
    usual_matrix,
)

DEFAULT_RATE = Fraction(25)
_FEWEST_TICKS = 16
"""A frame has at least so many, so that its fields and telecined film can be timed."""
_SLACK = 128
"""FFmpeg's vector code may read a little past the last row."""
_ICC_PROFILE = 15
"""This is FFmpeg's number for such side data."""
_UNKEPT = {
    "DYNAMIC_HDR_PLUS": "HDR10+ metadata",
    "DOVI_METADATA": "Dolby Vision metadata",
    "A53_CC": "closed captions",
}


@dataclass(frozen=True)
class Clip:
    size: tuple[int, int]
    """The size as stored, before any rotation."""
    storage: Storage
    tags: Tags
    """A matrix or range that the file leaves open is filled in as players do."""
    tick: Fraction
    """The length of a tick, in seconds."""
    rate: Fraction
    pixel_aspect: Fraction = Fraction(1)
    display_matrix: tuple[int, ...] | None = None
    mastering: tuple[Fraction, ...] | None = None
    """The x and y of red, green, blue and white, and then the least and most luminance in cd/m²."""
    light_levels: tuple[int, ...] | None = None
    """The levels are MaxCLL and MaxFALL."""
    unkept: tuple[str, ...] = ()
    """These name what the frames carry that no result can be given."""

    @property
    def frame_ticks(self) -> int:
        return max(1, round(1 / (self.rate * self.tick)))

    @property
    def is_transposed(self) -> bool:
        return bool(self.display_matrix and abs(self.display_matrix[1]) > abs(self.display_matrix[0]))

    @property
    def shape(self) -> Fraction:
        """This is its width over its height on a screen, before any rotation."""
        return self.pixel_aspect * Fraction(*self.size)


def new_frame(clip: Clip, allocate: Callable[..., NDArray[Any]]) -> av.VideoFrame:
    """Return an empty frame on arrays from `allocate(shape, dtype)`."""
    (width, height), storage = clip.size, clip.storage
    chroma = (height // storage.steps[0], width // storage.steps[1])
    shapes = [(height, width), chroma, chroma, *[(height, width)] * storage.has_alpha]
    dtype = "uint8" if storage.bits == 8 else "uint16"
    planes = [
        allocate(down * across + _SLACK, dtype)[:-_SLACK].reshape(down, across) for down, across in shapes
    ]
    frame = av.VideoFrame.from_dlpack(planes, storage.name)
    frame.colorspace, frame.color_range, frame.color_primaries, frame.color_trc, _ = clip.tags
    return frame


class Timed(NamedTuple):
    frame: av.VideoFrame
    time: int
    duration: int
    clip: Clip


def fraction(number: Any) -> Fraction:
    return Fraction(number.numerator, number.denominator)


def tick_of(unit: Fraction, rate: Fraction) -> Fraction:
    """Return a tick that divides a stream's own `unit`."""
    return unit if unit * rate * _FEWEST_TICKS <= 1 else unit / 4


class Describer:
    """Follows a stream's frames. It looks closely only at those that differ from the one before."""

    def __init__(self, film: Any) -> None:
        self._rate = fraction(film.guessed_rate or film.average_rate or DEFAULT_RATE)
        self._tick = tick_of(fraction(film.time_base), self._rate)
        stated, coded = (fraction(each.sample_aspect_ratio or 1) for each in (film, film.codec_context))
        self._stated_aspect, self._overrides = stated, stated != coded
        self._look: tuple[object, ...] = ()
        self._aspect: Fraction | None = None
        self._clip: Clip

    def __call__(self, frame: av.VideoFrame, decoder: Any) -> Clip:
        look = (frame.width, frame.height, frame.format.name, frame.colorspace, frame.color_range)
        is_reshaped = frame.key_frame and (decoder.sample_aspect_ratio or None) != self._aspect
        if look != self._look or is_reshaped:
            self._look, self._clip = look, self._described(frame)
        return self._clip

    def _described(self, frame: av.VideoFrame) -> Clip:
        name, said = frame.format.name, shown(frame)
        storage, matrix = storage_of(name), frame.colorspace
        if storage.is_rgb:
            matrix = RGB
        elif matrix in (RGB, UNKNOWN):
            matrix = usual_matrix((frame.width, frame.height))
        is_full = (
            frame.color_range == FULL
            or storage.is_rgb
            or (not frame.color_range and name.startswith(("yuvj", "gray", "ya")))
        )
        siting, aspect = re.search(r" cl:(\w+)", said), re.search(r" sar:([1-9]\d*/[1-9]\d*)", said)
        self._aspect = Fraction(aspect[1]) if aspect else None
        tags = Tags(
            matrix,
            FULL if is_full else LIMITED,
            frame.color_primaries,
            frame.color_trc,
            siting[1] if siting and siting[1] in COSITED else "left",
        )
        own_aspect = self._stated_aspect if self._overrides or not self._aspect else self._aspect
        clip = Clip((frame.width, frame.height), storage, tags, self._tick, self._rate, own_aspect)
        return with_side_data(clip, frame)


def with_side_data(clip: Clip, frame: av.VideoFrame) -> Clip:
    """PyAV frees a colour profile's name twice if it is shown one, so that is taken off first."""
    (plain,) = Filters(frame, f"sidedata=mode=delete:type={_ICC_PROFILE}")(frame)
    side = {kind.name: bytes(content) for kind, content in plain.side_data.items()}

    def unpacked(kind: str, layout: str) -> tuple[int, ...] | None:
        return struct.unpack_from(layout, side[kind]) if kind in side else None

    terms = unpacked("MASTERING_DISPLAY_METADATA", "20i") or ()
    mastering = tuple(Fraction(top, bottom or 1) for top, bottom in zip(terms[::2], terms[1::2], strict=True))
    return replace(
        clip,
        display_matrix=unpacked("DISPLAYMATRIX", "9i"),
        mastering=mastering or None,
        light_levels=unpacked("CONTENT_LIGHT_LEVEL", "2I"),
        unkept=tuple(name for kind, name in _UNKEPT.items() if kind in side),
    )
