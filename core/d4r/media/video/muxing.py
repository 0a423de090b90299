"""Puts coded frames and the source's other tracks into one file."""

import io
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import av
import numpy as np

from d4r.errors import Error, InputError
from d4r.media.video.encoding import Coded, Encoder
from d4r.media.video.formats import UNKNOWN
from d4r.media.video.source import ANY_TEXT, Source, Timed
from d4r.media.video.tracks import Stretch, Way, chapters_within, copy_description

_FINEST_MOVIE_TICKS = 10_000_000

Others = Callable[[float], Iterable[Any]]
"""A function that gives the source's further packets, up to about so many of its seconds."""


def _video_stream(output: Any, encoder: Encoder) -> Any:
    """Add the video stream. Its encoder is opened only for the headers that it gives."""
    try:
        stream = output.add_stream(encoder.name)
    except ValueError:
        raise InputError(
            f"{encoder.container} cannot hold {encoder.name}; use .mkv, or another --codec"
        ) from None
    stream.time_base = encoder.clip.tick
    if stream.codec_context.codec.canonical_name == "hevc" and encoder.container in ("mp4", "mov"):
        stream.codec_context.codec_tag = "hvc1"  # Apple's players know no other.
    encoder.configure(stream.codec_context)
    stream.set_display_matrix(encoder.clip.display_matrix)
    return stream


def _packet(coded: Coded, stream: Any, encoder: Encoder) -> Any:
    packet: Any = av.Packet(coded.data)
    packet.pts, packet.dts, packet.duration, packet.is_keyframe, _ = coded
    packet.stream, packet.time_base = stream, encoder.clip.tick
    return packet


def _options(source: Source, container: str, *, is_pipe: bool) -> dict[str, str]:
    if container == "nut":
        return {}
    if container not in ("mp4", "mov"):
        return {"avoid_negative_ts": "disabled"}  # A shift for early sound would move every frame.
    # A track's late start is stored in the movie's own ticks.
    timed = [each for each in source.container.streams if each.type in ("video", "audio") and each.time_base]
    common = math.lcm(1000, *(each.time_base.denominator for each in timed))
    ticks = common if common <= _FINEST_MOVIE_TICKS else math.lcm(1000, source.clip.tick.denominator)
    flags = "frag_keyframe+delay_moov" if is_pipe else "faststart"
    return {"movflags": flags, "movie_timescale": str(min(ticks, _FINEST_MOVIE_TICKS))}


def write_video(
    file: Path | BinaryIO,
    source: Source,
    encoder: Encoder,
    frames: Iterable[Coded],
    ways: Mapping[int, Way],
    others: Others,
    stretch: Stretch,
) -> None:
    options = _options(source, encoder.container, is_pipe=not isinstance(file, Path))
    target = f"file:{file}" if isinstance(file, Path) else file
    output: Any = av.open(target, "w", encoder.container, container_options=options, **ANY_TEXT)
    try:
        stream = _video_stream(output, encoder)
        copy_description(source.stream, stream)
        copy_description(source.container, output)
        # Matroska wants attachments after the tracks.
        order = sorted(ways, key=lambda at: source.container.streams[at].type not in ("audio", "subtitle"))
        tracks = {at: ways[at](output, source.container.streams[at], stretch) for at in order}
        output.set_chapters(list(chapters_within(source, stretch)))

        def catch_up(seconds: float) -> None:
            for packet in others(seconds):
                if track := tracks.get(packet.stream.index):
                    track.take(packet)

        shift, latest = stretch.shift(encoder.clip.tick), -math.inf
        for coded in frames:
            # Each piece's encoder made up the times at which its first frames are decoded.
            latest = max(coded.decoded_at, latest + 1)
            catch_up(latest * float(encoder.clip.tick))
            output.mux(
                _packet(
                    coded._replace(time=coded.time - shift, decoded_at=int(latest) - shift), stream, encoder
                )
            )
        if latest == -math.inf:
            raise InputError(f"{source.name} has no frames between --start and --end")
        catch_up(math.inf)
        for track in tracks.values():
            track.finish()
        output.close()
    except av.FFmpegError as error:
        if isinstance(error, OSError):
            raise
        raise Error(
            f"the tracks of {source.name} could not be joined in {encoder.container} ({error.strerror})"
        ) from None
    finally:
        with suppress(av.FFmpegError, OSError):
            output.close()


def rehearse(encoder: Encoder) -> Iterator[str]:
    """Write one frame to memory and read it back. Refuse what fails, and name what was lost."""
    (frame, planes), wanted, file = encoder.new_frame(np.empty), encoder.clip, io.BytesIO()
    for plane in planes:
        plane[...] = 1 << wanted.storage.bits - 1
    try:
        with av.open(file, "w", encoder.container) as output:
            stream = _video_stream(output, encoder)
            for coded in encoder.encode([Timed(frame, 0, wanted.frame_ticks)]):
                output.mux(_packet(coded, stream, encoder))
    except av.FFmpegError as error:
        raise InputError(
            f"{encoder.container} cannot hold {encoder.name} ({error.strerror}); use .mkv, or another --codec"
        ) from None
    file.seek(0)
    with Source(Path("a trial of the result"), file) as trial:
        found = trial.clip
    colours = zip(wanted.tags[:4], found.tags[:4], (None, None, UNKNOWN, UNKNOWN), strict=True)
    losses = {
        "colour tags": any(ours not in (its, blank) for ours, its, blank in colours),
        "aspect ratio": abs(found.pixel_aspect / wanted.pixel_aspect - 1) > 0.005,
        "rotation": wanted.display_matrix and not found.display_matrix,
        "mastering display": wanted.mastering and not found.mastering,
        "light levels": wanted.light_levels and not found.light_levels,
    }
    if lost := [name for name, is_lost in losses.items() if is_lost]:
        yield f"{encoder.name} in {encoder.container} drops the {', '.join(lost)}; try --codec hevc in .mp4"
