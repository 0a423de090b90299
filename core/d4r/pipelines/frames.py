"""A video's frames through the engine. Decoding and the device each have a thread; the caller encodes."""

import time
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from d4r.engine.frames import Frame, Planes
from d4r.media.threads import ahead
from d4r.media.video.encoding import Encoder
from d4r.media.video.formats import planes_of, storage_of
from d4r.media.video.pieces import Piece
from d4r.media.video.source import Source, Timed, deinterlaced
from d4r.pipelines.picture import RunContext

Item = TypeVar("Item")
_DECODED_AHEAD, _FINISHED_AHEAD = 4, 6


class Clocks:
    """The seconds for which each stage was busy, and not waiting for the one before it."""

    def __init__(self) -> None:
        self.seconds: Counter[str] = Counter()

    def timed(self, stage: str, items: Iterator[Item], sign: int = 1) -> Generator[Item, None, None]:
        try:
            while True:
                started = time.perf_counter()
                try:
                    item = next(items)
                except StopIteration:
                    return
                finally:
                    self.seconds[stage] += sign * (time.perf_counter() - started)  # type: ignore[assignment]
                yield item
                del item
        finally:
            if isinstance(items, Generator):
                items.close()

    def awaited(self, stage: str, items: Iterator[Item]) -> Generator[Item, None, None]:
        return self.timed(stage, items, -1)


@dataclass(frozen=True)
class Conversion:
    """What becomes of each frame."""

    encoder: Encoder
    size: tuple[int, int]
    """The result has this size before it is padded to suit its chroma."""
    deinterlaces: bool


def _within(
    source: Source, pieces: Sequence[Piece], conversion: Conversion, other: Callable[[Any], object] | None
) -> Iterator[tuple[Piece, int, Timed]]:
    """Yield each frame with its piece and its number. The pieces follow one another."""
    frames = source.frames(int(pieces[0].start) if pieces[0].can_seek else None, other)
    remaining = iter(pieces)
    piece, count = next(remaining), 0
    for each in deinterlaced(frames) if conversion.deinterlaces else frames:
        while each.time >= piece.stop:
            if not (following := next(remaining, None)):
                return
            piece, count = following, 0
        if each.time >= piece.start:
            yield piece, piece.number + count, each
            count += 1


def converted(
    context: RunContext,
    source: Source,
    pieces: Sequence[Piece],
    conversion: Conversion,
    clocks: Clocks,
    other: Callable[[Any], object] | None = None,
) -> Generator[tuple[Piece, Timed], None, None]:
    encoder, engine, (width, height) = conversion.encoder, context.engine, conversion.size
    yuv = encoder.clip.storage.yuv(encoder.clip.tags)

    def prepared() -> Iterator[tuple[Frame, tuple[Piece, Timed]]]:
        """A decoder keeps its frames for reference, so they are copied to where the device can read them."""
        for piece, number, each in _within(source, pieces, conversion, other):
            given = [engine.allocate(plane.shape, plane.dtype) for plane in planes_of(each.frame)]
            for kept, plane in zip(given, planes_of(each.frame), strict=True):
                kept[...] = plane
            result, (luma, *chroma) = encoder.new_frame(engine.allocate)
            values = {
                "frame_num": number,
                **context.settings.values,
                "t": float(each.time * source.clip.tick),
            }
            frame = engine.prepare(
                Planes(given, storage_of(each.frame.format.name).yuv(source.clip.tags)),
                {**values, **context.extra_inputs},
                out=Planes([luma[:height, :width], *chroma], yuv),
            )
            yield frame, (piece, each._replace(frame=result))

    decoded = ahead(clocks.timed("decoding", prepared()), _DECODED_AHEAD)

    def finished() -> Iterator[tuple[Piece, Timed]]:
        try:
            for piece, each in engine.pipeline(clocks.awaited("device", decoded)):
                if conversion.size != encoder.clip.size:
                    luma = planes_of(each.frame)[0]
                    luma[:height, width:] = luma[:height, width - 1 : width]
                    luma[height:] = luma[height - 1]
                yield piece, each
        finally:
            decoded.close()

    return ahead(clocks.timed("device", finished()), _FINISHED_AHEAD)
