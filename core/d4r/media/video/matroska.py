"""Gets a pixel aspect ratio into Matroska's header, the only place that VP9 and AV1 have for it.

PyAV cannot hand it to the muxer. So the track is declared as stereo, for which the muxer writes a display
size, and those elements are replaced on their way out by the true size, in as many bytes.
"""

from typing import BinaryIO

from d4r.media.video.clip import Clip

TRACK_TAGS = {"stereo_mode": "left_right"}
OPTIONS = {"write_crc32": "0"}
_STEREO_MODE, _WIDTH, _HEIGHT = b"\x53\xb8\x81\x01", b"\x54\xb0", b"\x54\xba"
_ALPHA_MODE = b"\x53\xc0\x81\x01"
"""A track with alpha has this between the stereo mode and the size."""
_HEADER_BYTES, _LARGEST_TERM = 1 << 15, 10_000


def _element(name: bytes, value: int, spare: int = 0) -> bytes:
    length = max(1, (value.bit_length() + 7) // 8) + spare
    return name + bytes([0x80 | length]) + value.to_bytes(length)


class WithAspect:
    """A file for the muxer to write to."""

    def __init__(self, file: BinaryIO, clip: Clip) -> None:
        self._file, self._position, (width, height) = file, 0, clip.size
        self._stand_in = _element(_WIDTH, width // 2) + _element(_HEIGHT, height)
        # Players take only the ratio, which must be exact. Some show it as pixels, so it is kept near those.
        shape = clip.shape.limit_denominator(_LARGEST_TERM)
        shown = [max(1, round(height / shape.denominator)) * each for each in shape.as_integer_ratio()]
        spare = len(_STEREO_MODE + self._stand_in) - len(
            _element(_WIDTH, shown[0]) + _element(_HEIGHT, shown[1])
        )
        self._true = _element(_WIDTH, shown[0], spare) + _element(_HEIGHT, shown[1])

    def write(self, content: bytes) -> int:
        if self._position < _HEADER_BYTES:
            for between in (b"", _ALPHA_MODE):
                content = content.replace(_STEREO_MODE + between + self._stand_in, between + self._true, 1)
        self._position += len(content)
        return self._file.write(content)

    def seekable(self) -> bool:
        return self._file.seekable()

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = self._file.seek(offset, whence)
        return self._position

    def tell(self) -> int:
        return self._position
