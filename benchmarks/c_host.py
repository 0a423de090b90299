"""Times the C host beside d4r's own GPU time, and checks that their results are the same bytes.

    python benchmarks/c_host.py --headers .tools/include

It needs a C compiler and Vulkan's loader. The targets are for 1280×720 on an H100. A frame in the host's own
buffers does the work that d4r's time counts. One between images also goes through views, or copies.
"""

import argparse
import os
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import d4r
from d4r.exports import c
from d4r.exports.c.formats import FORMATS
from d4r.exports.c.variant import PORTS
from d4r.files import write_folder
from d4r.tools.timing import measure, sample_frame
from reporting import report

EXAMPLE = Path(__file__).resolve().parents[1] / "examples/c"
MOST_OVERHEAD, MOST_RECORDING_MICROSECONDS = 1.05, 100
PLACES = {
    "computing": "own buffers, compute queue",
    "own": "own buffers",
    "views": "views",
    "images": "images",
}
RENDERED = {
    **dict.fromkeys(("color", "output"), "R16G16B16A16_SFLOAT"),
    **{"motion": "R16G16_SFLOAT", "depth": "D32_SFLOAT"},
}


def build(folder: Path, headers: Path | None) -> None:
    sources = [Path(__file__).with_suffix(".c"), EXAMPLE / "gpu.c", folder / "d4r.c"]
    includes = [f"-I{each}" for each in (folder, EXAMPLE, headers) if each]
    # A machine with no development files has only the loader's versioned name, and perhaps only on this path.
    paths = [f"-L{each}" for each in os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep) if each]
    command = [os.environ.get("CC", "gcc"), "-std=c99", "-O2", *includes, *sources, *paths]
    subprocess.run([*command, "-l:libvulkan.so.1", "-lm", "-o", folder / "c_host"], check=True)


def time_host(
    folder: Path,
    place: str,
    frames: int,
    formats: dict[str, str],
    given: dict[str, Any],
    expected: np.ndarray,
) -> tuple[float, float, str]:
    """Return the median milliseconds on the GPU and of recording, and a note."""
    for port in formats.keys() - {"output"}:
        given[port].tofile(folder / str(PORTS.index(port)))
    numbers = [FORMATS[formats[port]].number if port in formats else 0 for port in PORTS]
    arguments = [c.MODEL_FILE, place, frames, *given.get("jitter", (0, 0)), *numbers, expected.nbytes]
    target, *rows = subprocess.check_output(
        ["./c_host", *map(str, arguments)], cwd=folder, text=True
    ).splitlines()
    # Even and odd temporal frames differ, so d4r's time is that of one of each.
    gpu, recording = np.median(np.loadtxt(rows).reshape(-1, 2, 2).mean(axis=1), axis=0)
    is_same = (folder / "result").read_bytes() == expected.tobytes()
    return gpu, recording, f"{target}, {'the same bytes' if is_same else 'OTHER BYTES'}"


def with_alpha(picture: np.ndarray) -> np.ndarray:
    return np.pad(picture, ((0, 0), (0, 0), (0, 4 - picture.shape[2])), constant_values=255)


def compare(name: str, size: tuple[int, int], frames: int, headers: Path | None, targets: list[str]) -> None:
    model = d4r.load(name)
    with d4r.Engine(model, "vulkan") as engine:
        given = sample_frame(engine, *size)
        expected = engine.run(**given).copy()
        own = measure(engine, *size, frames, wall_time=False).gpu_milliseconds
        report(f"{model.name}: d4r's GPU time", own, "ms", note=engine.device_name)
    if model.is_temporal:
        cases = [(place, RENDERED, given, expected) for place in PLACES]
    else:
        rgb, rgba = (dict.fromkeys(("color", "output"), each) for each in ("R8G8B8_UNORM", "R8G8B8A8_UNORM"))
        cases = [("own", rgb, {"color": given["image"]}, expected)]
        cases += [
            (place, rgba, {"color": with_alpha(given["image"])}, with_alpha(expected)) for place in PLACES
        ]
    with tempfile.TemporaryDirectory() as scratch:
        write_folder(folder := Path(scratch), c.files(c.compile_model(model, size, targets=targets)))
        build(folder, headers)
        for place, formats, *arrays in cases:
            gpu, recording, note = time_host(folder, place, 2 * frames, formats, *arrays)
            what = f"  {formats['color']}, {PLACES[place]}"
            report(what, gpu, "ms", round(own * MOST_OVERHEAD, 3), f"{gpu / own:.3f}× d4r's; {note}")
            report("    recording a frame", recording * 1e3, "µs", MOST_RECORDING_MICROSECONDS)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="*", default=["picture", "temporal"])
    parser.add_argument("--headers", type=Path, help="the folder that holds vulkan/ and vk_video/")
    parser.add_argument("--size", type=int, nargs=2, default=(1280, 720), metavar=("WIDTH", "HEIGHT"))
    parser.add_argument("--frames", type=int, default=100)
    parser.add_argument("--target", action="append", default=[], help="export only for this kind of device")
    arguments = parser.parse_args()
    for name in arguments.models:
        compare(name, tuple(arguments.size), arguments.frames, arguments.headers, arguments.target)


if __name__ == "__main__":
    main()
