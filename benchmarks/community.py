"""Times the community's architectures at their papers' sizes, with seeded weights, beside compiled PyTorch.

    PYTHONPATH=tests python benchmarks/community.py [NAME...]

The targets are for 640×360 ×4 on an H100. It needs spandrel, and the peer needs `torch` with CUDA.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import d4r
import spandrel_peer
from d4r.tools.probes import natural_picture
from d4r.tools.timing import measure
from reporting import report, report_peer
from spandrel_networks import network

SIZE, PHOTO = (640, 360), (4000, 3000)
_SWIN = {"embed_dim": 180, "depths": [6] * 6, "num_heads": [6] * 6, "mlp_ratio": 2, "upscale": 4}
_SWIN |= {"upsampler": "pixelshuffle", "window_size": 8}
_OBLONG = {"embed_dim": 180, "depth": [6] * 6, "num_heads": [6] * 6, "split_size": [8, 32], "upscale": 4}
_LIGHT = {"embed_dim": 60, "depths": [6] * 4, "num_heads": [6] * 4, "upsampler": "pixelshuffledirect"}

# Each has spandrel's class, its settings, and a target in ms. With none, that is half of the peer's time.
NETWORKS = {
    "SwinIR-light": ("SwinIR", _SWIN | _LIGHT, 13),
    "SwinIR-M": ("SwinIR", _SWIN, 43),
    "OmniSR": ("OmniSR", {"res_num": 5}, 9),
    "RealPLKSR": ("PLKSR.RealPLKSR", {}, 15),
    "HAT": ("HAT", _SWIN | {"window_size": 16}, None),
    "DAT-2": ("DAT", _OBLONG | {"expansion_factor": 2}, None),
    "SRFormer": ("SRFormer", _SWIN | {"window_size": 22, "img_size": 48}, None),
    "DRCT": ("DRCT", _SWIN | {"window_size": 16}, None),
    "RGT": ("RGT", _OBLONG | {"mlp_ratio": 2, "depth": [6] * 8, "num_heads": [6] * 8}, None),
}


def save(name: str, folder: Path) -> Path:
    """The weights are those that training starts from."""
    kind, settings, _ = NETWORKS[name]
    torch.manual_seed(0)
    torch.save(network(kind, **settings).state_dict(), path := folder / f"{name}.pth")
    return path


def cold_start(path: Path) -> float:
    """Return the seconds that the command takes for one picture, with d4r's and the driver's caches empty."""
    with tempfile.TemporaryDirectory() as folder:
        Image.fromarray((natural_picture(3, *SIZE) * 255).astype(np.uint8)).save(f"{folder}/in.png")
        command = [
            sys.executable,
            "-m",
            "d4r",
            "run",
            "in.png",
            "-o",
            "out.bmp",
            "-m",
            path,
            "--backend",
            "vulkan",
        ]
        started = time.perf_counter()
        subprocess.run(command, cwd=folder, env=os.environ | {"XDG_CACHE_HOME": folder}, check=True)
        return time.perf_counter() - started


def report_photo(path: Path) -> None:
    photo = np.random.default_rng(0).integers(0, 256, (*PHOTO[::-1], 3), np.uint8)
    with d4r.Engine(d4r.load(path), "vulkan", memory=4 << 30) as engine:
        report(
            "  12 megapixels, device memory",
            engine.compile(engine.prepare(photo)).device_bytes / 2**30,
            "GiB",
            4,
        )
        started = time.perf_counter()
        engine.run(photo)
        report("  12 megapixels, wall time", time.perf_counter() - started, "s")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", default=list(NETWORKS))
    parser.add_argument("--frames", type=int, default=10)
    parser.add_argument("--no-peer", action="store_true")
    arguments = parser.parse_args()
    for name in arguments.names:
        kind, settings, target = NETWORKS[name]
        with tempfile.TemporaryDirectory() as folder:
            path = save(name, Path(folder))
            with d4r.Engine(d4r.load(path), "vulkan") as engine:
                ours = measure(engine, *SIZE, arguments.frames, wall_time=False).gpu_milliseconds
            report(f"{name}, GPU time", ours, "ms", target)
            report("  cold start", cold_start(path), "s", 10)
            if name == "SwinIR-M":
                report_photo(path)
        if not arguments.no_peer:
            report_peer(
                "  compiled PyTorch", ours, spandrel_peer.compiled, kind, settings, *SIZE, arguments.frames
            )


if __name__ == "__main__":
    main()
