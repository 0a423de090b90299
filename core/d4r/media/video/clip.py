"""What is known of a video from its header and first frame."""

import re
import struct
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import av
import av.logging

from d4r.media.video.formats import (
    BT601,
    BT709,
    FULL,
    LIMITED,
    RGB,
    SITINGS,
    UNKNOWN,
    Storage,
    Tags,
    storage_of,
)

_INTERLACED = (2, 3, 4, 5)
"""These are FFmpeg's numbers for interlaced field orders."""
_DEFAULT_RATE = Fraction(25)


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
    pixel_aspect: Fraction
    display_matrix: tuple[int, ...] | None
    mastering: tuple[Fraction, ...] | None
    """The x and y of red, green, blue and white, and then the least and most luminance in cd/m²."""
    light_levels: tuple[int, ...] | None
    """The levels are MaxCLL and MaxFALL."""
    is_interlaced: bool
    has_alpha: bool
    has_dynamic_hdr: bool

    @property
    def frame_ticks(self) -> int:
        return max(1, round(1 / (self.rate * self.tick)))

    @property
    def is_transposed(self) -> bool:
        return bool(self.display_matrix and abs(self.display_matrix[1]) > abs(self.display_matrix[0]))


def clip_of(stream: Any, frame: av.VideoFrame) -> Clip:
    name = frame.format.name
    storage = storage_of(name)
    matrix = frame.colorspace
    if storage.is_rgb:
        matrix = RGB
    elif matrix in (RGB, UNKNOWN):
        matrix = BT709 if frame.width >= 1280 or frame.height > 576 else BT601
    is_full = (
        frame.color_range == FULL
        or storage.is_rgb
        or (not frame.color_range and name.startswith(("yuvj", "gray")))
    )
    side = {kind.name: bytes(content) for kind, content in frame.side_data.items()}

    def unpacked(kind: str, layout: str) -> tuple[int, ...] | None:
        return struct.unpack_from(layout, side[kind]) if kind in side else None

    terms = unpacked("MASTERING_DISPLAY_METADATA", "20i") or ()
    mastering = tuple(Fraction(top, bottom or 1) for top, bottom in zip(terms[::2], terms[1::2], strict=True))
    return Clip(
        size=(frame.width, frame.height),
        storage=storage,
        tags=Tags(
            matrix, FULL if is_full else LIMITED, frame.color_primaries, frame.color_trc, _siting(frame)
        ),
        tick=_fraction(stream.time_base),
        rate=_fraction(stream.guessed_rate or stream.average_rate or _DEFAULT_RATE),
        pixel_aspect=_fraction(stream.sample_aspect_ratio or 1),
        display_matrix=unpacked("DISPLAYMATRIX", "9i"),
        mastering=mastering or None,
        light_levels=unpacked("CONTENT_LIGHT_LEVEL", "2I"),
        is_interlaced=frame.interlaced_frame or stream.codec_context.field_order in _INTERLACED,
        has_alpha=any(each.is_alpha for each in frame.format.components) and not frame.format.has_palette,
        has_dynamic_hdr=bool(side.keys() & {"DYNAMIC_HDR_PLUS", "DOVI_METADATA"}),
    )


def _fraction(number: Any) -> Fraction:
    return Fraction(number.numerator, number.denominator)


def graph_of(frame: av.VideoFrame, name: str, settings: str) -> Any:
    """Build a graph of one filter, for frames like this."""
    graph = av.filter.Graph()
    source = graph.add_buffer(
        width=frame.width, height=frame.height, format=frame.format, time_base=Fraction(1, 1000)
    )
    graph.link_nodes(source, graph.add(name, settings), graph.add("buffersink")).configure()
    return graph


def _siting(frame: av.VideoFrame) -> str:
    """PyAV has no attribute for where the chroma lies, so a filter is made to tell."""
    level = av.logging.get_level()
    av.logging.set_level(av.logging.INFO)
    av.logging.set_skip_repeated(False)
    try:
        with av.logging.Capture() as lines:
            graph = graph_of(frame, "showinfo", "checksum=0")
            graph.push(frame)
            graph.pull()
    finally:
        av.logging.set_level(level)
    found = re.search(r" cl:(\w+)", "".join(text for *_, text in lines))
    return found[1] if found and found[1] in SITINGS else "left"
