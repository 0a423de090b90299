"""A tree of pictures and videos. Reading, the device and writing overlap, and a bad file stops nothing."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from d4r.engine.frames import Frame
from d4r.errors import DeviceError, Error, InputError
from d4r.files import remove_unfinished
from d4r.media.threads import overlapped
from d4r.pipelines import Settings
from d4r.pipelines.picture import PictureTask, RunContext
from d4r.pipelines.tree import Entry, mirror


@dataclass
class Outcome:
    written: int = 0
    existing: int = 0
    strays: int = 0
    failures: list[tuple[Path, str]] = field(default_factory=list)

    @contextmanager
    def attempting(self, source: Path) -> Iterator[None]:
        """A device's failure is not the file's, and ends the run."""
        try:
            yield
        except DeviceError:
            raise
        except (Error, OSError) as error:
            self.failures.append((source, str(error)))
        except MemoryError:
            self.failures.append((source, "out of host memory"))


def still_to_do(source: Path, output: Path, settings: Settings) -> tuple[list[Entry], Outcome]:
    tree = mirror(source, output, settings.suffix)
    if not (tree.entries or tree.failures):
        raise InputError(f"{source} holds no pictures or videos")
    outcome = Outcome(strays=tree.strays, failures=tree.failures)
    sources = {entry.source.resolve() for entry in tree.entries}
    entries = []
    for entry in tree.entries:
        with outcome.attempting(entry.source):
            if entry.output.resolve() in sources:
                raise InputError(f"{entry.output} is also an input; choose another folder for the output")
            if entry.output.is_file() and not settings.overwrite:
                outcome.existing += 1
            else:
                entries.append(entry)
    try:
        output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot write {output}: {error.strerror}; choose another place") from None
    remove_unfinished(entry.output for entry in entries)
    return entries, outcome


def run_pictures(
    context: RunContext, entries: Iterable[Entry], outcome: Outcome, advance: Callable[[int], None]
) -> None:
    def checked() -> Iterator[PictureTask]:
        for source, output in entries:
            task = None
            with outcome.attempting(source):
                output.parent.mkdir(parents=True, exist_ok=True)
                task = PictureTask(context, source, output, output.suffix)
            if task:
                yield task
            else:
                advance(1)

    def trying(step: Callable[[PictureTask], None]) -> Callable[[PictureTask], PictureTask | None]:
        def attempt(task: PictureTask) -> PictureTask | None:
            with outcome.attempting(task.source):
                step(task)
                return task
            return None

        return attempt

    def frames(read: Iterable[PictureTask | None]) -> Iterator[tuple[Frame, PictureTask | None]]:
        for task in read:
            if task and trying(PictureTask.check)(task):
                yield from task.tagged_frames()
            else:
                advance(1)

    with closing(overlapped(trying(PictureTask.read), checked(), lambda task: task.bytes)) as read:
        done = filter(None, context.engine.pipeline(frames(read)))
        for written in overlapped(trying(PictureTask.write), done, lambda task: task.bytes):
            outcome.written += written is not None
            advance(1)


def run_folder(context: RunContext, source: Path, output: Path) -> Outcome:
    entries, outcome = still_to_do(source, output, context.settings)
    pictures = [each for each in entries if not each.is_video]
    videos = [each for each in entries if each.is_video]
    with context.report.progress("files", len(entries)) as advance:

        def run_one(entry: Entry) -> None:
            from d4r.pipelines.video import run_video

            with outcome.attempting(entry.source):
                entry.output.parent.mkdir(parents=True, exist_ok=True)
                run_video(context, *entry, entry.output.suffix)
                outcome.written += 1
            advance(1)

        if context.cluster:
            context.cluster.pictures(pictures, outcome, advance)
            context.cluster.side_by_side(run_one, videos)
        else:
            run_pictures(context, pictures, outcome, advance)
            for entry in videos:
                run_one(entry)
    return outcome
