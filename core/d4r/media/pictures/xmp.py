"""The few changes that an XMP packet undergoes. The rest of it stays byte for byte."""

import re
from collections.abc import Mapping
from xml.sax.saxutils import escape

_RDF = b'<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">'
_END = b"</rdf:RDF>"
_THUMBNAILS = re.compile(rb"<(xmp|xap):Thumbnails\b[^>]*(?<!/)>.*?</\1:Thumbnails>", re.DOTALL)
_EXTENSION = re.compile(rb"""xmpNote:HasExtendedXMP=["']\w*["']|<(xmpNote:HasExtendedXMP)>\w*</\1>""")


def _field(name: str) -> re.Pattern[bytes]:
    return re.compile(rb"""(\b%s\s*(?:=\s*["']|>)\s*)(\d+)(/\d+)?""" % name.encode())


def orientation(packet: bytes) -> int:
    found = _field("tiff:Orientation").search(packet)
    return int(found[2][:2]) if found else 1


def rewritten(packet: bytes, size: tuple[int, int], density: tuple[float, float] | None) -> bytes:
    """Describe an upright picture of this size and dots an inch, with no thumbnail."""
    values = {"tiff:Orientation": b"1"}
    values |= dict.fromkeys(("tiff:ImageWidth", "exif:PixelXDimension"), b"%d" % size[0])
    values |= dict.fromkeys(("tiff:ImageLength", "exif:PixelYDimension"), b"%d" % size[1])
    if density:
        values["tiff:ResolutionUnit"] = b"2"
        for axis, each in zip("XY", density, strict=True):
            values[f"tiff:{axis}Resolution"] = b"%d/100" % round(each * 100)
    for name, value in values.items():
        packet = _field(name).sub(rb"\g<1>" + value, packet)
    return _THUMBNAILS.sub(b"", packet)


def with_description(packet: bytes, description: bytes) -> bytes:
    packet = packet or b'<x:xmpmeta xmlns:x="adobe:ns:meta/">' + _RDF + _END + b"</x:xmpmeta>"
    return packet.replace(_END, description + _END, 1)


def with_text(packet: bytes, text: Mapping[str, str]) -> bytes:
    """Add each text as a property, for a format that has no other place for it."""
    fields = ""
    for key, value in text.items():
        name = re.sub(r"^(?![A-Za-z_])|[^\w.-]", "_", key, flags=re.ASCII)
        legal = re.sub(r"[\0-\x08\v\f\x0e-\x1f]", "", value)
        fields += f"<text:{name}>{escape(legal)}</text:{name}>"
    description = f'<rdf:Description rdf:about="" xmlns:text="urn:d4r:text">{fields}</rdf:Description>'
    return with_description(packet, description.encode()) if text else packet


def merged(packet: bytes, extension: bytes) -> bytes:
    """Join the two packets into which a JPEG divides long XMP."""
    inner = re.search(rb"<rdf:RDF[^>]*>(.*)</rdf:RDF>", extension, re.DOTALL)
    return with_description(_EXTENSION.sub(b"", packet), inner[1]) if inner else packet


def pointing_to(digest: bytes) -> bytes:
    """Return a packet that only names its extension."""
    return with_description(
        b"",
        b'<rdf:Description rdf:about="" xmlns:xmpNote="http://ns.adobe.com/xmp/note/" '
        b'xmpNote:HasExtendedXMP="%s"/>' % digest,
    )


def renamed_extension(packet: bytes, digest: bytes) -> bytes:
    return re.sub(rb"""(HasExtendedXMP(?:=["']|>))\w{32}""", rb"\g<1>" + digest, packet)
