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


class Result(NamedTuple):
    text: str
    has_failures: bool = False


class _Rejoined(io.RawIOBase):
    """A pipe, with the bytes that were already taken from it."""

    def __init__(self, head: bytes, rest: BinaryIO) -> None:
        self._head, self._rest = io.BytesIO(head), rest

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        return self._head.read(size) or self._rest.read(size)


def lists_frames(source: Path) -> bool:
    return source.suffix.lower() == ".json" and not source.is_dir()


def _is_wanted_as_video(head: bytes, wanted_suffix: str) -> bool:
    is_animation = head.startswith(b"GIF") or head[8:12] == b"avis" or head[37:41] == b"acTL"
    return is_animation and wanted_suffix in CONTAINERS


@contextmanager
def recognised(source: Path, wanted_suffix: str) -> Iterator[Given]:
    """Recognise the input by its first bytes. An animation is a video if the result is to be one."""
    if source != PIPE and source.is_dir():
        yield Given("a folder", source, source)
    elif lists_frames(source):
        yield Given("a frames.json", source, source)
    elif is_pipe(source):
        with opened_pipe(source, to_write=False) as pipe, tempfile.TemporaryDirectory() as folder:
            head = pipe.read(SIGNATURE_BYTES)
            whole = cast(BinaryIO, _Rejoined(head, pipe))
            if not head:
                raise InputError(f"nothing came through {source}")
            if not starts_a_picture(head) or _is_wanted_as_video(head, wanted_suffix):
                yield Given("a video", source, source, whole)
                return
            with (Path(folder) / "standard input").open("wb") as copy:
                shutil.copyfileobj(whole, copy)
            yield Given("a picture", source, Path(copy.name))
    elif not source.exists():
        raise InputError(f"cannot read {source}: there is no such file")
    else:
        with source.open("rb") as file:
            head = file.read(SIGNATURE_BYTES)
        is_animation = _is_wanted_as_video(head, wanted_suffix)
        is_picture = starts_a_picture(head) or source.suffix.lower() in PICTURE_SUFFIXES
        yield Given("a picture" if is_picture and not is_animation else "a video", source, source)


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
    from d4r.pipelines.tree import video_suffix

    settings = context.settings
    output = _output(given, output, label, settings.suffix or video_suffix(given.name))
    summary = video.run_video(context, given.path, output, _suffix(output, settings, ".mkv"), given.content)
    if summary.frames:
        stages = ", ".join(f"{name} {seconds:.2f} s" for name, seconds in summary.in_order())
        say(f"time per stage: {stages}; {summary.rate:.1f} frames a second")
    done = "ran" if settings.encoding.codec == "none" else f"wrote {output}:"
    return Result(f"{done} {summary.frames} frames of {summary.size[0]}×{summary.size[1]}")


def run_folder(given: Given, output: Path | None, label: str, context: "RunContext") -> Result:
    from d4r.pipelines import folder

    if output and is_pipe(output):
        raise InputError("a folder cannot go into a pipe; give a folder's name with -o")
    source = given.path.resolve() if given.path.name in ("", "..") else given.path
    output = output or source.with_name(f"{source.name}_{label}")
    outcome = folder.run_folder(context, given.path, output)
    for path in outcome.strays:
        say(f"passed over: {path}")
    for path, reason in sorted(outcome.failures):
        say(f"failed: {reason if str(path) in reason else f'{path}: {reason}'}")
    counts = {
        "skipped as already done (--overwrite redoes them)": outcome.existing,
        "passed over": len(outcome.strays),
        "failed": len(outcome.failures),
    }
    others = "".join(f", {count} {what}" for what, count in counts.items() if count)
    return Result(f"wrote {outcome.written} to {output}{others}", bool(outcome.failures))


RUNS: Mapping[Kind, Callable[[Given, Path | None, str, "RunContext"], Result]] = {
    "a picture": run_picture,
    "a video": run_video,
    "a folder": run_folder,
}
