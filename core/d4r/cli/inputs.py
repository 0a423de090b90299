"""`d4r run` on a picture, a video, a pipe or a folder."""

import io
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, Literal, NamedTuple, cast

from d4r.cli.common import say
from d4r.errors import InputError
from d4r.files import PIPE, is_pipe, opened_pipe, remove_unfinished
from d4r.media import CONTAINERS, PICTURE_SUFFIXES, SIGNATURE_BYTES, starts_a_picture
from d4r.media.numbering import before_gaps, is_pattern, matching, natural_key
from d4r.pipelines import Settings

if TYPE_CHECKING:
    from d4r.pipelines.picture import RunContext

Kind = Literal["a picture", "a video", "a folder", "a frames.json"]


class Given(NamedTuple):
    kind: Kind
    name: Path
    """The path as the user gave it."""
    path: Path
    """The path at which the input can be read."""
    content: BinaryIO | None = None
    """A video from a pipe is read from this stream instead."""
    pictures: tuple[Path, ...] = ()
    """If there are any, these files are the video's frames."""
    piped_suffix: str = ".mkv"
    """A video's result has this format in a pipe, unless another is asked for."""


class Result(NamedTuple):
    text: str
    has_failures: bool = False


class _Rejoined(io.RawIOBase):
    """A pipe, with the bytes that were already taken from it."""

    def __init__(self, head: bytes, rest: io.BufferedReader) -> None:
        self._head, self._rest, self._position = io.BytesIO(head), rest, 0

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        content = self._head.read(size) or self._rest.read1(size)
        self._position += len(content)
        return content

    def tell(self) -> int:
        return self._position


def lists_frames(source: Path) -> bool:
    return source.suffix.lower() == ".json" and not source.is_dir()


def _is_animation(path: Path) -> bool:
    """An animated PNG says so in a chunk before its pixels. A chunk is a length, a name, data and a CRC."""
    with path.open("rb") as file:
        head = file.read(8)
        while head.startswith(b"\x89PNG") and (chunk := file.read(8))[4:] not in (b"", b"IDAT"):
            if chunk[4:] == b"acTL":
                return True
            file.seek(int.from_bytes(chunk[:4]) + 4, io.SEEK_CUR)
        return head.startswith(b"GIF") or file.read(4) == b"avis"


def _is_one_of_several(head: bytes, file: io.BufferedReader) -> tuple[bytes, bool]:
    from d4r.media.video.concatenated import first_of_several

    return first_of_several(head, file.read1)


def _frames_in(source: Path) -> Given:
    """Take a folder's or a pattern's pictures for the frames of a video."""
    if source.is_dir():
        listed = sorted((each for each in source.iterdir() if not each.name.startswith(".")), key=natural_key)
        pictures = [each for each in listed if each.suffix.lower() in PICTURE_SUFFIXES and each.is_file()]
        for stray in sorted({*listed} - {*pictures}):
            say(f"passed over: {stray}")
    else:
        pictures = [*matching(source).values()]
    if not pictures:
        raise InputError(f"cannot read {source}: there are no such pictures to make a video of")
    if gaps := before_gaps(pictures):
        others = f" and {len(gaps) - 1} more" if gaps[1:] else ""
        say(f"numbers are missing after {gaps[0]}{others}; the pictures follow one another with no pause")
    return Given("a video", source, source, pictures=tuple(pictures))


@contextmanager
def recognised(source: Path, output: Path | None, wanted_suffix: str) -> Iterator[Given]:
    """Go by the input's first bytes. An animation or a folder is a video if the result is to be one."""
    is_numbered = bool(output and is_pattern(output))
    wants_video = wanted_suffix in CONTAINERS or is_numbered
    if source != PIPE and source.is_dir():
        is_one_file = (
            output and not output.is_dir() and (is_pipe(output) or output.suffix.lower() in CONTAINERS)
        )
        yield (
            _frames_in(source)
            if is_numbered or (wants_video and is_one_file)
            else Given("a folder", source, source)
        )
    elif lists_frames(source):
        yield Given("a frames.json", source, source)
    elif is_pipe(source):
        with opened_pipe(source, to_write=False) as opened, tempfile.TemporaryDirectory() as folder:
            pipe = cast(io.BufferedReader, opened)
            if not (head := pipe.read(SIGNATURE_BYTES)):
                raise InputError(f"nothing came through {source}")
            is_picture = starts_a_picture(head)
            head, is_video = (
                _is_one_of_several(head, pipe) if is_picture and not wants_video else (head, True)
            )
            whole = cast(BinaryIO, _Rejoined(head, pipe))
            if is_video:
                yield Given("a video", source, source, whole, piped_suffix=".png" if is_picture else ".mkv")
                return
            with (Path(folder) / "standard input").open("wb") as copy:
                shutil.copyfileobj(whole, copy)
            yield Given("a picture", source, Path(copy.name))
    elif is_pattern(source):
        yield _frames_in(source)
    elif not source.exists():
        raise InputError(f"cannot read {source}: there is no such file")
    else:
        with source.open("rb") as file:
            head, is_named_so = file.read(SIGNATURE_BYTES), source.suffix.lower() in PICTURE_SUFFIXES
            is_picture = is_named_so or starts_a_picture(head)
            if is_picture and (wants_video or not is_named_so):
                is_picture = (
                    not (wants_video and _is_animation(source)) and not _is_one_of_several(head, file)[1]
                )
        yield Given("a picture" if is_picture else "a video", source, source)


