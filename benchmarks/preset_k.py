"""Times preset K, with seeded weights, and its layers in compiled PyTorch.

    python benchmarks/preset_k.py

The targets are for an H100. The peer needs `torch` with CUDA.
"""

import argparse

import torch_k_layers
from d4r.networks.preset_k_layers import K_LAYERS
from d4r.testing.random_preset_k import random_preset_k
from reporting import report, report_peer, time_d4r
from temporal import print_stages

TARGETS = {(1280, 720): 0.9, (1920, 1080): 1.8}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--frames", type=int, default=48)
    parser.add_argument("--backend", default="vulkan")
    parser.add_argument("--no-peer", action="store_true")
    arguments = parser.parse_args()
    preset, names = random_preset_k(), {each.name for each in K_LAYERS}
    for (width, height), target in TARGETS.items():
        timing = time_d4r(preset.model("K"), (width, height), arguments.frames, arguments.backend)
        layers = sum(stage.milliseconds for stage in timing.stages if stage.name in names)
        report(f"K, {height}p → {2 * height}p, GPU time", timing.gpu_milliseconds, "ms", target)
        print_stages(timing)
        report("  its eleven layers", layers, "ms")
        report("  host to host", timing.host_milliseconds, "ms")
        report("  device memory", timing.device_bytes / 1e6, "MB")
        if not arguments.no_peer:
            peer = (torch_k_layers.compiled, preset.layers, (2 * width, 2 * height), arguments.frames)
            report_peer("  the layers in compiled PyTorch", layers, *peer)


if __name__ == "__main__":
    main()
