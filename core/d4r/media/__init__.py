"""Pictures, video and rendered frames in files. The libraries behind them are imported only when used."""

import re
from typing import Literal, NamedTuple

FrameFormat = Literal["exr", "png", "rgb10a2"]
"""The file format of a sequence's results, which is also their suffix."""

PICTURE_SUFFIXES = frozenset(
    f".{each}"
    for each in "png jpg jpeg jpe jfif webp tif tiff exr jxl bmp gif tga hdr dpx jp2 ppm pgm pnm pfm".split()  # noqa: SIM905
)
VIDEO_SUFFIXES = frozenset(
    f".{each}"
    for each in "mp4 m4v mov mkv webm avi wmv flv mpg mpeg vob ts mts m2ts ogv 3gp mxf y4m nut".split()  # noqa: SIM905
)
CONTAINERS = {".mp4": "mp4", ".m4v": "mp4", ".mov": "mov", ".mkv": "matroska", ".webm": "webm", ".nut": "nut"}
"""The containers that can be written, with FFmpeg's names."""

SIGNATURE_BYTES = 12
_PICTURE_SIGNATURE = re.compile(
    rb"\x89PNG|\xff\xd8\xff|RIFF....WEBP|II[*+]\0|MM\0[*+]|v/1\x01|"
    rb"\xff\x0a|\0\0\0\x0c(JXL |jP  )|GIF8|BM|P[1-7fF]\s",
    re.DOTALL,
)


class Encoding(NamedTuple):
    """The user's settings for the video encoder."""

    codec: str | None = None
    crf: float | None = None
    pixel_format: str | None = None
    options: tuple[tuple[str, str], ...] = ()


def starts_a_picture(head: bytes) -> bool:
    return bool(_PICTURE_SIGNATURE.match(head))
