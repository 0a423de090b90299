"""FFmpeg's pixel formats and colour tags, as the planes that the engine takes."""

from functools import cache
from typing import Any, NamedTuple, cast

import av
import numpy as np
from numpy.typing import NDArray

from d4r.graph.conversions import COSITED, SHARES, Layout, Yuv

RGB, BT709, UNKNOWN, BT601 = 0, 1, 2, 6
LIMITED, FULL = 1, 2
"""Codes of H.273 for matrices, and FFmpeg's for ranges."""

_LAYOUT_NAMES = {(1, 1): "444", (1, 2): "422", (2, 2): "420"}


class Tags(NamedTuple):
    matrix: int
    range: int
    primaries: int
    transfer: int
    siting: str


class Storage(NamedTuple):
    """The planar form of a pixel format."""

    bits: int
    steps: tuple[int, int]
    is_rgb: bool = False
    has_alpha: bool = False
    is_grey: bool = False

    @property
    def name(self) -> str:
        alpha = "a" * self.has_alpha
        stem = f"gbr{alpha}p" if self.is_rgb else f"yuv{alpha}{_LAYOUT_NAMES[self.steps]}p"
        return stem if self.bits == 8 else f"{stem}{self.bits}le"

    def yuv(self, tags: Tags) -> Yuv:
        if self.is_rgb:
            return Yuv(None, self.bits, full_range=True)
        chroma = Layout(self.steps, COSITED[tags.siting])
        return Yuv(SHARES.get(tags.matrix, SHARES[BT709]), self.bits, tags.range == FULL, chroma)


@cache
def storage_of(name: str) -> Storage:
    form = av.VideoFormat(name)
    deepest = max((each.bits for each in form.components), default=8)
    bits = next((each for each in (8, 10, 12) if deepest <= each), 16)
    has_alpha = form.has_palette or len(form.components) in (2, 4)
    if form.is_rgb or form.has_palette:
        return Storage(bits, (1, 1), True, has_alpha)
    down, across = (1 + (length < 16) for length in (form.chroma_height(16), form.chroma_width(16)))
    return Storage(bits, (down, across) if across > 1 else (1, 1), False, has_alpha, len(form.components) < 3)


def usual_matrix(size: tuple[int, int]) -> int:
    """Players take a video that names no matrix to have this one."""
    return BT709 if size[0] >= 1280 or size[1] > 576 else BT601


def repacked(frame: av.VideoFrame, name: str) -> av.VideoFrame:
    """In another pixel format, with its range kept."""
    if frame.format.name == name:
        return frame
    is_full = frame.color_range == FULL or frame.format.name.startswith("yuvj")
    ranges = FULL if is_full else LIMITED
    return frame.reformat(format=name, src_color_range=ranges, dst_color_range=ranges)


def planar(frame: av.VideoFrame) -> av.VideoFrame:
    """Return it in its format's planar form, or as one plane of grey."""
    name = frame.format.name
    wanted = storage_of(name).name
    return (
        frame
        if wanted in (name.replace("yuvj", "yuv"), name.replace("gray", "yuv444p"))
        else repacked(frame, wanted)
    )


def arrays_of(frame: av.VideoFrame) -> list[NDArray[Any]]:
    """Return a planar frame's own memory, in FFmpeg's order."""
    dtype = np.dtype(np.uint8 if storage_of(frame.format.name).bits == 8 else np.uint16)
    return [
        np.frombuffer(cast(bytes, plane), dtype).reshape(plane.height, -1)[
            :: np.sign(plane.line_size), : plane.width
        ]
        for plane in frame.planes
    ]


def planes_of(frame: av.VideoFrame) -> list[NDArray[Any]]:
    """Return Y, Cb and Cr or R, G and B, and then any alpha. A planar frame gives its own memory."""
    storage, planes = storage_of(frame.format.name), arrays_of(planar(frame))
    if len(planes) == 1:
        return (
            planes + [np.broadcast_to(np.array(1 << storage.bits - 1, planes[0].dtype), planes[0].shape)] * 2
        )
    return [planes[2], *planes[:2], *planes[3:]] if storage.is_rgb else planes


def is_opaque(frame: av.VideoFrame) -> bool:
    """Conversion may leave white a few codes short in the deeper formats."""
    storage = storage_of(frame.format.name)
    return not storage.has_alpha or planes_of(frame)[3].min() >= 255 << storage.bits - 8
