"""The same network in other runtimes. Each function returns median milliseconds for a frame."""

import statistics
import time
from collections.abc import Callable
from itertools import cycle, islice
from pathlib import Path

import numpy as np

from d4r import Model
from d4r.formats.graphs.ncnn.param import parse
from d4r.graph import Conv
from d4r.tools.timing import median_milliseconds


def _layers(model: Model) -> list[tuple[Conv, np.ndarray | None]]:
    """Each convolution, with the slopes of the PReLU after it."""
    convolutions = [node.op for node in model.graph.nodes if isinstance(node.op, Conv)]
    slopes = [node.op.constant for node in model.graph.nodes if getattr(node.op, "function", "") == "prelu"]
    return list(zip(convolutions, [*slopes, None], strict=True))


def pytorch(model: Model, width: int, height: int, frames: int, *, compiled: bool) -> float:
    """GPU time in f16, channels-last. It is spared the conversions from and to 8 bits."""
    import torch

    from torch_graph import as_function, on_gpu

    torch.backends.cudnn.benchmark = True
    network = as_function(model.graph, width, height)
    run = torch.compile(network, mode="reduce-overhead") if compiled else network
    image = on_gpu(np.random.default_rng(0).random((1, model.input_channels, height, width)))
    return cuda_milliseconds(lambda: run(image), frames)


def pytorch_wall(model: Model, width: int, height: int, frames: int, way: str) -> float:
    """Wall time from 8 bits to 8 bits, compiled with its conversions, in f16 and channels-last.

    The `way` is `tensors`, which stay on the GPU; `run`; or `stream`, which has three frames in flight and a
    stream for downloads. The host's arrays are pinned and used again.
    """
    import torch

    from torch_graph import as_function

    torch.backends.cudnn.benchmark = True
    network = as_function(model.graph, width, height)

    @torch.compile(mode="reduce-overhead")
    def run(image: torch.Tensor) -> torch.Tensor:
        result = network(image.permute(2, 0, 1)[None].half() / 255)
        return (result[0].permute(1, 2, 0).clamp(0, 1) * 255).round().byte().contiguous()

    image = torch.randint(0, 256, (height, width, model.input_channels), dtype=torch.uint8).pin_memory()
    shape = (height * model.scale, width * model.scale, model.output_channels)
    slots = [
        (
            torch.empty(shape, dtype=torch.uint8, device="cuda"),
            torch.empty(shape, dtype=torch.uint8).pin_memory(),
            torch.cuda.Event(),
        )
        for _ in range(3)
    ]
    on_card, copies = image.cuda(), torch.cuda.Stream()

    def one() -> None:
        if way == "tensors":
            run(on_card)
        else:
            slots[0][1].copy_(run(image.cuda(non_blocking=True)), non_blocking=True)
        torch.cuda.synchronize()

    def many() -> None:
        for kept, result, done in islice(cycle(slots), frames):
            done.synchronize()
            kept.copy_(run(image.cuda(non_blocking=True)))  # The next run overwrites this one's own memory.
            copies.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(copies):
                result.copy_(kept, non_blocking=True)
                done.record()
        torch.cuda.synchronize()

    with torch.inference_mode():
        for _ in range(3):
            one()
        return median_milliseconds(many, 3) / frames if way == "stream" else median_milliseconds(one, frames)


def cuda_milliseconds(run: Callable[[], object], frames: int) -> float:
    """After as many frames to warm up."""
    import torch

    times = []
    with torch.inference_mode():
        for _ in range(2 * frames):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            run()
            end.record()
            end.synchronize()
            times.append(start.elapsed_time(end))
    return statistics.median(times[frames:])


def write_ncnn(model: Model, folder: Path) -> Path:
    """A Compact network as .param and .bin files."""
    lines, weights, blob = ["Input in 0 1 image", "Split split 1 2 image x base"], [], "x"
    for at, (conv, slope) in enumerate(_layers(model)):
        lines.append(
            f"Convolution c{at} 1 1 {blob} c{at} 0={len(conv.weight)} 1=3 4=1 5=1 6={conv.weight.size}"
        )
        weights += [np.zeros(1, np.float32), conv.weight, conv.bias]  # A zero tag marks f32 weights.
        blob = f"c{at}"
        if slope is not None:
            lines.append(f"PReLU p{at} 1 1 {blob} p{at} 0={len(slope)}")
            weights.append(slope)
            blob = f"p{at}"
    lines += [
        f"PixelShuffle shuffle 1 1 {blob} detail 0={model.scale}",
        f"Interp enlarge 1 1 base large 0=1 1={model.scale}.0 2={model.scale}.0",
        "BinaryOp add 2 1 detail large sum",
    ]
    (folder / "net.param").write_text("\n".join(["7767517", f"{len(lines)} {len(lines) + 1}", *lines, ""]))
    (folder / "net.bin").write_bytes(b"".join(each.tobytes() for each in weights))
    return folder / "net.param"


def ncnn_on_vulkan(param: Path, width: int, height: int, frames: int, *, winograd: bool = False) -> float:
    """Wall time with the upload, in f16. The result is cropped to 8×8, to spare it the download."""
    import ncnn

    if not ncnn.get_gpu_count():
        raise RuntimeError("ncnn found no Vulkan device")
    listed = parse(param.read_bytes())
    magic, counts, *lines = param.read_text().strip().splitlines()
    counts = " ".join(str(int(count) + 1) for count in counts.split())
    crop = f"Crop crop 1 1 {listed[-1].outputs[0]} result 3=8 4=8 5=3"
    pixels = np.random.default_rng(0).random((3, height, width), np.float32)
    times = []
    with ncnn.Net() as net:
        net.opt.use_vulkan_compute = True
        net.opt.use_winograd_convolution = winograd
        text = "\n".join([magic, counts, *lines, crop, ""])
        if net.load_param_mem(text) or net.load_model(str(param.with_suffix(".bin"))):
            raise RuntimeError("ncnn could not load the network")
        for _ in range(frames + 3):
            started = time.perf_counter()
            with net.create_extractor() as extractor:
                extractor.input(listed[0].outputs[0], ncnn.Mat(pixels))
                status, _ = extractor.extract("result")
            times.append((time.perf_counter() - started) * 1e3)
            if status:
                raise RuntimeError(f"ncnn failed with status {status}")
    return statistics.median(times[3:])


def pytorch_cnn2(weights: list[np.ndarray], width: int, height: int, frames: int) -> float:
    """Compiled, in f16, channels-last. It is given its static features, and spared the conversions."""
    import torch
    from torch.nn import functional

    from torch_graph import on_gpu

    layers = [on_gpu(weight) for weight in weights]

    def network(static: torch.Tensor) -> torch.Tensor:
        x = static[:, :4]
        for at, weight in enumerate(layers):
            x = functional.conv2d(torch.cat([x, static], dim=1), weight, padding="same")
            x = x.relu() if 0 < at < len(layers) - 1 else x.clamp(0, 1)
        return x

    run = torch.compile(network, mode="reduce-overhead")
    static = on_gpu(np.random.default_rng(0).random((1, 8, height, width)))
    return cuda_milliseconds(lambda: run(static), frames)
