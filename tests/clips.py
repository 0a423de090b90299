"""Small videos, made and read with PyAV alone."""

from fractions import Fraction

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


def write_clip(
    path, frames, *, codec="libx264", times=None, tick=Fraction(1, 25), options=(), extras=None, **settings
):
    """`extras` may add streams to the file, and returns their packets."""
    frames = [moving(number) for number in range(frames)] if isinstance(frames, int) else frames
    with av.open(str(path), "w") as file:
        stream = file.add_stream(
            codec, 25, dict(options), time_base=tick, width=frames[0].width, height=frames[0].height
        )
        stream.codec_context.pix_fmt = frames[0].format.name
        for name, value in settings.items():
            setattr(stream.codec_context, name, value)
        packets = list(extras(file)) if extras else []
        for frame, time in zip(frames, times or range(len(frames)), strict=True):
            frame.pts, frame.time_base = time, tick
            packets += stream.encode(frame)
        file.mux(sorted(packets + stream.encode(), key=lambda each: each.dts * each.time_base))


def sound(file, codec):
    return tone(file.add_stream(codec, 48000, layout="mono"))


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
