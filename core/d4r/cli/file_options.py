"""`d4r run`'s options for the result's size and file, and how their text is read."""

import math
import re
from typing import Annotated

import typer

from d4r.errors import InputError

_PICTURES, _VIDEO = "Pictures", "Video"

Scale = Annotated[float | None, typer.Option("--scale", help="Of the result, if not the model's own.")]
Size = Annotated[
    str | None,
    typer.Option("--size", metavar="WxH", help="Of the result. With 1920x or x1080, the other side follows."),
]
Wrap = Annotated[
    bool, typer.Option("--wrap", help="The picture repeats beyond its edges: for seamless textures.")
]
Format = Annotated[
    str | None,
    typer.Option("--format", metavar="SUFFIX", help="Of the results, for a pipe, a folder or frames."),
]
Quality = Annotated[
    int | None,
    typer.Option("--quality", min=1, max=100, help="Of JPEG, WebP and JPEG XL.", rich_help_panel=_PICTURES),
]
Background = Annotated[
    str | None,
    typer.Option(
        "--background",
        metavar="COLOUR",
        help="For JPEG, such as black or #336699. By default white.",
        rich_help_panel=_PICTURES,
    ),
]
Codec = Annotated[
    str | None,
    typer.Option(
        "--codec", help="h264, hevc, av1, vp9, any FFmpeg encoder, or none.", rich_help_panel=_VIDEO
    ),
]
Crf = Annotated[
    float | None,
    typer.Option("--crf", min=0, max=63, help="Quality; lower is better.", rich_help_panel=_VIDEO),
]
PixelFormat = Annotated[
    str | None, typer.Option("--pixel-format", help="Such as yuv444p10le.", rich_help_panel=_VIDEO)
]
EncoderOptions = Annotated[
    list[str] | None,
    typer.Option(
        "--encoder-option", metavar="NAME=VALUE", help="Such as preset=slow.", rich_help_panel=_VIDEO
    ),
]
Start = Annotated[
    str | None, typer.Option("--start", metavar="TIME", help="Seconds, or 1:02:30.", rich_help_panel=_VIDEO)
]
End = Annotated[str | None, typer.Option("--end", metavar="TIME", help="As --start.", rich_help_panel=_VIDEO)]
Deinterlace = Annotated[
    bool,
    typer.Option(
        "--deinterlace/--no-deinterlace", help="If it is marked as interlaced.", rich_help_panel=_VIDEO
    ),
]


def size_of(text: str | None) -> tuple[int | None, int | None] | None:
    if text is None:
        return None
    found = re.fullmatch(r"\s*(\d{0,10})\s*[xX×*:]\s*(\d{0,10})\s*", text)
    if not found or not any(found.groups()):
        raise InputError(f"--size takes WIDTHxHEIGHT, WIDTHx or xHEIGHT, not {text!r:.40}")
    return int(found[1]) if found[1] else None, int(found[2]) if found[2] else None


def seconds_of(option: str, text: str | None) -> float | None:
    if text is None:
        return None
    if not re.fullmatch(r"(\d{1,6}:){0,2}(\d{1,9}(\.\d*)?|\.\d+)s?", text.strip()):
        raise InputError(f"{option} takes seconds, MM:SS or HH:MM:SS, not {text!r:.40}")
    parts = reversed(text.strip().removesuffix("s").split(":"))
    return math.fsum(float(part) * 60**place for place, part in enumerate(parts))


def colour_of(text: str | None) -> tuple[float, ...]:
    if text is None:
        return (1.0, 1.0, 1.0)
    from PIL import ImageColor

    try:
        codes = ImageColor.getrgb(f"#{text}" if re.fullmatch("[0-9a-fA-F]{6}", text) else text)
    except ValueError:
        raise InputError(f"--background takes a colour's name or #RRGGBB, not {text!r:.40}") from None
    return tuple(min(each / 255, 1) for each in codes[:3])


def named(option: str, text: str) -> tuple[str, str]:
    name, has_value, value = text.partition("=")
    if not (has_value and name.strip()):
        raise InputError(f"{option} takes NAME=VALUE, not {text!r:.80}")
    return name.strip(), value
