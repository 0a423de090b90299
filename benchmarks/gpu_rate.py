"""The GPU's own time for a frame of video, which bounds the rate of every way to run one."""

import sys
from collections import Counter

import numpy as np

import d4r
from d4r.engine.frames import Planes
from d4r.graph.conversions import COSITED, SHARES, Layout, Yuv
from d4r.tools.probes import natural_picture

YUV = Yuv(SHARES[1], chroma=Layout((2, 2), COSITED["left"]))


def sample_planes(width: int, height: int) -> list[np.ndarray]:
    luma, *chroma = np.moveaxis(natural_picture(3, width, height), 2, 0)
    return [np.uint8(16 + 219 * luma), *(np.uint8(96 + 64 * each[::2, ::2]) for each in chroma)]


def gpu_seconds(model: str, backend: str, planes: list[np.ndarray], frames: int) -> float:
    """The median time of all a frame's kernels, with those that convert from and to YUV."""
    with d4r.Engine(d4r.load(model), backend) as engine:
        print(f"{backend}: {engine.device_name}", file=sys.stderr)
        sizes = (engine.sizing.of(*each.shape[::-1]) for each in planes)
        result, totals = Planes([engine.allocate(each[::-1]) for each in sizes], YUV), []
        for _ in range(2 * frames):
            frame = engine.prepare(Planes(planes, YUV), out=result)
            frame.seconds = Counter()
            engine.submit(frame).result()
            totals.append(frame.seconds.total())
    return float(np.median(totals[frames:]))
