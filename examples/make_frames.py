"""Renders a short generated scene, and lists it in a frames.json for the temporal upscaler.

python examples/make_frames.py scene
d4r run scene/frames.json --format png
"""

import argparse
import json
import sys
from itertools import islice
from pathlib import Path

import numpy as np

sys.path.append(str(Path(__file__).parents[1] / "training"))

import scenes


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--frames", type=int, default=16)
    parser.add_argument("--size", type=int, nargs=2, default=(240, 136), metavar=("WIDTH", "HEIGHT"))
    parser.add_argument("--seed", type=int, default=101)
    arguments = parser.parse_args()
    render, listed = tuple(arguments.size), []
    output = (2 * render[0], 2 * render[1])
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for number, frame in enumerate(islice(scenes.film(arguments.seed, render, output), arguments.frames)):
        # Raw files: RGBA and motion in 16-bit floats, and depth in 32-bit ones.
        rgba = np.dstack([frame["color"], np.ones_like(frame["depth"])])
        images = {
            "color": rgba.astype("<f2"),
            "motion": frame["motion"].astype("<f2"),
            "depth": frame["depth"],
        }
        names = {role: f"{role}_{number:04}.raw" for role in images}
        for role, image in images.items():
            image.tofile(arguments.folder / names[role])
        listed.append(names | {"render": render, "jitter": frame["jitter"]})
    (arguments.folder / "frames.json").write_text(json.dumps({"output": output, "frames": listed}, indent=1))


if __name__ == "__main__":
    main()
