"""What each format that can be written holds."""

from typing import Literal, NamedTuple

from d4r.errors import InputError


class Format(NamedTuple):
    name: str
    longest_side: int = 1 << 20
    samples: tuple[str, ...] = ("uint8",)
    """The sample types that the format holds. The last stands in for any other."""
    has_alpha: bool = True
    several: Literal["frames", "pages"] | None = None
    """Pages may differ in size, and have further channels."""


_ALL = ("uint8", "uint16", "float16", "float32")
WRITABLE = {
    ".png": Format("png", 1_000_000, _ALL[:2], several="frames"),
    **dict.fromkeys((".jpg", ".jpeg", ".jpe", ".jfif"), Format("jpeg", 65500, has_alpha=False)),
    ".webp": Format("webp", 16383, several="frames"),
    **dict.fromkeys((".tif", ".tiff"), Format("tiff", samples=_ALL, several="pages")),
    ".exr": Format("openexr", samples=_ALL[2:], several="pages"),
    ".jxl": Format("jpegxl", samples=_ALL),
    ".avif": Format("avif", 16384, _ALL[:2], several="frames"),
    ".gif": Format("gif", 65535, several="frames"),
    ".tga": Format("tga", 65535),
    ".bmp": Format("bmp", 32767),
    ".dds": Format("dds", 32768),
}


def writable_format(suffix: str, size: tuple[int, int] = (1, 1), name: object = "the picture") -> Format:
    """Refuse, before the work, a result that the format could not hold."""
    form = WRITABLE.get(suffix.lower())
    if form is None:
        raise InputError(f"cannot write {name}: its name must end in one of {', '.join(WRITABLE)}")
    if max(size) > form.longest_side:
        raise InputError(
            f"{suffix} holds at most {form.longest_side} pixels a side, and the result would be "
            f"{size[0]}×{size[1]}; use another format, such as .png, or a smaller --scale"
        )
    return form