def _output(given: Given, output: Path | None, label: str, suffix: str) -> Path:
    """Name the output, by default beside the input. An existing folder takes it under the same name."""
    if is_pipe(given.name) and not (output and output.is_dir()):
        return output or PIPE
    name = f"{given.name.stem}_{label}{suffix}"
    return (
        output / name
        if output and output != PIPE and output.is_dir()
        else output or given.name.with_name(name)
    )


def _suffix(output: Path, settings: Settings, default: str) -> str:
    if is_pipe(output):
        return settings.suffix or default
    if settings.suffix not in (None, output.suffix.lower()):
        raise InputError(f"--format does not apply where the output's name gives another; rename {output}")
    return output.suffix


def run_picture(given: Given, output: Path | None, label: str, context: "RunContext") -> Result:
    from d4r.pipelines import picture

    settings = context.settings
    default = settings.suffix or picture.default_suffix(given.path)
    output = _output(given, output, label, default)
    remove_unfinished([output])
    width, height = picture.run_picture(context, given.path, output, _suffix(output, settings, default))
    return Result(f"wrote {output}: {width}×{height}")


def run_video(given: Given, output: Path | None, label: str, context: "RunContext") -> Result:
    from d4r.pipelines import video
    from d4r.pipelines.footage import Footage
    from d4r.pipelines.tree import video_suffix

    settings, footage = context.settings, Footage(given.path, given.content, given.pictures)
    if given.pictures and not given.name.is_dir():
        given = given._replace(name=given.name.parent.resolve())
    output = _output(given, output, label, settings.suffix or video_suffix(given.name))
    suffix = _suffix(output, settings, given.piped_suffix).lower()
    if suffix in CONTAINERS and settings.quality is not None:
        raise InputError("--quality does not apply to a video; its quality is set with --crf")
    summary = video.run_video(context, footage, output, suffix)
    if summary.frames:
        stages = ", ".join(f"{name} {seconds:.2f} s" for name, seconds in summary.in_order())
        say(f"time per stage: {stages}; {summary.rate:.1f} frames a second")
    if summary.damage:
        _tell_of_damage(footage.name, summary.damage)
    done = "ran" if settings.encoding.codec == "none" else f"wrote {output}:"
    return Result(
        f"{done} {summary.frames} frames of {summary.size[0]}×{summary.size[1]}", bool(summary.damage)
    )


def _tell_of_damage(source: Path, damage: str) -> None:
    say(f"{source}: {damage}; the result has all that could be decoded")


def run_folder(given: Given, output: Path | None, label: str, context: "RunContext") -> Result:
    from d4r.pipelines import folder

    if output and is_pipe(output):
        raise InputError(
            "a folder cannot go into a pipe; give a folder's name with -o, or a video's --format"
        )
    source = given.path.resolve() if given.path.name in ("", "..") else given.path
    output = output or source.with_name(f"{source.name}_{label}")
    outcome = folder.run_folder(context, given.path, output)
    for path in outcome.strays:
        say(f"passed over: {path}")
    for path, reason in sorted(outcome.failures):
        say(f"failed: {reason if str(path) in reason else f'{path}: {reason}'}")
    for path, damage in sorted(outcome.damaged):
        _tell_of_damage(path, damage)
    counts = {
        "skipped as already done (--overwrite redoes them)": outcome.existing,
        "passed over": len(outcome.strays),
        "from damaged sources": len(outcome.damaged),
        "failed": len(outcome.failures),
    }
    others = "".join(f", {count} {what}" for what, count in counts.items() if count)
    return Result(f"wrote {outcome.written} to {output}{others}", bool(outcome.failures or outcome.damaged))


RUNS: Mapping[Kind, Callable[[Given, Path | None, str, "RunContext"], Result]] = {
    "a picture": run_picture,
    "a video": run_video,
    "a folder": run_folder,
}
