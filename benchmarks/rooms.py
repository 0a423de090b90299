"""Scores temporal upscalers on rooms that Mitsuba path-traces, and measures how much they flicker.

    python benchmarks/rooms.py temporal other.d4r --sheet rooms.png

The rooms are those of examples/render_mitsuba.py, with which the training shares nothing. They are rendered
once, in a few minutes of one core, and kept. Scores are as in quality.py, over the last frames.

Flicker is the mean change of a pixel's error from one frame to the next, of 255. Where the camera moves, the
earlier error is first moved along with the scene.
"""

import argparse
import sys
from collections.abc import Callable, Iterable
from itertools import islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

sys.path.append(str(Path(__file__).parents[1] / "examples"))

import d4r
from d4r.files import replacing
from d4r.metrics import psnr
from plain_upsamplers import lanczos
from quality import GREY, RENDER, Frame, shown
from reporting import report

OUTPUT = 2 * RENDER[0], 2 * RENDER[1]
FRAMES, SCORED, TRUTH_PATHS = 24, 3, 256
Arrays = dict[str, np.ndarray]


class Take(NamedTuple):
    room: int
    turn: float
    """In degrees a frame."""
    paths: int
    """For each rendered pixel."""


TRIALS = {
    "moving, 8 paths": [Take(0, 0.8, 8), Take(1, 0.25, 8)],
    "moving, 1 path": [Take(0, 0.8, 1), Take(1, 0.25, 1)],
    "moving, 32 paths": [Take(0, 0.8, 32), Take(1, 0.25, 32)],
    "still, 8 paths": [Take(2, 0, 8)],
}


def _staged(take: Take) -> tuple[Any, Any, Callable[[int], Any]]:
    """The example, which needs Mitsuba; the scene; and its camera in each frame."""
    import render_mitsuba

    scene = render_mitsuba.mi.load_dict(render_mitsuba.room(take.room))
    return render_mitsuba, scene, render_mitsuba.orbit(scene, take.turn)


def _inputs(take: Take) -> Arrays:
    example, scene, camera_at = _staged(take)
    frames = list(islice(example.film(scene, camera_at, RENDER, OUTPUT, take.paths), FRAMES))
    return {name: np.array([each[name] for each in frames]) for name in frames[0]}


def _truths(take: Take) -> Arrays:
    """A still room's truth is rendered once, so that its own noise does not count as flicker."""
    example, scene, camera_at = _staged(take)
    truths = [
        example.mi.render(scene, sensor=camera_at(number).sensor(OUTPUT), spp=TRUTH_PATHS, seed=number)
        for number in range(FRAMES - (SCORED if take.turn else 1), FRAMES)
    ]
    return {"truth": np.broadcast_to(np.array(truths)[..., :3], (SCORED, *OUTPUT[::-1], 3))}


def _kept(path: Path, make: Callable[[Take], Arrays], take: Take) -> Arrays:
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path, durable=False) as temporary, temporary.open("wb") as file:
            np.savez(file, **make(take))
    with np.load(path) as arrays:
        return dict(arrays)


def load(folder: Path, take: Take) -> tuple[list[Frame], np.ndarray]:
    """All the frames, as the keywords of `Engine.run`, and the truths of those that are scored."""
    name = f"room{take.room}-turn{take.turn:g}-{RENDER[0]}x{RENDER[1]}x{FRAMES}"
    inputs = _kept(folder / f"{name}-paths{take.paths}.npz", _inputs, take)
    frames = [{role: each[number] for role, each in inputs.items()} for number in range(FRAMES)]
    return frames, _kept(folder / f"{name}-truth{TRUTH_PATHS}x{SCORED}.npz", _truths, take)["truth"]


def flicker(errors: Iterable[np.ndarray], motions: Iterable[np.ndarray]) -> float:
    """Each motion, in render pixels, leads from one of the errors but the first to the one before."""
    changes = []
    for (before, now), motion in zip(pairwise(errors), motions, strict=True):
        size, render = np.array(now.shape[1::-1]), np.array(motion.shape[1::-1])
        pixels = np.dstack(np.meshgrid(*map(np.arange, size)))
        column, row = np.moveaxis(pixels * render // size, -1, 0)
        place = pixels + motion[row, column] * size / render
        place = place.round(3)  # A still scene's motion is 0 only up to rounding.
        is_inside = ((place >= 0) & (place <= size - 1)).all(-1)
        corner = np.floor(place).clip(0, size - 2).astype(int)
        moved = sum(
            before[corner[..., 1] + down, corner[..., 0] + across]
            * (1 - np.abs(place - corner - (across, down))).prod(-1, keepdims=True)
            for down, across in np.ndindex(2, 2)
        )
        changes.append(np.abs(now - moved)[is_inside].mean())
    return 255 * float(np.mean(changes))


def pictures(engines: dict[str, d4r.Engine], frames: list[Frame], truths: np.ndarray) -> Arrays:
    """The scored frames of Lanczos, each engine and the truth, as a display would show them."""
    exposure = GREY / truths[0].mean()
    ways = {"Lanczos": [lanczos(shown(f["color"], exposure), f["jitter"], OUTPUT) for f in frames[-SCORED:]]}
    for name, engine in engines.items():
        results = [engine.run(**each, reset=number == 0) for number, each in enumerate(frames)]
        ways[name] = [shown(each, exposure) for each in results[-SCORED:]]
    return {name: np.array(each) for name, each in ways.items()} | {"truth": shown(truths, exposure)}


def marks(results: np.ndarray, truths: np.ndarray, frames: list[Frame]) -> tuple[float, float]:
    """The PSNR and the flicker."""
    motions = (each["motion"] for each in frames[1 - SCORED :])
    return float(np.mean(list(map(psnr, results, truths)))), flicker(results - truths, motions)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="+", help="names or paths")
    parser.add_argument("--cache", type=Path, default=Path("build/rooms"), help="where the rooms are kept")
    parser.add_argument("--sheet", type=Path, help="a picture: a row for each trial, a column for each way")
    parser.add_argument("--backend", default="auto")
    arguments = parser.parse_args()
    engines = {
        name: d4r.Engine(d4r.load(name), arguments.backend, output_size=OUTPUT) for name in arguments.models
    }
    rows = []
    for trial, takes in TRIALS.items():
        figures = []
        for take in takes:
            frames, truths = load(arguments.cache, take)
            *results, truth = pictures(engines, frames, truths).values()
            figures.append([marks(each, truth, frames) for each in results])
        rows.append(np.hstack([each[-1] for each in (*results, truth)]))
        plain, *others = np.mean(figures, 0)
        report(f"{trial}: Lanczos", plain[0], "dB", note=f"flicker {plain[1]:.2f}")
        for name, (score, change) in zip(engines, others, strict=True):
            report(f"  {name}", score, "dB", note=f"flicker {change:.2f}; gains {score - plain[0]:.2f} dB")
    for engine in engines.values():
        engine.close()
    if arguments.sheet:
        sheet = np.uint8(255 * np.vstack(rows) + 0.5).repeat(2, 0).repeat(2, 1)
        Image.fromarray(sheet).save(arguments.sheet)


if __name__ == "__main__":
    main()
