"""FFmpeg's pixel formats and colour tags, as the planes that the engine takes."""

from functools import cache
from typing import Any, NamedTuple, cast

import av
import numpy as np
from numpy.typing import NDArray

from d4r.graph.conversions import Layout, Yuv

RGB, BT709, UNKNOWN, BT601 = 0, 1, 2, 6
LIMITED, FULL = 1, 2
"""Codes of H.273 for matrices, and FFmpeg's for ranges."""

SHARES = {
    BT709: (0.2126, 0.0722),
    4: (0.30, 0.11),
    5: (0.299, 0.114),
    BT601: (0.299, 0.114),
    7: (0.212, 0.087),
    9: (0.2627, 0.0593),
}
_COSITED = {"left": (False, True), "center": (False, False), "topleft": (True, True), "top": (True, False)}
SITINGS = tuple(_COSITED)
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

    @property
    def name(self) -> str:
        stem = "gbrp" if self.is_rgb else f"yuv{_LAYOUT_NAMES[self.steps]}p"
        return stem if self.bits == 8 else f"{stem}{self.bits}le"

    def yuv(self, tags: Tags) -> Yuv:
        if self.is_rgb:
            return Yuv(None, self.bits, full_range=True)
        chroma = Layout(self.steps, _COSITED[tags.siting])
        return Yuv(SHARES.get(tags.matrix, SHARES[BT709]), self.bits, tags.range == FULL, chroma)


@cache
def storage_of(name: str) -> Storage:
    form = av.VideoFormat(name)
    deepest = max((each.bits for each in form.components), default=8)
    bits = next((each for each in (8, 10, 12) if deepest <= each), 16)
    if form.is_rgb or form.has_palette:
        return Storage(bits, (1, 1), is_rgb=True)
    down, across = (1 + (length < 16) for length in (form.chroma_height(16), form.chroma_width(16)))
    return Storage(bits, (down, across) if across > 1 else (1, 1))


def repacked(frame: av.VideoFrame, name: str) -> av.VideoFrame:
    """In another pixel format, with its range kept."""
    if frame.format.name == name:
        return frame
    is_full = frame.color_range == FULL or frame.format.name.startswith("yuvj")
    ranges = FULL if is_full else LIMITED
    return frame.reformat(format=name, src_color_range=ranges, dst_color_range=ranges)


def planes_of(frame: av.VideoFrame) -> list[NDArray[Any]]:
    """In the format's planar form. They are the frame's own memory where it already has that."""
    name = frame.format.name
    storage = storage_of(name)
    dtype = np.dtype(np.uint8 if storage.bits == 8 else np.uint16)
    is_grey = name.replace("gray", "yuv444p") == storage.name != name
    if not is_grey and name.replace("yuvj", "yuv").replace("yuva", "yuv") != storage.name:
        frame = repacked(frame, storage.name)
    planes: list[NDArray[Any]] = [
        np.frombuffer(cast(bytes, plane), dtype).reshape(plane.height, -1)[
            :: np.sign(plane.line_size), : plane.width
        ]
        for plane in frame.planes[:3]
    ]
    if is_grey:
        return planes + [np.broadcast_to(np.array(1 << storage.bits - 1, dtype), planes[0].shape)] * 2
    return [planes[2], *planes[:2]] if storage.is_rgb else planes
