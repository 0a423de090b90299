"""`d4r run`'s options for the result's size and file, and how their text is read."""

import math
import re
from dataclasses import dataclass
from fractions import Fraction
from typing import Annotated, Any

import typer

from d4r.errors import InputError
from d4r.media import Encoding
from d4r.pipelines import Settings

Scale = Annotated[float | None, typer.Option("--scale", help="Of the result, if not the model's own.")]
Size = Annotated[
    str | None,
    typer.Option("--size", metavar="WxH", help="Of the result. With 1920x or x1080, the other side follows."),
]
Wrap = Annotated[
    bool, typer.Option("--wrap", help="The picture repeats beyond its edges: for seamless textures.")
]


def _pictures(name: str, help: str, **more: Any) -> Any:
    return typer.Option(name, help=help, rich_help_panel="Pictures", **more)


def _video(name: str, help: str, **more: Any) -> Any:
    return typer.Option(name, help=help, rich_help_panel="Video", **more)


@dataclass(frozen=True)
class FileOptions:
    form: Annotated[
        str | None,
        typer.Option("--format", metavar="SUFFIX", help="Of the results, for a pipe, a folder or frames."),
    ] = None
    quality: Annotated[
        int | None, _pictures("--quality", "Of JPEG, WebP, AVIF and JPEG XL.", min=1, max=100)
    ] = None
    background: Annotated[
        str | None,
        _pictures("--background", "For JPEG, such as black or #336699. By default white.", metavar="COLOUR"),
    ] = None
    codec: Annotated[str | None, _video("--codec", "h264, hevc, av1, vp9, any FFmpeg encoder, or none.")] = (
        None
    )
    crf: Annotated[float | None, _video("--crf", "Quality; lower is better.", min=0, max=63)] = None
    pixel_format: Annotated[str | None, _video("--pixel-format", "Such as yuv444p10le.")] = None
    encoder_option: Annotated[
        list[str] | None, _video("--encoder-option", "Such as preset=slow.", metavar="NAME=VALUE")
    ] = None
    start: Annotated[str | None, _video("--start", "Seconds, or 1:02:30.", metavar="TIME")] = None
    end: Annotated[str | None, _video("--end", "As --start.", metavar="TIME")] = None
    deinterlace: Annotated[
        bool | None, _video("--deinterlace/--no-deinterlace", "By default where it is marked as interlaced.")
    ] = None
    fps: Annotated[
        str | None, _video("--fps", "Of pictures that become a video; by default 25.", metavar="RATE")
    ] = None

    def by_flag(self) -> dict[str, Any]:
        return {f"--{name.replace('_', '-')}": value for name, value in vars(self).items()}

    def settings(self, **others: Any) -> Settings:
        listed = tuple(_named("--encoder-option", each) for each in self.encoder_option or ())
        return Settings(
            suffix=self.form and f".{self.form.lower().lstrip('.')}",
            quality=self.quality,
            background=_colour_of(self.background),
            encoding=Encoding(self.codec, self.crf, self.pixel_format, listed),
            start=_seconds_of("--start", self.start),
            end=_seconds_of("--end", self.end),
            deinterlace=self.deinterlace,
            rate=_rate_of(self.fps),
            **others,
        )


def size_of(text: str | None) -> tuple[int | None, int | None] | None:
    if text is None:
        return None
    found = re.fullmatch(r"\s*(\d{0,10})\s*[xX×*:]\s*(\d{0,10})\s*", text)
    if not found or not any(found.groups()):
        raise InputError(f"--size takes WIDTHxHEIGHT, WIDTHx or xHEIGHT, not {text!r:.40}")
    return int(found[1]) if found[1] else None, int(found[2]) if found[2] else None


def _seconds_of(option: str, text: str | None) -> float | None:
    if text is None:
        return None
    if not re.fullmatch(r"(\d{1,6}:){0,2}(\d{1,9}(\.\d*)?|\.\d+)s?", text.strip()):
        raise InputError(f"{option} takes seconds, MM:SS or HH:MM:SS, not {text!r:.40}")
    parts = reversed(text.strip().removesuffix("s").split(":"))
    return math.fsum(float(part) * 60**place for place, part in enumerate(parts))


def _rate_of(text: str | None) -> Fraction | None:
    """People type NTSC's rates as 23.976 or 29.97, and mean 24000/1001 and 30000/1001."""
    if text is None:
        return None
    found = re.fullmatch(
        r"(\d{1,7}(?:[.,]\d{1,9})?)(?: ?[/:] ?([1-9]\d{0,6}))?(?: ?fps)?", text.strip().lower()
    )
    rate = Fraction(found[1].replace(",", ".")) / int(found[2] or 1) if found else Fraction(0)
    if not Fraction(1, 1000) <= rate <= 1000:
        raise InputError(f"--fps takes a rate from 0.001 to 1000, such as 24 or 30000/1001, not {text!r:.40}")
    ntsc = [Fraction(1000 * whole, 1001) for whole in (24, 30, 48, 60, 120)]
    return next((each for each in ntsc if abs(each - rate) < 0.005), rate.limit_denominator(10_000))


def _colour_of(text: str | None) -> tuple[float, ...]:
    if text is None:
        return (1.0, 1.0, 1.0)
    from PIL import ImageColor

    try:
        codes = ImageColor.getrgb(f"#{text}" if re.fullmatch("[0-9a-fA-F]{6}", text) else text)
    except ValueError:
        raise InputError(f"--background takes a colour's name or #RRGGBB, not {text!r:.40}") from None
    return tuple(min(each / 255, 1) for each in codes[:3])


def _named(option: str, text: str) -> tuple[str, str]:
    name, has_value, value = text.partition("=")
    if not (has_value and name.strip()):
        raise InputError(f"{option} takes NAME=VALUE, not {text!r:.80}")
    return name.strip(), value
