"""GIF's application extensions for XMP and the ICC profile, which Pillow neither reads nor writes."""

from dataclasses import replace

from d4r.media.pictures import xmp
from d4r.media.pictures.metadata import COMMENT, Metadata

_XMP, _ICC = b"!\xff\x0bXMP DataXMP", b"!\xff\x0bICCRGBG1012"
_RAMP = bytes((1, *range(255, -1, -1), 0))
"""XMP is not cut into blocks. Wherever a reader of blocks lands in this, it is led to the end."""
_LONGEST_BLOCK = 255


def with_extensions(metadata: Metadata, content: bytes) -> Metadata:
    packet, ramp, _ = content.partition(_XMP)[2].partition(_RAMP)
    rest, at, blocks = content.partition(_ICC)[2], 0, []
    while at < len(rest) and rest[at]:
        blocks.append(rest[at + 1 : at + 1 + rest[at]])
        at += 1 + rest[at]
    return replace(metadata, xmp=packet if ramp else b"", profile=b"".join(blocks) or None)


def extensions(metadata: Metadata) -> bytes:
    """A GIF has no EXIF, so all text but the comment goes into XMP."""
    text = {key: value for key, value in metadata.text.items() if key != COMMENT}
    packet, profile = xmp.with_text(metadata.whole_xmp, text).replace(b"\0", b""), metadata.profile or b""
    pieces = (profile[at : at + _LONGEST_BLOCK] for at in range(0, len(profile), _LONGEST_BLOCK))
    blocks = b"".join(len(each).to_bytes() + each for each in pieces)
    return (blocks and _ICC + blocks + b"\0") + (packet and _XMP + packet + _RAMP)
