"""Times the whole job on a film, from start to exit, in d4r and in compiled PyTorch with the same encoder.

    python benchmarks/film.py clip.mp4 realesr-animevideov3.pth

The clip must be 8-bit 4:2:0. Each program runs twice, and the second run, with warm caches, is the one to
compare. The peer needs `torch` with CUDA. It leaves out the sound, and takes chroma as it comes.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import av
import numpy as np

import d4r
from d4r.media.threads import ahead
from reporting import report


def pytorch(clip: str, model_path: str, output: str) -> None:
    """Decoding and the GPU run ahead of the encoder, in threads. The host's memory is pinned."""
    import torch
    from torch.nn import functional

    from torch_graph import as_function

    torch.backends.cudnn.benchmark = True
    model = d4r.load(model_path)
    with av.open(clip) as source, av.open(output, "w") as result:
        given = source.streams.video[0]
        given.thread_type, width, height = "AUTO", given.width, given.height
        network = as_function(model.graph, width, height)
        to_rgb = torch.tensor([[1.164, 0, 1.793], [1.164, -0.213, -0.533], [1.164, 2.112, 0]]) / 255
        to_rgb, to_yuv = (
            to_rgb.cuda().half()[..., None, None],
            to_rgb.inverse().cuda().half()[..., None, None],
        )
        zeros = torch.tensor([16, 128, 128]).cuda().half()[:, None, None]

        @torch.compile(mode="reduce-overhead")
        def run(planes: torch.Tensor) -> torch.Tensor:
            luma, chroma = (
                planes[:height].half(),
                planes[height:].reshape(1, 2, height // 2, width // 2).half(),
            )
            yuv = torch.cat(
                [luma[None, None], functional.interpolate(chroma, scale_factor=2, mode="bilinear")], 1
            )
            rgb = functional.conv2d(yuv - zeros, to_rgb).contiguous(memory_format=torch.channels_last)
            yuv = functional.conv2d(network(rgb), to_yuv) + zeros
            parts = yuv[:, 0].flatten(), functional.avg_pool2d(yuv[:, 1:], 2).flatten()
            return torch.cat(parts).clamp(0, 255).round().byte().reshape(-1, width * model.scale)

        def enlarged() -> Iterator[np.ndarray]:
            for planes in ahead((each.to_ndarray() for each in source.decode(given)), 4):
                with torch.inference_mode():
                    large = run(torch.from_numpy(planes).pin_memory().cuda(non_blocking=True))
                    yield torch.empty(large.shape, dtype=torch.uint8, pin_memory=True).copy_(large).numpy()

        stream = result.add_stream("libx264", given.average_rate, {"crf": "18"})
        stream.width, stream.height, stream.thread_type = width * model.scale, height * model.scale, "AUTO"
        for number, planes in enumerate(ahead(enlarged(), 6)):
            frame = av.VideoFrame.from_numpy_buffer(planes, "yuv420p")
            frame.pts = number
            result.mux(stream.encode(frame))
        result.mux(stream.encode(None))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("clip")
    parser.add_argument("model")
    parser.add_argument("--peer", metavar="OUTPUT", help="only run the peer, once")
    arguments = parser.parse_args()
    if arguments.peer:
        pytorch(arguments.clip, arguments.model, arguments.peer)
        return
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "large.mkv")
        commands = {
            "d4r": [
                "-m",
                "d4r",
                "run",
                arguments.clip,
                "-o",
                output,
                "-m",
                arguments.model,
                "--backend",
                "vulkan",
            ],
            "compiled PyTorch": [__file__, arguments.clip, arguments.model, "--peer", output],
        }
        for name, command in commands.items():
            for caches in ("first run", "second run"):
                started = time.perf_counter()
                subprocess.run([sys.executable, *command], check=True)
                report(f"{name}, {caches}", time.perf_counter() - started, "s")
                output.unlink()


if __name__ == "__main__":
    main()
