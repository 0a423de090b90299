"""Tells pictures that were written end to end, as FFmpeg's image2pipe does, from a single one."""

from collections.abc import Callable
from typing import Any

import av

from d4r.errors import InputError

_PARSERS = {
    b"\x89PNG\r\n": "png",
    b"\xff\xd8\xff": "mjpeg",
    b"RIFF": "webp",
    b"qoif": "qoi",
    b"BM": "bmp",
    b"P6": "ppm",
    b"P5": "pgm",
    b"SDPX": "dpx",
    b"XPDS": "dpx",
}
_TIFF = b"II*\0"
_CHUNK = 1 << 14
_APPENDAGES = (b"MPF\0", b"hdrgm:", b"GContainer", b"Container:Directory")
"""A JPEG with one of these in its metadata may be followed by its own preview, depth or gain map."""
_METADATA_BYTES = 1 << 18


def first_of_several(head: bytes, read: Callable[[int], bytes]) -> tuple[bytes, bool]:
    """Read on from `head` until a second picture starts. Return all that was read, and whether one does."""
    if head.startswith(_TIFF):
        return _lone_tiff(head, read), False
    signature = next((each for each in _PARSERS if head.startswith(each)), None)
    if not signature:
        return head, False
    parser: Any = av.CodecContext.create(_PARSERS[signature], "r")
    content, chunk, first = bytearray(), head, 0
    while chunk:
        content += chunk
        first = first or next((each.size for each in parser.parse(chunk)), 0)
        if first and len(content) >= first + len(signature):
            has_own = signature[0] == 0xFF and any(
                each in content[: min(first, _METADATA_BYTES)] for each in _APPENDAGES
            )
            return bytes(content), content.startswith(signature, first) and not has_own
        chunk = read(_CHUNK)
    return bytes(content), False


def _lone_tiff(head: bytes, read: Callable[[int], bytes]) -> bytes:
    """A TIFF does not say where it ends. Those of FFmpeg end with their directory, of 12 bytes an entry."""
    content, directory = bytearray(head), int.from_bytes(head[4:8], "little")
    while len(content) < directory + _CHUNK and (chunk := read(_CHUNK)):
        content += chunk
    end = directory + 2 + 12 * int.from_bytes(content[directory : directory + 2], "little") + 4
    if content[end - 4 : end + 4] == bytes(4) + _TIFF:
        raise InputError("TIFF files that come end to end cannot be told apart; send PNG or PPM")
    return bytes(content)
