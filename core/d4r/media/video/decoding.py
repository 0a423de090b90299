"""Decodes the film's packets, and goes on after those that are damaged."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

import av

_WITH_ALPHA = {"vp8": "libvpx", "vp9": "libvpx-vp9"}
"""FFmpeg's own decoders pass over the transparency that Matroska stores beside these."""
_MOST_KEPT_BYTES = 32 << 20


def new_decoder(film: Any) -> Any:
    """Return a decoder with one thread, apart from the stream's own."""
    own = film.codec_context
    decoder: Any = av.CodecContext.create(_WITH_ALPHA[own.name] if hides_alpha(film) else own.name, "r")
    decoder.extradata, decoder.width, decoder.height = own.extradata, own.width, own.height
    decoder.codec_tag, decoder.bits_per_coded_sample = own.codec_tag, own.bits_per_coded_sample
    for name in ("colorspace", "color_range", "color_primaries", "color_trc"):
        setattr(decoder, name, getattr(own, name))
    if own.pix_fmt and not hides_alpha(film):
        decoder.pix_fmt = own.pix_fmt
    return _configured(decoder, "SLICE")


def decoder_for(film: Any) -> Any:
    """Return the stream's fastest decoder, ready for a key frame."""
    if hides_alpha(film):
        return new_decoder(film)
    decoder = film.codec_context
    decoder.flush_buffers()
    return decoder if decoder.is_open else _configured(decoder, "AUTO")


def _configured(decoder: Any, threads: str) -> Any:
    """Unless it is told otherwise, HEVC's decoder holds back all that leans on a lost frame."""
    decoder.thread_type = threads
    if decoder.name == "hevc":
        decoder.flags |= av.codec.context.Flags.output_corrupt
    return decoder


def hides_alpha(film: Any) -> bool:
    tags = {name.lower(): text for name, text in film.metadata.items()}
    return tags.get("alpha_mode") == "1" and film.codec_context.name in _WITH_ALPHA


def decoded(
    film: Any, decoder: Any, packets: Iterable[Any], fail: Callable[[], None]
) -> Iterator[av.VideoFrame]:
    """`fail` is called for each packet that is refused, in its place among the frames."""
    kept: deque[list[Any]] = deque([[]], 2)
    """These are the packets from each of the last two key frames."""
    kept_bytes, latest, is_refused = 0, None, False
    sequence = b""
    for packet in packets:
        if packet.is_keyframe:
            kept.append([])
            kept_bytes = 0
            earlier, sequence = sequence, _sequence_of(decoder, packet) or sequence
            if earlier and earlier != sequence:
                with suppress(av.FFmpegError):
                    yield from decoder.decode(None)
                decoder.flush_buffers()
        kept_bytes += packet.size
        if kept_bytes < _MOST_KEPT_BYTES:
            kept[-1].append(packet)
        try:
            frames = decoder.decode(packet)
        except av.FFmpegError:
            fail()
            continue
        for frame in frames:
            latest = frame.pts
            yield frame
    try:
        frames = decoder.decode(None)
    except av.FFmpegError:
        frames, is_refused = [], True
    for frame in frames:
        latest = frame.pts
        yield frame
    # Threads report an error late, and PyAV then drops all that they still hold. So the end is done again.
    tail = [packet for group in kept for packet in group]
    shown = [each.pts for each in tail if each.pts is not None and not each.is_discard]
    is_short = latest is not None and max(shown, default=latest) > latest
    if (is_refused or is_short) and decoder.thread_type.name != "SLICE":
        yield from _again(film, tail, latest, fail)
    if is_refused:
        fail()


def _sequence_of(decoder: Any, packet: Any) -> bytes:
    """MPEG-2's decoder forgets the frame that it holds when these bytes, of size and shape, change."""
    head = bytes(memoryview(packet)[:8]) if decoder.name in ("mpeg1video", "mpeg2video") else b""
    return head if head.startswith(b"\0\0\1\xb3") else b""


def _again(film: Any, packets: list[Any], latest: int | None, fail: Callable[[], None]) -> Iterator[Any]:
    decoder = new_decoder(film)
    for packet in [*packets, None]:
        try:
            frames = decoder.decode(packet)
        except av.FFmpegError:
            if packet is None or latest is None or (packet.pts or 0) > latest:
                fail()
            continue
        yield from (each for each in frames if latest is None or (each.pts or 0) > latest)
