"""Shows whether memory grows over 200 engines and over 10,000 frames.

    python benchmarks/soak.py vulkan wgpu

It needs `psutil`. A software driver's device memory is the host's.
"""

import argparse
import gc
from collections.abc import Iterable, Iterator
from itertools import repeat
from typing import NamedTuple

import numpy as np
import psutil
import vulkan as vk

import d4r
from d4r.testing.graphs import compact
from d4r_vulkan.adapters import adapters
from reporting import report

ENGINES, FRAMES = 200, 10_000
MODEL, IMAGE = compact(), np.full((8, 8, 3), 128, np.uint8)


class Use(NamedTuple):
    """In MB, but for the threads and the open files."""

    host: float
    device: float
    threads: int
    files: int


def _device_bytes() -> int:
    """Return what this process holds on all cards, as their Vulkan drivers tell. wgpu's child is not seen."""
    total = 0
    for adapter in adapters():
        if adapter.info.kind != "software" and "VK_EXT_memory_budget" in adapter.extensions:
            budget = vk.VkPhysicalDeviceMemoryBudgetPropertiesEXT()
            vk.lib.vkGetPhysicalDeviceMemoryProperties2(
                adapter.handle, vk.ffi.addressof(asked := vk.VkPhysicalDeviceMemoryProperties2(pNext=budget))
            )
            total += sum(budget.heapUsage[0 : asked.memoryProperties.memoryHeapCount])
    return total


def use() -> Use:
    gc.collect()
    processes = [own := psutil.Process(), *own.children()]  # wgpu runs in a child.
    host, threads, files = np.sum(
        [(each.memory_info().rss, each.num_threads(), each.num_fds()) for each in processes], 0
    )
    return Use(host / 1e6, _device_bytes() / 1e6, threads, files)


def early_and_late(steps: Iterable[object], count: int) -> tuple[Use, Use]:
    """After a quarter of the steps, when caches have filled, and after the last."""
    early, late = (use() for number, _ in enumerate(steps, 1) if number in (count // 4, count))
    return early, late


def engines(backend: str, count: int = ENGINES) -> tuple[Use, Use]:
    def cycles() -> Iterator[None]:
        for _ in range(count):
            with d4r.Engine(MODEL, backend) as engine:
                engine.run(IMAGE)
            yield

    return early_and_late(cycles(), count)


def frames(backend: str, count: int = FRAMES) -> tuple[Use, Use]:
    with d4r.Engine(MODEL, backend) as engine:
        return early_and_late(engine.stream(repeat(IMAGE, count)), count)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("backends", nargs="+")
    for backend in parser.parse_args().backends:
        for what, soak in ((f"{FRAMES} frames", frames), (f"{ENGINES} engines", engines)):
            for kind, unit, early, late in zip(
                Use._fields, ("MB", "MB", "", ""), *soak(backend), strict=True
            ):
                report(f"{backend}, {what}: {kind}", late, unit, note=f"{early:.2f} after a quarter")


if __name__ == "__main__":
    main()
