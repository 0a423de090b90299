"""Generated pictures: what photographs have too little of."""

import string
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageDraw, ImageFont

LETTERS = list(string.ascii_lowercase * 3 + string.ascii_uppercase + string.digits + " " * 14 + ".,:-()%/")
FINE = 3
"""Shapes are drawn so many times too large, and then reduced."""


@cache
def font(face: Path | None, size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(face, size) if face else ImageFont.load_default(size)


def read_photos(folder: Path) -> list[Image.Image]:
    photos = [Image.open(path).convert("RGB") for path in sorted(folder.glob("*.*")) if path.suffix != ".ttf"]
    if not photos:
        raise SystemExit(f"{folder} holds no photographs; see docs/built-in.md")
    return photos


def colour(random: Generator) -> tuple[int, ...]:
    grey = random.choice([0, 255, random.uniform(0, 255)], p=[0.15, 0.15, 0.7])
    share = random.choice([0, random.uniform(0, 0.5), random.uniform(0.5, 1)])
    return tuple(np.rint(grey + share * (random.uniform(0, 255, 3) - grey)).astype(int).tolist())


def _reduced(random: Generator, image: Image.Image) -> Image.Image:
    ways = (Image.Resampling.BOX, Image.Resampling.BICUBIC, Image.Resampling.BILINEAR)
    return image.resize((image.width // FINE, image.height // FINE), ways[random.integers(3)])


def text(
    random: Generator, side: int, faces: Sequence[Path] = (), sizes: tuple[float, float] = (14, 70)
) -> Image.Image:
    """Lines of random letters, in Aileron (CC0), which Pillow carries, or in one of the `faces`."""
    paper = (255, 255, 255) if random.random() < 0.4 else colour(random)
    image = Image.new("RGB", (side, side), paper)
    draw, top = ImageDraw.Draw(image), -random.integers(10)
    while top < side:
        size = int(np.exp(random.uniform(*np.log(sizes))))
        ink = colour(random) if random.random() < 0.5 else (0,) * 3 if sum(paper) > 380 else (255,) * 3
        line, weight = "".join(random.choice(LETTERS, 3 * side // size)), random.choice([0, size / 30])
        face = random.choice([None, None, *faces]) if faces else None
        draw.text(
            (-random.uniform(0, size), top), line, ink, font(face, size), stroke_width=0 if face else weight
        )
        top += size * random.uniform(1, 1.5)
    return image


def askew_text(
    random: Generator, side: int, faces: Sequence[Path], sizes: tuple[float, float]
) -> Image.Image:
    """As a scanner or a camera sees it: turned by a few degrees, and off the pixels' grid."""
    margin = side // 5
    large = text(random, 2 * (side + margin), faces, (2 * sizes[0], 2 * sizes[1]))
    large = large.rotate(random.normal(0, 3), Image.Resampling.BILINEAR)
    return large.resize((side, side), Image.Resampling.BICUBIC, (margin, margin, *[2 * side + margin] * 2))


def line_art(random: Generator, side: int) -> Image.Image:
    """Flat colours with outlines, and curves."""
    large = side * FINE
    image = Image.new("RGB", (large, large), (255, 255, 255) if random.random() < 0.4 else colour(random))
    draw, ink = ImageDraw.Draw(image), (0, 0, 0) if random.random() < 0.6 else colour(random)
    turn = np.linspace(0, 2 * np.pi, 90)
    for _ in range(random.integers(5, 30)):
        centre, width = random.uniform(0, large, 2), int(random.uniform(1, 5) * FINE)
        waves = random.normal(0, large / 6, (3, 1, 2)) / np.c_[[1, 3, 6]][..., None]
        points = centre + (
            waves * np.sin(np.c_[1:4][..., None] * turn[:, None] + random.uniform(0, 7, (3, 1, 2)))
        ).sum(0)
        kind = random.integers(4)
        if kind == 0:
            corners = np.sort(random.integers(0, side, (2, 2)), axis=0).ravel() * FINE
            draw.rectangle(corners.tolist(), colour(random) if random.random() < 0.5 else None, ink, width)
            continue
        outline = list(map(tuple, points[:: 22 if kind == 1 else 1].tolist()))
        if random.random() < 0.5:
            draw.polygon(outline, colour(random))
        draw.line(outline, ink, width, "curve")
    return _reduced(random, image)


def leaves(random: Generator, side: int, photo: Image.Image | None = None) -> Image.Image:
    """Discs of all sizes that hide each other, which have a photograph's statistics."""
    image = Image.new("RGB", (side * FINE, side * FINE), colour(random))
    draw, palette = ImageDraw.Draw(image), [colour(random) for _ in range(12)]
    if photo:
        palette = [photo.getpixel(tuple(random.integers(0, photo.size).tolist())) for _ in range(60)]
    count = side * side // 80
    radii = np.minimum(random.uniform(1.5, 5) * random.random(count) ** -0.55, side / 3) * FINE
    places, shapes = random.uniform(0, side * FINE, (count, 2)), random.uniform(0.5, 1, (count, 2))
    boxes = np.hstack([places - radii[:, None] * shapes, places + radii[:, None] * shapes])
    for box, pick in zip(boxes.tolist(), random.integers(len(palette), size=count), strict=True):
        draw.ellipse(box, palette[pick])
    return _reduced(random, image)


def clouds(random: Generator, side: int) -> Image.Image:
    noise = random.normal(size=(side, side, 1)) + random.uniform(0, 0.8) * random.normal(size=(side, side, 3))
    frequency = np.hypot(*np.meshgrid(*[np.fft.fftfreq(side)] * 2))[..., None] + 0.01
    shaped = np.fft.ifft2(
        np.fft.fft2(noise, axes=(0, 1)) / frequency ** random.uniform(0.3, 1.8), axes=(0, 1)
    ).real
    shaped = (shaped - shaped.mean()) / shaped.std()
    return Image.fromarray(np.uint8((128 + random.uniform(20, 70) * shaped).clip(0, 255)))


def crop(random: Generator, side: int, photos: list[Image.Image]) -> Image.Image:
    """Of a photograph, at its own size or reduced. Flat parts are mostly passed over."""
    for _ in range(4):
        photo = photos[random.integers(len(photos))]
        span = side if random.random() < 0.55 else int(min(side * random.uniform(1.1, 2.2), *photo.size))
        left, top = (int(random.integers(max(1, length - span + 1))) for length in photo.size)
        part = photo.crop((left, top, left + span, top + span))
        if np.abs(np.diff(np.asarray(part)[::4, :, 1].astype(np.int16), axis=1)).mean() > random.uniform(
            0, 4
        ):
            break
    return part.resize(
        (side, side), Image.Resampling.LANCZOS if random.random() < 0.5 else Image.Resampling.BICUBIC
    )


def collage(random: Generator, side: int, photos: list[Image.Image]) -> Image.Image:
    """Blots and bands, cut from photographs. Their edges are as hard as a photograph's hardest."""
    image = crop(random, side, photos)
    for _ in range(random.integers(1, 5)):
        cells = np.exp(random.uniform(1, 3) + random.normal(0, 0.4, 2)).astype(int) + 2
        waves = Image.fromarray(random.normal(size=cells).astype(np.float32))
        waves = waves.resize((side * 3 // 2,) * 2, Image.Resampling.BICUBIC)
        height = np.asarray(waves.rotate(random.uniform(0, 180), Image.Resampling.BILINEAR))
        height = height[side // 4 :, side // 4 :][:side, :side]
        inside = random.uniform(0.03, 0.4) - np.abs(height) if random.random() < 0.5 else height - 0.4
        distance = inside / (np.hypot(*np.gradient(height)) + 1e-6)  # From the edge, in pixels.
        mask = np.uint8(127.5 + 127.5 * np.tanh(distance / random.uniform(0.4, 1.6)))
        layer = Image.blend(
            crop(random, side, photos), Image.new("RGB", image.size, colour(random)), random.random() ** 0.7
        )
        image.paste(layer, mask=Image.fromarray(mask))
    return image
