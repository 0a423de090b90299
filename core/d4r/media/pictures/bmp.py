"""Legal BMP headers that no decoder takes."""

import struct

import numpy as np

_EMBEDDED = (4, 5)
"""These kinds of compression are a whole JPEG and a whole PNG."""


def plain(content: bytes) -> bytes:
    """Return the same picture with the common header, or the JPEG or PNG that the file wraps."""
    start, length = struct.unpack_from("<II", content, 10)
    if not 16 <= length <= 64 and length not in (108, 124):
        return content
    head = bytearray(content[14 : 14 + min(length, 40)].ljust(40, b"\0"))
    width, height, bits, packing = struct.unpack_from("<4xii2xHI", head)
    if packing in _EMBEDDED and not bits:
        return content[start:]
    if bits > 8 or packing > 2:
        return content
    palette, pixels = content[14 + length : start][: 4 << bits], content[start:]
    if bits == 2:
        row = (2 * width + 31) // 32 * 4
        packed = np.frombuffer(pixels, np.uint8, row * abs(height)).reshape(-1, row, 1)
        indices = (packed >> np.array([6, 4, 2, 0], np.uint8) & 3).reshape(-1, 4 * row)
        pixels, bits = indices[:, : (width + 3) // 4 * 4].tobytes(), 8
    struct.pack_into("<IiiHH", head, 0, 40, width, height, 1, bits)
    struct.pack_into("<I", head, 32, len(palette) // 4)
    return struct.pack("<2s8xI", b"BM", 54 + len(palette)) + head + palette + pixels
