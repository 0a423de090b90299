"""Pictures, video and rendered frames in files. The libraries behind them are imported only when used."""

import re
from typing import Literal, NamedTuple

FrameFormat = Literal["exr", "png", "rgb10a2"]
"""The file format of a sequence's results, which is also their suffix."""

PICTURE_SUFFIXES = frozenset(
    f".{each}"
    for each in (  # noqa: SIM905
        "png apng jpg jpeg jpe jfif jif webp tif tiff exr jxl bmp dib gif tga hdr rgbe dpx cin jp2 j2k j2c "
        "jpf jpx jpc ppm pgm pbm pnm pfm dds ico cur icns psd psb avif avifs heic heif hif qoi pcx sgi rla"
    ).split()
)
STAND_INS = {
    **dict.fromkeys((".hdr", ".rgbe", ".pfm"), ".exr"),
    **dict.fromkeys((".heic", ".heif", ".hif", ".avifs"), ".avif"),
    ".jif": ".jpg",
}
"""What a format that cannot be written becomes in a folder, where that is not PNG."""
VIDEO_SUFFIXES = frozenset(
    f".{each}"
    for each in "mp4 m4v mov mkv webm avi wmv flv mpg mpeg vob ts mts m2ts ogv 3gp mxf y4m nut".split()  # noqa: SIM905
)
CONTAINERS = {".mp4": "mp4", ".m4v": "mp4", ".mov": "mov", ".mkv": "matroska", ".webm": "webm", ".nut": "nut"}
CONTAINERS |= {".y4m": "y4m"}
"""The containers that can be written, with FFmpeg's names for those that it writes."""

SIGNATURE_BYTES = 64
EXR_SIGNATURE = b"v/1\x01"
_PICTURE_SIGNATURE = re.compile(
    rb"\x89PNG|\xff\xd8\xff|RIFF....WEBP|II[*+]\0|MM\0[*+]|v/1\x01|"
    rb"\xff\x0a|\0\0\0\x0c(JXL |jP  )|GIF8|BM|P[1-7fF]\s|DDS |8BPS|\xff\x4f\xff\x51|qoif|icns|"
    rb"\0\0[\1\2]\0[^\0]\0...\0|#\?(RADIANCE|RGBE)|SDPX|XPDS|\x80\x2a\x5f\xd7|\x01\xda[\0\1][\1\2]|"
    rb"SIMPLE  =|FOR4....CIMG|\x53\x80\xf6\x34|"
    # A TGA has no signature, only a header that makes sense.
    rb".(\0[\2\3\x0a\x0b]\0{5}|\1[\1\x09]....[\x0f\x10\x18\x20]).{8}[\x08\x0f\x10\x18\x20]",
    re.DOTALL,
)


class Encoding(NamedTuple):
    """The user's settings for the video encoder."""

    codec: str | None = None
    crf: float | None = None
    pixel_format: str | None = None
    options: tuple[tuple[str, str], ...] = ()


def heif_brand(head: bytes) -> Literal["avif", "heic"] | None:
    """These pictures share their container with MP4, and differ in the brands that it lists."""
    listed = head[8 : int.from_bytes(head[:4])] if head[4:8] == b"ftyp" else b""
    brands = {listed[at : at + 4] for at in range(0, len(listed), 4)}
    if brands & {b"avif", b"avis"}:
        return "avif"
    return "heic" if brands & {b"heic", b"heix", b"heim", b"heis", b"mif1", b"mif2"} else None


def starts_a_picture(head: bytes) -> bool:
    return bool(_PICTURE_SIGNATURE.match(head) or heif_brand(head))
