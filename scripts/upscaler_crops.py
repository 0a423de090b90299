"""Draws the docs' side-by-side crops of the two built-in upscalers. Neither was trained on these pictures.

python scripts/upscaler_crops.py docs/images
"""

import sys
from collections import deque
from itertools import islice
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT / "benchmarks"))

import d4r  # noqa: E402
import quality  # noqa: E402
from d4r.engine.sessions import Session  # noqa: E402
from d4r.formats import onnx_export  # noqa: E402

WIDTH, HEIGHT, GAP, CAPTION = 288, 192, 6, 24


def sheet(rows: list[dict[str, np.ndarray]], zoom: int) -> Image.Image:
    """Each picture's top left corner, with its pixels enlarged."""
    across, down = WIDTH + GAP, HEIGHT + GAP
    image = Image.new("RGB", (len(rows[0]) * across - GAP, CAPTION + len(rows) * down - GAP), "white")
    for column, name in enumerate(rows[0]):
        ImageDraw.Draw(image).text((column * across + 2, 2), name, "black", ImageFont.load_default(16))
        for row, pictures in enumerate(rows):
            crop = pictures[name][: HEIGHT // zoom, : WIDTH // zoom].repeat(zoom, 0).repeat(zoom, 1)
            image.paste(Image.fromarray(crop), (column * across, CAPTION + row * down))
    return image


def picture_rows() -> list[dict[str, np.ndarray]]:
    cat = Image.open(ROOT / "examples/chelsea.png").convert("RGB").crop((120, 80, 320, 240))
    drawn = Image.new("RGB", (200, 160), "white")
    drawn.paste(quality.drawings.line_art(np.random.default_rng([4, 9]), 160), (-30, 36))
    for line, words in enumerate(("Speed first,", "then trust. 0123")):
        ImageDraw.Draw(drawn).text((3, 18 * line), words, "black", ImageFont.load_default(17 - 4 * line))
    rows = []
    with d4r.Engine(d4r.load("bicubic")) as plain, d4r.Engine(d4r.load("picture")) as ours:
        for truth in (cat, drawn):
            small = np.asarray(truth.resize((100, 80), Image.Resampling.BICUBIC))
            rows.append({"bicubic": plain.run(small), "d4r": ours.run(small), "original": np.asarray(truth)})
    return rows


def onnx_rows() -> list[dict[str, np.ndarray]]:
    cat = Image.open(ROOT / "examples/chelsea.png").convert("RGB").crop((120, 80, 264, 176)).reduce(3)
    small, row = np.asarray(cat), {}
    row["input"] = small.repeat(2, 0).repeat(2, 1)
    for name, fx in (
        ("picture.onnx", None),
        ("with effects in the file", "(-> (sepia) (vignette :strength 1))"),
    ):
        session = Session(onnx_export.write(d4r.load("picture", fx=fx)))
        (large,) = session.run({"input": small.transpose(2, 0, 1)[None] / np.float32(255)})
        row[name] = np.uint8(np.rint(255 * large[0].transpose(1, 2, 0).clip(0, 1)))
    return [row]


def temporal_rows() -> list[dict[str, np.ndarray]]:
    rows = []
    with d4r.Engine(d4r.load("temporal")) as engine:
        for film, seed, top in ((quality.ray_tracer.film, 100, 20), (quality.scenes.film, 101, 40)):
            frames = islice(film(seed, (128, 72), (256, 144), 2, quality.SAMPLES), 20)
            (last,) = deque(quality.upscaled(engine, frames), 1)
            rows.append({name: np.uint8(np.rint(255 * each[top:, 30:])) for name, each in last.items()})
    return rows


if __name__ == "__main__":
    sheet(picture_rows(), 3).save(Path(sys.argv[1]) / "picture-upscaler.png", optimize=True)
    sheet(onnx_rows(), 3).save(Path(sys.argv[1]) / "onnx.png", optimize=True)
    sheet(temporal_rows(), 3).save(Path(sys.argv[1]) / "temporal-upscaler.png", optimize=True)
