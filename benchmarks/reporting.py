"""What the benchmarks share."""

import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import d4r
from d4r.tools.timing import Timing, measure


def report(what: str, figure: float, unit: str, target: float | None = None, note: str = "") -> None:
    if target is not None:
        note = f"target {target:g}: {'met' if figure <= target else 'MISSED'}  {note}"
    print(f"{what:44}{figure:9.2f} {unit:3} {note}", flush=True)


def time_d4r(model: d4r.Model, size: tuple[int, int], frames: int, backend: str, **options: object) -> Timing:
    with d4r.Engine(model, backend, "f16", **options) as engine:
        print(f"{backend}: {engine.device_name}", file=sys.stderr)
        return measure(engine, *size, frames)


def report_peer(
    name: str, ours: float, peer: Callable[..., float], *arguments: object, **options: bool
) -> None:
    """Each peer gets a process of its own, so that it has the card to itself."""
    try:
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            milliseconds = process.submit(peer, *arguments, **options).result()
    except Exception as error:
        print(f"{name:44}not measured: {error}")
    else:
        report(name, milliseconds, "ms", note=f"{milliseconds / ours:.2f}× d4r's time")
