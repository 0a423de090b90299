"""Times what users wait for: whole frames by the clock on the wall, beside compiled PyTorch.

    python benchmarks/wall_time.py realesr-animevideov3.pth

Frames are 8-bit and random, and the precision is f16. The targets are for that model on an H100. Frames that
stay on the GPU, and the peer, need `torch` with CUDA.
"""

import argparse
import time
from itertools import repeat
from typing import Any

import numpy as np
import torch

import d4r
import peers
from d4r.loading.checkpoint import model_from_weights
from d4r.tools.timing import measure, median_milliseconds, sample_frame
from realtime import CHAIN
from reporting import report, report_peer

HD, FULL_HD = (1280, 720), (1920, 1080)


def on_card(engine: d4r.Engine, size: tuple[int, int]) -> dict[str, Any]:
    given = sample_frame(engine, *size)
    return given | {
        name: torch.tensor(each).cuda() for name, each in given.items() if isinstance(each, np.ndarray)
    }


def run_on_card(engine: d4r.Engine, size: tuple[int, int], frames: int) -> float:
    """Each frame ends when PyTorch has the result, and its stream is idle."""
    given = on_card(engine, size)

    def run() -> None:
        torch.from_dlpack(engine.run(**given))
        torch.cuda.synchronize()

    return median_milliseconds(run, frames)


def stream_on_card(engine: d4r.Engine, size: tuple[int, int], frames: int) -> float:
    given = on_card(engine, size)

    def stream() -> None:
        for result in engine.stream(repeat(given, frames)):
            torch.from_dlpack(result)
        torch.cuda.synchronize()

    return median_milliseconds(stream, 5) / frames


def seeded_rrdb() -> d4r.Model:
    """Return ESRGAN's network, with 23 blocks and weights that keep its values small."""
    shapes = {"conv_first": (64, 3), "conv_last": (3, 64)}
    shapes |= dict.fromkeys(("conv_body", "conv_up1", "conv_up2", "conv_hr"), (64, 64))
    for block, dense, layer in np.ndindex(23, 3, 5):
        shapes[f"body.{block}.rdb{dense + 1}.conv{layer + 1}"] = (32 if layer < 4 else 64, 64 + 32 * layer)
    random, weights = np.random.default_rng(0), {}
    for name, shape in shapes.items():
        weights[f"{name}.weight"] = random.normal(0, 0.5 / (9 * shape[1]) ** 0.5, (*shape, 3, 3)).astype("f4")
        weights[f"{name}.bias"] = random.normal(0, 0.01, shape[0]).astype("f4")
    return model_from_weights("RRDBNet", weights)


def headline(path: str, frames: int) -> None:
    with d4r.Engine(model := d4r.load(path), "vulkan") as engine:
        timing, larger = measure(engine, *HD, frames), measure(engine, *FULL_HD, frames)
        tensors = run_on_card(engine, HD, frames)
    report("720p, run", timing.host_milliseconds, "ms", 4.5)
    report("720p, stream", timing.stream_milliseconds, "ms", 3.0)
    report("720p, CUDA tensors", tensors, "ms", round(timing.gpu_milliseconds + 0.3, 2))
    report("720p, GPU time", timing.gpu_milliseconds, "ms")
    report("1080p, GPU time", larger.gpu_milliseconds, "ms", 6.4)
    ours = {"run": timing.host_milliseconds, "stream": timing.stream_milliseconds, "tensors": tensors}
    for way, milliseconds in ours.items():
        report_peer(
            f"720p, compiled PyTorch, {way}", milliseconds, peers.pytorch_wall, model, *HD, frames, way
        )


def built_in(frames: int) -> None:
    with d4r.Engine(d4r.load("picture"), "vulkan") as engine:
        timing = measure(engine, *FULL_HD, frames)
    report("picture, GPU time", gpu := timing.gpu_milliseconds, "ms", 2)
    report("picture, run", timing.host_milliseconds, "ms", round(gpu + 1.8, 2))
    report("picture, stream", timing.stream_milliseconds, "ms", round(gpu + 0.3, 2))
    with d4r.Engine(d4r.load("temporal"), "vulkan") as engine:
        timing, tensors = measure(engine, *HD, frames), run_on_card(engine, HD, frames)
    report("temporal, GPU time", gpu := timing.gpu_milliseconds, "ms")
    report("temporal, run", timing.host_milliseconds, "ms", round(gpu + 3.2, 2))
    report("temporal, stream", timing.stream_milliseconds, "ms")
    report("temporal, CUDA tensors", tensors, "ms", round(gpu + 0.3, 2))
    with d4r.Engine(d4r.load(fx=CHAIN), "vulkan") as engine:
        report(
            "four effects, CUDA tensors, streamed",
            1e3 * stream_on_card(engine, FULL_HD, 10 * frames),
            "µs",
            100,
        )


def esrgan(has_peer: bool) -> None:
    model, times = seeded_rrdb(), {}
    for size, target, memory in ((HD, 135, None), (FULL_HD, 305, None), (FULL_HD, None, 4 << 30)):
        with d4r.Engine(model, "vulkan", memory=memory) as engine:
            given, started = sample_frame(engine, *size), time.perf_counter()
            engine.run(**given)
            note = f"first frame {time.perf_counter() - started:.1f} s"
            times[size] = median_milliseconds(lambda: engine.run(**given), 7)  # noqa: B023
        report(f"RRDBNet, {size[1]}p, run{', within 4 GiB' * bool(memory)}", times[size], "ms", target, note)
    if has_peer:
        report_peer(
            "RRDBNet, 720p, compiled PyTorch, run", times[HD], peers.pytorch_wall, model, *HD, 7, "run"
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("--frames", type=int, default=200)
    parser.add_argument(
        "--esrgan-peer", action="store_true", help="compile RRDBNet in PyTorch, which takes minutes"
    )
    arguments = parser.parse_args()
    headline(arguments.model, arguments.frames)
    built_in(arguments.frames)
    esrgan(arguments.esrgan_peer)


if __name__ == "__main__":
    main()
