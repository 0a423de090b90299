"""Small videos, made and read with PyAV alone."""

from fractions import Fraction
from pathlib import Path

import av
import numpy as np


def frame_of(codes, size=(32, 24), pixel_format="yuv420p"):
    """Each plane's code may be a number or a function of x and y."""
    frame = av.VideoFrame(*size, pixel_format)
    for plane, code in zip(planes(frame), codes, strict=False):
        plane[...] = code(*np.meshgrid(*map(np.arange, plane.shape[::-1]))) if callable(code) else code
    return frame


def planes(frame):
    dtype = np.dtype(np.uint8 if frame.format.components[0].bits == 8 else np.uint16)
    return [
        np.ndarray((each.height, each.width), dtype, each, strides=(each.line_size, dtype.itemsize))
        for each in frame.planes
    ]


def moving(number, size=(32, 24), pixel_format="yuv420p"):
    return frame_of(
        (lambda x, y: 120 + 90 * np.sin((x + number) / 3) * np.cos(y / 4), 90 + number % 60, 140),
        size,
        pixel_format,
    )


def counting(numbers, size=(32, 24)):
    """Flat frames, whose numbers `counted` reads back."""
    return [frame_of((20 + 2 * number, 128, 128), size) for number in numbers]


def counted(frames):
    return [round((np.median(planes(each)[0]) - 20) / 2) for each in frames]


def write_clip(
    path,
    frames,
    *,
    codec="libx264",
    times=None,
    tick=Fraction(1, 25),
    rate=25,
    options=(),
    muxing=(),
    extras=None,
    **settings,
):
    """`extras` may add streams to the file, and returns their packets."""
    frames = [moving(number) for number in range(frames)] if isinstance(frames, int) else frames
    with av.open(str(path), "w", container_options=dict(muxing)) as file:
        stream = file.add_stream(
            codec, rate, dict(options), time_base=tick, width=frames[0].width, height=frames[0].height
        )
        stream.codec_context.pix_fmt = frames[0].format.name
        for name, value in settings.items():
            setattr(stream.codec_context, name, value)
        packets = list(extras(file)) if extras else []
        for frame, time in zip(frames, times or range(len(frames)), strict=True):
            frame.pts, frame.time_base = time, tick
            packets += stream.encode(frame)
        file.mux(sorted(packets + stream.encode(), key=lambda each: each.dts * each.time_base))


def splice(path, *parts):
    """Write clips end to end, as a recorder does. Each part is a dict of `write_clip`'s arguments."""
    content = b""
    for part in parts:
        write_clip(path, **part)
        content += Path(path).read_bytes()
    Path(path).write_bytes(content)


def sound(file, codec, start=0.0, seconds=1.0, rate=48000, layout="mono"):
    return tone(file.add_stream(codec, rate, layout=layout), start, seconds)


def subtitles(file, *cues):
    """Each cue is a start and an end in milliseconds, and a text."""
    Path("cues.srt").write_text("1\n00:00:00,000 --> 00:00:01,000\nx\n")
    with av.open("cues.srt") as template:
        stream = file.add_stream_from_template(template.streams[0])
    for start, end, text in cues:
        packet = av.Packet(text.encode())
        packet.pts, packet.dts, packet.duration = start, start, end - start
        packet.stream, packet.time_base = stream, Fraction(1, 1000)
        yield packet


def tone(stream, start=0.0, seconds=1.0):
    packets = []
    for first in range(round(start * 48000), round((start + seconds) * 48000), 4800):
        wave = np.sin(np.arange(first, first + 4800) / 20, dtype=np.float32)[None] / 2
        frame = av.AudioFrame.from_ndarray(wave, "flt", "mono")
        frame.sample_rate, frame.pts, frame.time_base = 48000, first, Fraction(1, 48000)
        packets += stream.encode(frame)
    return packets + stream.encode()


def read_clip(path):
    with av.open(str(path)) as file:
        return list(file.decode(video=0))


def times(frames):
    return [each.time for each in frames]


def pixels(frames):
    return [b"".join(plane.tobytes() for plane in planes(each)) for each in frames]


def packets_of(path, kind):
    """Each track's times and bytes."""
    with av.open(str(path)) as file:
        tracks = {each: [] for each in file.streams if each.type == kind}
        for packet in file.demux():
            if packet.size and packet.stream in tracks:
                tracks[packet.stream].append((float(packet.pts * packet.time_base), bytes(packet)))
        return list(tracks.values())


def same_frames(first, second):
    first, second = (
        [(each.time, each.to_ndarray().tobytes()) for each in read_clip(path)] for path in (first, second)
    )
    return bool(first) and first == second
