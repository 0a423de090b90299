"""Times a video through `d4r run` beside each of its stages alone, and measures the command's peak memory.

    python benchmarks/files.py --video bigbuckbunny_720p.mp4 -m realesr-animevideov3-x2.param
    python benchmarks/files.py --large

The targets are for a 720p clip and a Compact-sized 2× model on an H100. Peak memory needs Unix.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Iterable
from itertools import count, cycle, islice
from pathlib import Path

import av
import numpy as np

import d4r
from d4r.engine.frames import Planes
from d4r.media import Encoding
from d4r.media.pictures import Bitmap, write_picture
from d4r.media.video.clip import new_frame
from d4r.media.video.encoding import choose_encoder
from d4r.media.video.formats import planes_of
from d4r.media.video.source import Source
from d4r.tools.probes import natural_picture
from gpu_rate import gpu_seconds
from reporting import report

TIMES = 10


def command(*arguments: object, **pipes: object) -> tuple[str, float]:
    """What it says, and its peak memory in MB."""
    words = [sys.executable, "-m", "d4r", "run", *map(str, arguments), "--overwrite"]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True, **pipes) as child:
        said = child.stderr.read()
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise SystemExit(said)
    return said, usage.ru_maxrss * 1024 / 1e6


def repeated(path: Path, result: Path) -> int:
    with Source(path) as source, av.open(str(result), "w") as file:
        stream = file.add_stream_from_template(source.demuxer.film, opaque=True)
        packets = [each for each in source.packets() if each.stream is source.demuxer.film]
        length = round(len(packets) / source.clip.rate / source.demuxer.film.time_base)
        for turn in range(TIMES):
            for old in packets:
                new = av.Packet(bytes(old))
                new.pts, new.dts = old.pts + turn * length, old.dts + turn * length
                new.stream, new.time_base, new.is_keyframe = stream, old.time_base, old.is_keyframe
                file.mux(new)
    return TIMES * len(packets)


def rate(items: Iterable[object]) -> float:
    started, counter = time.perf_counter(), count()
    deque(zip(items, counter, strict=False), 0)
    return next(counter) / (time.perf_counter() - started)


def stages_alone(path: Path, frames: int, model: d4r.Model, backend: str) -> dict[str, float]:
    """Frames a second. The encoder has its frames at hand, and is never restarted."""
    with Source(path) as source:
        decoding = rate(source.frames())
    with Source(path) as source, d4r.Engine(model, backend) as engine:
        clip, decoded = source.clip, list(islice(source.frames(), frames // TIMES))
        encoder = choose_encoder(Encoding(), "mp4", clip, engine.sizing.of(*clip.size))
        made = [new_frame(encoder.clip, engine.allocate) for _ in decoded]
        results = [each._replace(frame=frame) for each, frame in zip(decoded, made, strict=True)]
        given = [Planes(planes_of(each.frame), clip.storage.yuv(clip.tags)) for each in decoded]
        wanted = [Planes(planes_of(each), encoder.clip.storage.yuv(encoder.clip.tags)) for each in made]
        deque(
            engine.pipeline((engine.prepare(a, out=b), None) for a, b in zip(given, wanted, strict=True)), 0
        )
    timed = (
        each._replace(time=at * clip.frame_ticks) for at, each in enumerate(islice(cycle(results), frames))
    )
    return {"decoding": decoding, "x264": rate(encoder.encode(timed))}


def video(path: Path, model: str, backend: str, folder: Path) -> None:
    def run(source: object, output: object, *options: str, **pipes: object) -> tuple[float, float]:
        said, peak = command(source, "-m", model, "-o", output, "--backend", backend, *options, **pipes)
        print(said, end="", file=sys.stderr)
        return float(said.partition(" frames a second")[0].split()[-1]), peak

    def through_pipes(times: int) -> tuple[float, float]:
        with (
            subprocess.Popen(["cat", header, *[body] * times], stdout=subprocess.PIPE) as writer,
            subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL) as reader,
        ):
            return run("-", "-", "--format", "y4m", stdin=writer.stdout, stdout=reader.stdin)

    long, result, header, body = (folder / each for each in ("long.mp4", "out.mp4", "header", "body"))
    frames = repeated(path, long)
    # The first run leaves the kernels in the cache, so that no compiler counts towards the memory.
    run(path, result, "--codec", "none")
    run(path, folder / "plain.y4m", "--scale", "1")
    with (folder / "plain.y4m").open("rb") as plain, body.open("wb") as rest:
        header.write_bytes(plain.readline())
        shutil.copyfileobj(plain, rest)
    runs = {
        "d4r run --codec none": [run(each, result, "--codec", "none") for each in (path, long)],
        "Y4M in and out through pipes": [through_pipes(each) for each in (1, TIMES)],
        "d4r run with x264": [run(each, result) for each in (path, long)],
    }
    # A child's peak memory starts from its parent's, so the device is opened here only now.
    alone = stages_alone(long, frames, d4r.load(model), backend)
    with Source(path) as source:
        alone["the GPU"] = 1 / gpu_seconds(model, backend, planes_of(source.first_frames[0].frame), 100)
    for name, figure in alone.items():
        report(f"{name} alone", figure, "fps")
    for (name, ((_, short_peak), (figure, peak))), bound in zip(
        runs.items(), ("the GPU", "the GPU", "x264"), strict=True
    ):
        report(name, figure, "fps", note=f"{figure / alone[bound]:.0%} of {bound} alone; target 90%")
        report(
            f"  peak memory at {TIMES} times the length",
            peak,
            "MB",
            round(1.1 * short_peak),
            f"{short_peak:.0f} at first",
        )


def large(model: str, backend: str, folder: Path) -> None:
    scale = d4r.load(model).scale
    side, small = 10_000 // scale, np.uint8(natural_picture(3, 500, 500) * 255)
    write_picture(folder / "small.tif", Bitmap(small))
    write_picture(folder / "large.tif", Bitmap(np.tile(small, (20 // scale + 1,) * 2 + (1,))[:side, :side]))
    idle, peak = (
        command(folder / name, "-m", model, "-o", folder / "out.jpg", "--backend", backend)[1]
        for name in ("small.tif", "large.tif")
    )
    report("the two pictures", 3 * side**2 * (1 + scale**2) / 1e6, "MB")
    report("peak memory, 100 megapixels", peak, "MB", note=f"{idle:.0f} MB for a small picture")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--video", type=Path)
    parser.add_argument("--large", action="store_true", help="make a picture of 100 megapixels")
    parser.add_argument("-m", "--model", default="bicubic")
    parser.add_argument("--backend", default="vulkan")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if arguments.large:
            large(arguments.model, arguments.backend, Path(folder))
        if arguments.video:
            video(arguments.video, arguments.model, arguments.backend, Path(folder))


if __name__ == "__main__":
    main()
