"""Times a chain of effects and a CNN2 network, 8-bit in and out, and that network in compiled PyTorch.

    python benchmarks/realtime.py

The targets are for 1920×1080 on an H100. The peer needs `torch` with CUDA.
"""

import argparse

import numpy as np

import d4r
import peers
from d4r.networks import cnn2
from reporting import report, report_peer, time_d4r

CHAIN = """(-> (rotate :angle (* t 30)) (hue_shift :degrees (* t 90))
               (ripple :amplitude 8 :phase (* t 5)) (brightness :factor "1 + 0.1 * cos(3 * t)"))"""
TARGETS = {"vulkan": (15, 120), "wgpu": (40, 400)}
"""In µs, for the effects and for CNN2."""


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--size", type=int, nargs=2, default=(1920, 1080), metavar=("WIDTH", "HEIGHT"))
    parser.add_argument("--frames", type=int, default=200)
    arguments = parser.parse_args()
    size, frames = tuple(arguments.size), arguments.frames
    weights = list(np.random.default_rng(0).normal(0, 0.1, (3, 4, 12, 3, 3)).astype(np.float32))

    times = {}
    for backend, (most_for_effects, most_for_cnn2) in TARGETS.items():
        effects = time_d4r(d4r.load(fx=CHAIN), size, frames, backend)
        report(
            f"four timed effects, {backend}, GPU time", effects.gpu_milliseconds * 1e3, "µs", most_for_effects
        )
        report(f"four timed effects, {backend}, host to host", effects.host_milliseconds, "ms")
        times[backend] = time_d4r(cnn2.build("random", weights), size, frames, backend).gpu_milliseconds
        report(f"CNN2, three 3×3 layers, {backend}, GPU time", times[backend] * 1e3, "µs", most_for_cnn2)
    report_peer("CNN2 in compiled PyTorch", times["vulkan"], peers.pytorch_cnn2, weights, *size, frames)


if __name__ == "__main__":
    main()
