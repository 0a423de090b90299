"""FFmpeg's video filters, and its log, which tell what PyAV has no attribute for."""

import logging
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import av
import av.logging

_level_lock = threading.Lock()


class Filters:
    """A chain of filters, each as `name=settings`, for frames like the given one."""

    def __init__(self, like: av.VideoFrame, *steps: str) -> None:
        self._graph: Any = av.filter.Graph()
        self._graph.threads = 0 if any(each.startswith("bwdif") for each in steps) else 1
        source = self._graph.add(
            "buffer",
            f"video_size={like.width}x{like.height}:pix_fmt={like.format.name}:time_base=1/1000:"
            f"colorspace={like.colorspace}:range={like.color_range}",
        )
        chain = (self._graph.add(*each.split("=", 1)) for each in steps)
        self._graph.link_nodes(source, *chain, self._graph.add("buffersink")).configure()

    def __call__(self, frame: av.VideoFrame | None) -> list[av.VideoFrame]:
        """Return the frames that are ready after this one. None ends the stream."""
        self._graph.push(frame)
        ready = []
        with suppress(BlockingIOError, EOFError):
            while True:
                ready.append(self._graph.pull())
        return ready


def log_errors() -> None:
    """From here on, FFmpeg's errors reach a `Capture` in their thread, and are otherwise dropped."""
    logging.getLogger("libav").setLevel(logging.CRITICAL + 1)
    with _level_lock:
        av.logging.set_level(av.logging.ERROR)
        av.logging.set_skip_repeated(False)


@contextmanager
def _verbose() -> Iterator[list[Any]]:
    with _level_lock, av.logging.Capture() as lines:
        level = av.logging.get_level()
        av.logging.set_level(av.logging.INFO)
        av.logging.set_skip_repeated(False)
        try:
            yield lines
        finally:
            av.logging.set_level(level)


def shown(frame: av.VideoFrame) -> str:
    """Return what `showinfo` says of a frame."""
    with _verbose() as lines:
        Filters(frame, "showinfo=checksum=0")(frame)
    return "".join(text for *_, text in lines)


def stream_count(container: Any) -> int:
    """Count an open file's streams, with those that were found after PyAV had listed them."""
    with _verbose():
        return len({*re.findall(r"Stream #\d+:(\d+)", container.dumps_format())})
