"""One video, from its file to its result's."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from fractions import Fraction
from itertools import chain, groupby
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import av

from d4r.errors import Error, InputError
from d4r.files import is_pipe, opened_pipe, remove_unfinished, replacing
from d4r.media import CONTAINERS
from d4r.media.video.clip import Clip
from d4r.media.video.encoding import Coded, choose_encoder
from d4r.media.video.formats import RGB, SHARES
from d4r.media.video.muxing import rehearse, write_video
from d4r.media.video.pieces import Piece, cut_into_pieces, read_piece, write_piece
from d4r.media.video.source import Source, Timed, is_cover
from d4r.media.video.tracks import Stretch, choose_ways
from d4r.pipelines.frames import Clocks, Conversion, converted
from d4r.pipelines.picture import RunContext
from d4r.pipelines.resuming import fingerprint, resume_folder

_STAGES = ("decoding", "device", "encoding", "joining")
_LARGEST_ASPECT_TERM = 30_000
_INTERLEAVING_SECONDS = 30
"""A track's packets may lie so far from their video in the file."""

Advance = Callable[[int], None]


class Summary(NamedTuple):
    size: tuple[int, int]
    frames: int
    """This run made so many frames."""
    seconds: float
    """So long passed from the first of them to the last."""
    stages: dict[str, float]

    @property
    def rate(self) -> float:
        return (self.frames - 1) / self.seconds if self.frames > 1 else 0

    def in_order(self) -> list[tuple[str, float]]:
        return [(name, max(0, self.stages[name])) for name in _STAGES if name in self.stages]


def run_video(
    context: RunContext, name: Path, output: Path, suffix: str, content: BinaryIO | None = None
) -> Summary:
    """A pipe's bytes come as `content`."""
    if suffix.lower() not in CONTAINERS:
        raise InputError(f"cannot write {output}: a video's name must end in one of {', '.join(CONTAINERS)}")
    if context.cluster and (content or is_pipe(output) or context.settings.encoding.codec == "none"):
        raise InputError("a cluster reads and writes files; leave out --cluster for a pipe or --codec none")
    if context.settings.encoding.codec != "none":
        context.check_destination(name, output)
    with Source(name, content) as source:
        task = VideoTask(context, source, output, CONTAINERS[suffix.lower()])
        if context.settings.encoding.codec == "none":
            task.discard()
        elif content or is_pipe(output):
            task.stream()
        else:
            task.in_pieces()
    return Summary(task.conversion.encoder.clip.size, task.frames, task.seconds, dict(task.clocks.seconds))


