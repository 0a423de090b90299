"""Puts coded frames and the source's other tracks into one file."""

import io
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, BinaryIO

import av
import numpy as np

from d4r.errors import Error, InputError
from d4r.media.video import matroska
from d4r.media.video.clip import Timed, new_frame
from d4r.media.video.companions import Companions
from d4r.media.video.demuxing import ANY_TEXT
from d4r.media.video.encoding import Coded, Encoder
from d4r.media.video.formats import UNKNOWN, arrays_of
from d4r.media.video.source import Source
from d4r.media.video.tracks import Stretch

Others = Callable[[float], Iterable[Any]]
"""A function that gives the source's further packets, up to about so many of its seconds."""


def _misfit(encoder: Encoder) -> InputError:
    return InputError(f"{encoder.container} cannot hold {encoder.name}; use .mkv, or another --codec")


def _video_stream(output: Any, encoder: Encoder) -> Any:
    """Add the video stream. Its encoder is opened only for the headers that it gives."""
    try:
        stream = output.add_stream(encoder.name)
    except ValueError:
        raise _misfit(encoder) from None
    stream.time_base = encoder.clip.tick
    if stream.codec_context.codec.canonical_name == "hevc" and encoder.container in ("mp4", "mov"):
        stream.codec_context.codec_tag = "hvc1"  # Apple's players know no other.
    encoder.configure(stream.codec_context)
    stream.set_display_matrix(encoder.clip.display_matrix)
    return stream


def _options(container: str, companions: Companions | None, *, is_file: bool) -> dict[str, str]:
    if container == "nut":
        return {}
    if container not in ("mp4", "mov"):
        return {"avoid_negative_ts": "disabled"}  # A shift for early sound would move every frame.
    flags = "faststart" if is_file else "frag_keyframe+delay_moov"
    if not companions:
        return {"movflags": flags}
    flags += "+use_metadata_tags" * companions.has_keyed_tags
    return {"movflags": flags, "movie_timescale": str(companions.movie_ticks)}


def write_video(
    file: Path | BinaryIO,
    encoder: Encoder,
    frames: Iterable[Coded],
    stretch: Stretch,
    companions: Companions | None = None,
    others: Others = lambda seconds: (),
) -> None:
    clip, container = encoder.clip, encoder.container
    options = _options(container, companions, is_file=isinstance(file, Path))
    with ExitStack() as stack:
        target: Any = f"file:{file}" if isinstance(file, Path) else file
        if needs_aspect := container in ("matroska", "webm") and clip.pixel_aspect != 1:
            opened = stack.enter_context(file.open("wb")) if isinstance(file, Path) else file
            target, options = matroska.WithAspect(opened, clip), options | matroska.OPTIONS
        output: Any = av.open(target, "w", container, container_options=options, **ANY_TEXT)
        try:
            stream = _video_stream(output, encoder)
            tracks = companions.add_to(output, stream, stretch) if companions else {}
            stream.metadata.update(matroska.TRACK_TAGS if needs_aspect else {})

            def catch_up(seconds: float) -> None:
                for packet in others(seconds):
                    if track := tracks.get(packet.stream.index):
                        track.take(packet)

            shift, latest = stretch.shift(clip.tick), -math.inf
            for coded in frames:
                # Each piece's encoder made up the times at which its first frames are decoded.
                latest = max(coded.decoded_at, latest + 1)
                catch_up(latest * float(clip.tick))
                time = max(coded.time, int(latest))
                packet = coded._replace(time=time - shift, decoded_at=int(latest) - shift).packet()
                packet.stream, packet.time_base = stream, clip.tick
                output.mux(packet)
            catch_up(math.inf)
            for track in tracks.values():
                track.finish()
            output.close()
        except av.FFmpegError as error:
            if isinstance(error, OSError):
                raise
            raise MuxError(f"the tracks could not be joined in {container} ({error.strerror})") from None
        finally:
            with suppress(av.FFmpegError, OSError):
                output.close()


class MuxError(Error):
    pass


def rehearse(encoder: Encoder) -> Iterator[str]:
    """Write one frame to memory and read it back. Refuse what fails, and name what was lost."""
    wanted, file = encoder.clip, io.BytesIO()
    frame = new_frame(wanted, np.empty)
    for plane in arrays_of(frame):
        plane[...] = 1 << wanted.storage.bits - 1
    try:
        write_video(file, encoder, encoder.encode([Timed(frame, 0, wanted.frame_ticks, wanted)]), Stretch())
    except MuxError:
        raise _misfit(encoder) from None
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
