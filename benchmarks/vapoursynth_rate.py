"""Times a 720p YUV420P8 clip through vspipe beside the GPU's own time, and measures vspipe's peak memory.

    python benchmarks/vapoursynth_rate.py realesr-animevideov3-x2.param VSPIPE

vspipe's Python must have d4r. The targets are for a Compact-sized 2× model on an H100. It needs Unix.
"""

import argparse
import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from gpu_rate import gpu_seconds, sample_planes
from reporting import report

TIMES, TIMED_FRAMES = 10, 100

# The clock starts a fifth of the way in, after the kernels are compiled and the GPU has raised its clocks.
SCRIPT = """
import sys, time
import numpy as np
import vapoursynth as vs
from d4r.vapoursynth import apply

planes, length, times = list(np.load(picture).values()), int(frames), {}
blank = vs.core.std.BlankClip(None, *planes[0].shape[::-1], vs.YUV420P8, 1)
still = blank.get_frame(0).copy()
for at, plane in enumerate(planes):
    np.asarray(still[at])[...] = plane
clip = apply(blank.std.ModifyFrame(blank, lambda n, f: still) * length, model, backend=backend)

def timed(number):
    def note(n, f):
        times[number] = time.perf_counter()
        if len(times) == 2:
            print("rate", (last - first) / (times[last] - times[first]), file=sys.stderr, flush=True)
        return f
    return clip[number].std.ModifyFrame(clip[number], note)

first, last = length // 5, length - 1
vs.core.std.Splice([clip[:first], timed(first), clip[first + 1 : last], timed(last)]).set_output()
"""


def vspipe(command: list[str], frames: int, *, piped: bool = False) -> tuple[float, float]:
    """Frames a second, and peak memory in MB. The frames go to the null device, directly or through `cat`."""
    words = [*command, "--arg", f"frames={frames}", "--container", "y4m", "-" if piped else os.devnull]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as child:
        reader = subprocess.Popen(["cat"], stdin=child.stdout, stdout=subprocess.DEVNULL)
        said = child.stderr.read()
        _, status, usage = os.wait4(child.pid, 0)
        reader.wait()
    if status:
        raise SystemExit(said)
    return float(said.partition("rate ")[2].split()[0]), usage.ru_maxrss * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("vspipe")
    parser.add_argument("--backend", default="vulkan")
    parser.add_argument("--frames", type=int, default=500, help="the length of the shorter clip")
    parser.add_argument("--size", type=int, nargs=2, default=(1280, 720))
    arguments = parser.parse_args()
    planes, frames = sample_planes(*arguments.size), arguments.frames
    with tempfile.TemporaryDirectory() as folder:
        script, picture = Path(folder, "clip.vpy"), Path(folder, "picture.npz")
        script.write_text(SCRIPT)
        np.savez(picture, *planes)
        # vspipe works in the script's folder.
        model = Path(arguments.model).resolve() if Path(arguments.model).exists() else arguments.model
        given = {"model": model, "backend": arguments.backend, "picture": picture}
        command = [arguments.vspipe, *(word for name in given for word in ("--arg", f"{name}={given[name]}"))]
        command.append(str(script))
        # This run also leaves the kernels in the cache, so that no compiler counts towards the memory.
        piped, _ = vspipe(command, 2 * frames, piped=True)
        (_, short_peak), (rate, long_peak) = vspipe(command, frames), vspipe(command, TIMES * frames)
    # A child's peak memory starts from its parent's, so the device is opened here only now.
    allowed = 1 / gpu_seconds(arguments.model, arguments.backend, planes, min(frames, TIMED_FRAMES))
    report("what the GPU time allows", allowed, "fps", note=f"{1e3 / allowed:.2f} ms a frame")
    report("vspipe", rate, "fps", note=f"{rate / allowed:.0%} of that; target 90%")
    report("vspipe into a pipe", piped, "fps", note=f"{piped / allowed:.0%} of that")
    report("peak memory", short_peak, "MB")
    report(f"peak memory at {TIMES} times the length", long_peak, "MB", round(1.1 * short_peak))


if __name__ == "__main__":
    main()
