"""Times `Engine.run` on the cpu backend against plain onnxruntime, and gives the peak memory of each.

python benchmarks/cpu.py picture SPAN.onnx BSRN.onnx [--size 960x540] [--runs 5]

d4r takes and gives 8-bit pixels, in tiles. onnxruntime gets the whole picture as floats in its own layout,
and its result is not converted. It runs d4r's export and the original file, if that is ONNX, each with and
without memory patterns, and the fastest counts. Both get OMP_NUM_THREADS threads, or all the processors.
"""

import argparse
import os
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache
from multiprocessing import get_context

import numpy as np

import d4r
from d4r.engine.sessions import thread_count
from d4r.formats import onnx_export
from d4r.reference import from_unit
from d4r.tools.probes import natural_picture
from reporting import report

Size = tuple[int, int]


@cache
def ours(name: str, size: Size) -> Callable[[], object]:
    engine = d4r.Engine(d4r.load(name), "cpu")
    image = np.tile(from_unit(natural_picture(3), np.uint8), (size[1] // 64 + 1, size[0] // 96 + 1, 1))
    image = image[: size[1], : size[0]].copy()
    return lambda: engine.run(image)


@cache
def plain(name: str, size: Size, is_original: bool, has_patterns: bool) -> Callable[[], object]:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.enable_mem_pattern = thread_count(), has_patterns
    # Its threads spin within a run, but not while a rival is timed.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(
        name if is_original else onnx_export.write(d4r.load(name)), options
    )
    inputs = {session.get_inputs()[0].name: np.random.default_rng(0).random((1, 3, *size[::-1]), np.float32)}
    return lambda: session.run(None, inputs)


def timed(clock: str, make: Callable[..., Callable[[], object]], *arguments: object) -> tuple[float, float]:
    """Return the seconds of one run, and the process's peak memory in MB."""
    run, now = make(*arguments), getattr(time, clock)
    started = now()
    run()
    unit = 1 if sys.platform == "darwin" else 1024
    return now() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def compare(name: str, size: Size, runs: int, clock: str) -> None:
    """The rivals take turns, each in a process of its own. The first run warms up, and the best counts."""
    rivals = [(ours, name, size)]
    for is_original in {False, name.endswith(".onnx")}:
        rivals += [(plain, name, size, is_original, has_patterns) for has_patterns in (False, True)]
    with ExitStack() as stack:
        processes = [stack.enter_context(ProcessPoolExecutor(1, get_context("spawn"))) for _ in rivals]
        turns = [
            [
                process.submit(timed, clock, *rival).result()
                for process, rival in zip(processes, rivals, strict=True)
            ]
            for _ in range(1 + runs)
        ]
    seconds, memory = np.array(turns)[1:, :, 0].min(axis=0), np.array(turns)[-1, :, 1]
    best = 1 + seconds[1:].argmin()
    print(f"{name} at {size[0]}×{size[1]}, with {thread_count()} threads")
    report("  d4r", seconds[0], "s", note=f"{memory[0]:.0f} MB; the first run took {turns[0][0][0]:.2f} s")
    file = "the original" if rivals[best][3] else "d4r's export"
    report("  onnxruntime", seconds[best], "s", note=f"{memory[best]:.0f} MB, on {file}")
    report("  ratio", seconds[0] / seconds[best], "×", 1.2)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", default=["picture"])
    parser.add_argument("--size", default="960x540")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--processor-time", action="store_true", help="for a busy machine, with one thread")
    given = parser.parse_args()
    width, height = map(int, given.size.split("x"))
    for each in given.models:
        compare(each, (width, height), given.runs, "process_time" if given.processor_time else "perf_counter")
