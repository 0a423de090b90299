"""Times model files through d4r, each beside ncnn if it is an ncnn file, and beside PyTorch otherwise.

    python benchmarks/models.py spanx2_ch48.param rlfn_s_x2.pth bsrn_s_x4.onnx
    python benchmarks/models.py --layers

The aim is to be ahead of each peer, and to run spanx2_ch48 in 1.9 ms at 1280×720 on an H100. Peers need
`torch` with CUDA, and `ncnn`.
"""

import argparse
from pathlib import Path

import numpy as np

import d4r
import peers
from d4r.graph import Conv, GraphBuilder
from reporting import report, report_peer, time_d4r

WIDTHS = (16, 24, 32, 48, 64, 80, 96, 128, 160, 192)


def lone_layer(channels: int) -> d4r.Model:
    """A 3×3 convolution with PReLU, as the second of three stages."""
    random, net = np.random.default_rng(0), GraphBuilder(3)

    def weight(*shape: int) -> np.ndarray:
        return random.normal(0, np.prod(shape[1:]) ** -0.5, shape).astype(np.float32)

    x = net.add(
        Conv(weight(channels, channels, 3, 3), weight(channels)), net.dense(net.input, weight(channels, 3))
    )
    net.dense(net.apply("prelu", x, constant=weight(channels)), weight(3, channels))
    return d4r.Model(name="layer", architecture="test", graph=net.build())


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", type=Path, nargs="*")
    parser.add_argument("--layers", action="store_true", help="time single layers of several widths")
    parser.add_argument("--compiled", action="store_true", help="time compiled PyTorch as well")
    parser.add_argument("--size", type=int, nargs=2, default=(1280, 720), metavar=("WIDTH", "HEIGHT"))
    parser.add_argument("--frames", type=int, default=30)
    arguments = parser.parse_args()
    size, frames = tuple(arguments.size), arguments.frames

    for channels in WIDTHS if arguments.layers else ():
        stage = time_d4r(lone_layer(channels), size, frames, "vulkan").stages[1]
        report(
            f"3×3, {channels} → {channels}",
            stage.milliseconds * 1e3,
            "µs",
            note=f"{stage.tflops:.0f} TFLOP/s",
        )
    for path in arguments.models:
        model = d4r.load(path)
        ours = time_d4r(model, size, frames, "vulkan").gpu_milliseconds
        report(path.name, ours, "ms")
        if path.suffix == ".param":
            for name, winograd in (("off", False), ("on", True)):
                report_peer(
                    f"  ncnn, Winograd {name}", ours, peers.ncnn_on_vulkan, path, *size, 5, winograd=winograd
                )
        else:
            report_peer("  PyTorch eager", ours, peers.pytorch, model, *size, frames, compiled=False)
        if arguments.compiled:
            report_peer("  PyTorch compiled", ours, peers.pytorch, model, *size, frames, compiled=True)


if __name__ == "__main__":
    main()
