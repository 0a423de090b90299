"""Times the temporal presets, with seeded weights, and their ten layers in compiled PyTorch.

    python benchmarks/temporal.py

The targets are for 1280×720 → 2560×1440 on an H100. The peer needs `torch` with CUDA.
"""

import argparse

import torch_layers
from d4r.networks.temporal import LAYERS
from d4r.testing.random_presets import random_preset
from d4r.tools.timing import Timing
from reporting import report, report_peer, time_d4r


def print_stages(timing: Timing) -> None:
    print("   ", ", ".join(f"{stage.name} {stage.milliseconds:.3f}" for stage in timing.stages))


def report_exact(size: tuple[int, int]) -> None:
    """A layer in stepped arithmetic is many launches, whose names all begin with its own."""
    names = {layer.name for layer in LAYERS}
    for backend, target in (("vulkan", 1000), ("wgpu", None)):
        stages = time_d4r(random_preset("M").model("M"), size, 2, backend, exact=True).stages
        layers = sum(stage.milliseconds for stage in stages if stage.name.partition(".")[0] in names)
        report(f"the ten layers with --exact, {backend}", layers, "ms", target)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--size", type=int, nargs=2, default=(1280, 720), metavar=("WIDTH", "HEIGHT"))
    parser.add_argument("--frames", type=int, default=50)
    arguments = parser.parse_args()
    size, frames = tuple(arguments.size), arguments.frames
    presets = {letter: random_preset(letter) for letter in "ML"}

    medium = time_d4r(presets["M"].model("M"), size, frames, "vulkan")
    names = {layer.name for layer in LAYERS}
    layers = sum(stage.milliseconds for stage in medium.stages if stage.name in names)
    report("the ten layers, GPU time", layers, "ms", 0.6)
    report("M, GPU time", medium.gpu_milliseconds, "ms", 1.0)
    print_stages(medium)
    report("M, host to host", medium.host_milliseconds, "ms")
    report("M, device memory", medium.device_bytes / 1e6, "MB", 400)
    large = time_d4r(presets["L"].model("L"), size, frames, "vulkan")
    report("L, GPU time", large.gpu_milliseconds, "ms", 1.4)
    print_stages(large)
    report("L, device memory", large.device_bytes / 1e6, "MB")
    report(
        "M through wgpu, GPU time",
        time_d4r(presets["M"].model("M"), size, frames, "wgpu").gpu_milliseconds,
        "ms",
        16,
    )
    report_exact(size)
    report_peer(
        "the ten layers in compiled PyTorch",
        layers,
        torch_layers.compiled,
        presets["M"].layers,
        *size,
        frames,
    )


if __name__ == "__main__":
    main()
