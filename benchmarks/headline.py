"""Times a Compact model's start, and its work on the GPU beside its peers', on the same card.

    python benchmarks/headline.py realesr-animevideov3.pth

The targets are for that model at 1280×720 on an H100. Peers need `torch` with CUDA, and `ncnn`.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import d4r
import peers
from reporting import report, report_peer, time_d4r

FIRST_RESULT = """
import sys, numpy, d4r
model = d4r.load(sys.argv[1])
engine = d4r.Engine(model, "vulkan")
engine.run(numpy.full((int(sys.argv[3]), int(sys.argv[2]), model.input_channels), 128, "uint8"))
print(flush=True)
"""


def seconds_to_first_result(path: str, size: tuple[int, int], cache: str) -> float:
    """From starting the interpreter. On Linux, `cache` holds the driver's shader cache as well as ours."""
    command = [sys.executable, "-c", FIRST_RESULT, path, *map(str, size)]
    started = time.perf_counter()
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, env=os.environ | {"XDG_CACHE_HOME": cache}
    ) as child:
        if not child.stdout.readline():
            raise RuntimeError("the process gave no result")
        return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("--size", type=int, nargs=2, default=(1280, 720), metavar=("WIDTH", "HEIGHT"))
    parser.add_argument("--frames", type=int, default=100)
    arguments = parser.parse_args()
    model, size, frames = d4r.load(arguments.model), tuple(arguments.size), arguments.frames

    with tempfile.TemporaryDirectory() as cache:
        cold, *warm = (seconds_to_first_result(arguments.model, size, cache) for _ in range(6))
    report("start to first result, cold", cold, "s", 5)
    report("start to first result, caches warm", statistics.median(warm), "s", 1)

    fastest = time_d4r(model, size, frames, "vulkan")
    report("vulkan, GPU time", fastest.gpu_milliseconds, "ms", 2.4)
    report("vulkan, device memory", fastest.device_bytes / 1e6, "MB", 400)
    few = max(1, frames // 5)
    plain = time_d4r(model, size, few, "vulkan", matrix_units=False)
    report("vulkan without matrix units, GPU time", plain.gpu_milliseconds, "ms", 16)
    report("wgpu, GPU time", time_d4r(model, size, few, "wgpu").gpu_milliseconds, "ms", 16)

    ours = fastest.gpu_milliseconds
    report_peer("PyTorch compiled, GPU time", ours, peers.pytorch, model, *size, frames, compiled=True)
    report_peer("PyTorch eager, GPU time", ours, peers.pytorch, model, *size, frames, compiled=False)
    with tempfile.TemporaryDirectory() as folder:
        param = peers.write_ncnn(model, Path(folder))
        report_peer("ncnn on Vulkan, with its upload", ours, peers.ncnn_on_vulkan, param, *size, few)


if __name__ == "__main__":
    main()