class VideoTask:
    """Making one checks what can be checked before the run, and announces what will be changed or lost."""

    def __init__(self, context: RunContext, source: Source, output: Path, container: str) -> None:
        self._context, self._source, self._output = context, source, output
        self.clocks, self.frames, self.seconds = Clocks(), 0, 0.0
        settings, clip = context.settings, source.clip
        self._stretch = Stretch(
            source.start_seconds + settings.start if settings.start else -math.inf,
            math.inf if settings.end is None else source.start_seconds + settings.end,
        )
        self._start, self._stop = (
            round(each / clip.tick) if math.isfinite(each) else each for each in self._stretch
        )
        size, aspect = _result_size(context, clip)
        encoder = choose_encoder(settings.encoding, container, replace(clip, pixel_aspect=aspect), size)
        self.conversion = Conversion(encoder, size, clip.is_interlaced and settings.deinterlace)
        self._ways, notes = choose_ways(source, container)
        if settings.encoding.codec != "none":
            for note in [*rehearse(encoder), *_changes(clip, self.conversion), *notes]:
                context.report.note(f"{source.name}: {note}")

    def _made(self, frames: Iterable[tuple[Piece, Timed]], advance: Advance) -> Iterator[tuple[Piece, Timed]]:
        started = None
        for each in self.clocks.awaited("encoding", iter(frames)):
            started = started or time.perf_counter()
            self.frames += 1
            advance(1)
            yield each
        self.seconds += time.perf_counter() - (started or time.perf_counter())

    def _encoded(self, frames: Iterable[tuple[Piece, Timed]]) -> Iterator[Coded]:
        return self.clocks.timed("encoding", self.conversion.encoder.encode(each for _, each in frames))

    def discard(self) -> None:
        whole = [Piece(self._start, self._stop, 0, None)]
        with (
            self._context.report.progress("frames", None) as advance,
            closing(converted(self._context, self._source, whole, self.conversion, self.clocks)) as frames,
        ):
            deque(self._made(frames, advance), 0)
        del self.clocks.seconds["encoding"]

    def stream(self) -> None:
        """Write it in one go, which cannot be resumed."""
        whole, passed = [Piece(self._start, self._stop, 0, None)], deque[Any]()

        def others(seconds: float) -> Iterator[Any]:
            yield from (passed.popleft() for _ in range(len(passed)))
            if seconds == math.inf and self._stop < math.inf:
                yield from self._packets_in_range(self._source)

        def write(file: Path | BinaryIO) -> None:
            with (
                self._context.report.progress("frames", None) as advance,
                closing(
                    converted(self._context, self._source, whole, self.conversion, self.clocks, passed.append)
                ) as frames,
            ):
                coded = self._encoded(self._made(frames, advance))
                write_video(
                    file, self._source, self.conversion.encoder, coded, self._ways, others, self._stretch
                )

        if not is_pipe(self._output):
            with replacing(self._output) as temporary:
                return write(temporary)
        try:
            with opened_pipe(self._output, to_write=True) as pipe:
                return write(pipe)
        except OSError as error:
            raise Error(f"cannot write {self._output}: {error.strerror}") from None

    def in_pieces(self) -> None:
        context, source, report = self._context, self._source, self._context.report
        pieces = cut_into_pieces(source, self._start, self._stop, math.prod(self.conversion.size))
        engine, settings = context.engine, replace(context.settings, overwrite=False, protected=())
        inputs = [source.name, *settings.extra_inputs.values()]
        key = fingerprint(
            engine.model.graph, inputs, av.library_versions, self.conversion, pieces, settings, engine.recipe
        )
        with resume_folder(self._output, key) as folder:
            paths = {piece: folder / f"{at:06}" for at, piece in enumerate(pieces)}
            remove_unfinished([self._output, *paths.values()])
            missing = {piece: path for piece, path in paths.items() if not path.exists()}
            total, left = (sum(piece.frames or 0 for piece in each) for each in (paths, missing))
            if left < total:
                report.note(f"{source.name}: resuming, with {total - left} of {total} frames done")
            with report.progress("frames", total, total - left) as advance:
                if context.cluster:
                    started, container = time.perf_counter(), self.conversion.encoder.container
                    self.clocks.seconds.update(
                        context.cluster.pieces(source.name, self._output, container, missing, advance)
                    )
                    self.frames, self.seconds = left, time.perf_counter() - started
                for is_missing, run in groupby(pieces, lambda piece: not paths[piece].exists()):
                    if is_missing and context.cluster:
                        raise Error(f"the workers' pieces are not beside {self._output}; share that folder")
                    if is_missing:
                        self.encode_pieces({piece: paths[piece] for piece in run}, advance)
            started = time.perf_counter()
            self._join(paths.values())
            self.clocks.seconds["joining"] = time.perf_counter() - started  # type: ignore[assignment]

    def encode_pieces(self, paths: dict[Piece, Path], advance: Advance) -> None:
        """The pieces must follow one another."""
        with (
            Source(self._source.name) as source,
            closing(converted(self._context, source, list(paths), self.conversion, self.clocks)) as frames,
        ):
            # Waits for frames are taken off the encoder's time, and the first is made in here.
            runs = self.clocks.timed("encoding", groupby(self._made(frames, advance), lambda each: each[0]))
            for piece, own in runs:
                write_piece(paths[piece], self._encoded(own))
        for path in paths.values():
            if not path.exists():  # None of its packets gave a frame.
                write_piece(path, [])

    def _packets_in_range(self, source: Source) -> Iterator[Any]:
        for packet in source.packets():
            if not is_cover(packet.stream) and _seconds(packet) > self._stretch.stop + _INTERLEAVING_SECONDS:
                return
            yield packet

    def _join(self, paths: Iterable[Path]) -> None:
        with Source(self._source.name) as source, replacing(self._output) as temporary:
            packets, reached = self._packets_in_range(source), -math.inf

            def others(seconds: float) -> Iterator[Any]:
                nonlocal reached
                while reached <= seconds and (packet := next(packets, None)) is not None:
                    if packet.stream is source.stream:
                        reached = _seconds(packet)
                    yield packet

            coded = chain.from_iterable(map(read_piece, paths))
            write_video(temporary, source, self.conversion.encoder, coded, self._ways, others, self._stretch)


def _seconds(packet: Any) -> float:
    return -math.inf if packet.dts is None else float(packet.dts * packet.time_base)


def _result_size(context: RunContext, clip: Clip) -> tuple[tuple[int, int], Fraction]:
    """Return the size, and a pixel aspect with which a video that was stretched still shows as it did."""
    sizing = context.engine.sizing
    width, height = sizing.of(*clip.size[::-1])[::-1] if clip.is_transposed else sizing.of(*clip.size)
    if not (sizing.size and all(sizing.size)):
        return (width, height), clip.pixel_aspect
    aspect = clip.pixel_aspect * Fraction(clip.size[0] * height, clip.size[1] * width)
    return (width, height), aspect.limit_denominator(int(_LARGEST_ASPECT_TERM / max(float(aspect), 1)) or 1)


def _changes(clip: Clip, conversion: Conversion) -> Iterator[str]:
    result = conversion.encoder.clip
    if clip.is_interlaced:
        yield "it is interlaced, " + (
            "so it is deinterlaced, at the same frame rate"
            if conversion.deinterlaces
            else "and its fields are run as one picture"
        )
    if result.size != conversion.size:
        sizes = [f"{width}×{height}" for width, height in (conversion.size, result.size)]
        yield f"{result.storage.name} needs even sizes, so the odd {sizes[0]} is padded to {sizes[1]}"
    if result.storage.bits < clip.storage.bits or result.storage.steps > clip.storage.steps:
        yield f"{clip.storage.name} becomes {conversion.encoder.pixel_format}; see --pixel-format"
    if clip.has_alpha:
        yield "its transparency is left out"
    if clip.has_dynamic_hdr:
        yield "its HDR10+ or Dolby Vision metadata is left out"
    if clip.tags.matrix not in (RGB, *SHARES):
        yield "its colour matrix is kept, but the model sees it as BT.709"
