"""An open video file: its packets, and its frames in order of time."""

import os
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Self

import av
from av.stream import Disposition

from d4r.errors import InputError
from d4r.graph.output_size import check_output_size
from d4r.media.video.clip import clip_of, graph_of

ANY_TEXT: dict[str, Any] = {"metadata_errors": "surrogateescape"} if av.__version__ < "19" else {}
"""This lets tags through that are not UTF-8, as PyAV does unasked from version 19."""
_RETREAT_SECONDS = 12
_JUMP_SECONDS = 1


class Timed(NamedTuple):
    frame: av.VideoFrame
    time: int
    duration: int


class Rising:
    """Makes a track's times rise. After a jump back, as at a splice, they go on from where they were."""

    def __init__(self, tick: float) -> None:
        self._jump, self._shift = _JUMP_SECONDS / tick, 0
        self._last: int | None = None
        self._next = 0

    @property
    def has_jumped(self) -> bool:
        return bool(self._shift)

    def __call__(self, time: int | None, duration: int) -> int:
        if time is None:
            time = self._next - self._shift
        if self._last is not None and time + self._shift < self._last - self._jump:
            self._shift = self._next - time
        time += self._shift
        self._last = time if self._last is None else max(time, self._last + 1)
        self._next = self._last + duration
        return self._last


def is_cover(stream: Any) -> bool:
    return bool(stream.disposition & Disposition.attached_pic)


class Source:
    """`name` is for messages. A pipe comes as `content`, and cannot seek."""

    def __init__(self, name: Path, content: BinaryIO | None = None) -> None:
        self.name, self._content = name, content
        self._open()
        try:
            self._read: deque[Any] = deque()
            with self._reading():
                self.clip = clip_of(self.stream, self._first_frame())
            self.covers = {
                each.stream.index: bytes(each) for each in self._read if is_cover(each.stream) and each.size
            }
        except BaseException:
            self.close()
            raise

    def _open(self) -> None:
        with self._reading():
            self.container: Any = av.open(
                self._content or f"file:{os.fspath(self.name)}",
                "r",
                container_options={"protocol_whitelist": "file"},
                **ANY_TEXT,
            )
        moving = [each for each in self.container.streams.video if not is_cover(each)]
        if not moving or not moving[0].codec_context:
            self.close()
            raise InputError(f"cannot read {self.name}: it holds no picture or video in a known format")
        self.stream = moving[0]
        self.stream.codec_context.thread_type = "AUTO"

    def close(self) -> None:
        self.container.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @contextmanager
    def _reading(self, advice: Callable[[], str] = str) -> Iterator[None]:
        try:
            yield
        except av.FFmpegError as error:
            reason = error.strerror
            if not isinstance(error, FileNotFoundError | PermissionError):
                reason = f"it is damaged or in an unknown format ({reason})"
            raise InputError(f"cannot read {self.name}: {reason}{advice()}") from None

    def _first_frame(self) -> av.VideoFrame:
        """The packets that this takes are kept, to be read again."""
        check_output_size(self.stream.codec_context.width, self.stream.codec_context.height)
        for packet in self.container.demux():
            self._read.append(packet)
            if packet.stream is self.stream:
                with suppress(av.InvalidDataError):  # A recording may start between key frames.
                    for frame in packet.decode():
                        self.stream.codec_context.flush_buffers()
                        return frame  # type: ignore[no-any-return]
        remedy = "; an MP4 may need to be given as a file" if self._content else ""
        raise InputError(
            f"cannot read {self.name}: it is damaged or in an unknown format (no frames){remedy}"
        )

    @property
    def start_seconds(self) -> float:
        """The time at which a player's clock starts."""
        return max(0.0, float((self.container.start_time or 0) / av.time_base))

    def packets(self) -> Iterator[Any]:
        """Yield the packets of all streams, from the current position."""
        with self._reading():
            replayed = (self._read.popleft() for _ in range(len(self._read)))
            yield from (each for each in chain(replayed, self.container.demux()) if each.size)

    def seek(self, time: int | None) -> None:
        """Seek to a key frame before that time, as well as the format can, or exactly to the start."""
        self._read.clear()
        if time is not None:
            with suppress(av.FFmpegError):
                return self.container.seek(time, stream=self.stream)  # type: ignore[no-any-return]
        self.close()
        return self._open()

    def frames(
        self, start: int | None = None, other: Callable[[Any], object] | None = None
    ) -> Iterator[Timed]:
        """Decode from the current position, or from before `start`. `other` gets other streams' packets."""
        if start is None:
            yield from self._decoded(other)
            return
        for place in (start - 1, start - round(_RETREAT_SECONDS / self.clip.tick)):
            self.seek(place)
            frames = self._decoded(other)
            first = next(frames, None)
            if first and first.time < start and first.frame.key_frame:
                yield from chain([first], frames)
                return
        self.seek(None)
        yield from self._decoded(other)

    def _decoded(self, other: Callable[[Any], object] | None) -> Iterator[Timed]:
        rising, time = Rising(float(self.clip.tick)), None

        def advice() -> str:
            seconds = float((time or 0) * self.clip.tick) - self.start_seconds
            return f" after {seconds:.2f} s; --start or --end can leave that out"

        with self._reading(advice):
            for packet in chain(self.packets(), [None]):
                if packet is not None and packet.stream is not self.stream:
                    if other:
                        other(packet)
                    continue
                try:
                    frames = self.stream.codec_context.decode(packet)
                except av.InvalidDataError:
                    if time is None:
                        continue
                    raise
                for frame in frames:
                    duration = frame.duration or self.clip.frame_ticks
                    time = rising(frame.best_effort_timestamp, duration)
                    yield Timed(frame, time, duration)


def deinterlaced(frames: Iterator[Timed]) -> Iterator[Timed]:
    """Yield one whole frame for each pair of fields, at the same time."""
    graph, waiting = None, deque[Timed]()
    for number, each in enumerate(chain(frames, [None])):
        if each:
            graph = graph or graph_of(each.frame, "bwdif", "mode=send_frame")
            each.frame.pts = number
            waiting.append(each)
        if graph:
            graph.push(each and each.frame)
            with suppress(BlockingIOError, EOFError):
                while True:
                    frame = graph.pull()
                    yield waiting.popleft()._replace(frame=frame)
