"""What the picture networks learn from: pages of small tiles, each with its enlargement.

The photographs are few, so most pages may be enlarged by a teacher, a larger network that has seen many more.
The others are reduced from a known original, in several ways.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from numpy.random import Generator
from PIL import Image

import drawings

TILE, ACROSS = 128, 3
SIDE = TILE * ACROSS
"""In small pixels."""
FILTERS = {"BICUBIC": 0.62, "BOX": 0.2, "BILINEAR": 0.04, "LANCZOS": 0.1, "NEAREST": 0.04}
LUMA = (0.299, 0.587, 0.114)

Damage = Callable[[Generator, np.ndarray], np.ndarray]

photos: list[Image.Image] = []
faces: list[Path] = []


def read_sources(folder: Path) -> None:
    photos[:], faces[:] = drawings.read_photos(folder), sorted(folder.glob("*.ttf"))


def for_a_teacher(damage: Damage, seed: int, number: int) -> tuple[np.ndarray, np.ndarray]:
    """A small page with its damage, and without. It is reduced as the teachers' own pictures were."""
    random = np.random.default_rng([seed, 0, number])

    def tile() -> np.ndarray:
        photo = photos[random.integers(len(photos))]
        makers = {
            partial(_view, photo=photo): 0.68,
            partial(drawings.collage, photos=photos): 0.22,
            partial(drawings.leaves, photo=photo): 0.05,
            drawings.line_art: 0.05,
        }
        large = _turned(random, _recoloured(random, _one_of(random, makers)(random, 2 * TILE)))
        return np.asarray(Image.fromarray(large).resize((TILE, TILE), Image.Resampling.BICUBIC))

    small = _page([tile() for _ in range(ACROSS**2)])
    return damage(random, small), small


def with_original(
    damage: Damage, kinds: dict[str, float], seed: int, scale: int, number: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A small page with its damage, and without; and the large one. `kinds` gives the tiles' shares."""
    random = np.random.default_rng([seed, scale, number])
    large_enough = [each for each in photos if min(each.size) >= scale * TILE]
    lettering = {"faces": faces, "sizes": (5.5 * scale, 30 * scale)}
    makers = {
        "photograph": partial(drawings.crop, photos=large_enough),
        "turned photograph": partial(_square_view, photos=large_enough),
        "collage": partial(drawings.collage, photos=large_enough),
        "text": partial(drawings.text, **lettering),
        "askew text": partial(drawings.askew_text, **lettering),
        "line art": drawings.line_art,
    }

    def tile() -> np.ndarray:
        kind = _one_of(random, kinds)
        pixels = _recoloured(random, makers[kind](random, scale * TILE))
        return pixels if kind.endswith("text") and random.random() < 0.9 else _turned(random, pixels)

    large = _page([tile() for _ in range(ACROSS**2)])
    # A shift keeps the tiles' seams off the small pixels' grid.
    large = np.roll(large, random.integers(scale * TILE, size=2), (0, 1))
    small = np.asarray(
        Image.fromarray(large).resize((SIDE, SIDE), Image.Resampling[_one_of(random, FILTERS)])
    )
    return damage(random, small), small, large


def _one_of(random: Generator, shares: dict):
    return list(shares)[random.choice(len(shares), p=list(shares.values()))]


def _page(tiles: list[np.ndarray]) -> np.ndarray:
    return np.vstack([np.hstack(tiles[at : at + ACROSS]) for at in range(0, ACROSS**2, ACROSS)])


def _view(random: Generator, side: int, photo: Image.Image) -> Image.Image:
    """An oblong part of about `side` to twice that, which may be turned. The caller makes it square."""
    angle = random.uniform(0, np.pi / 2) * (random.random() < 0.5)
    slack = np.cos(angle) + np.sin(angle)
    size = side * np.exp(random.uniform(-0.3, 0.8) + random.normal(0, 0.1, 2))
    size *= min(1, min(photo.size) / (slack * size.max()))
    reach = slack * size.max() / 2
    for _ in range(3):
        x, y = (reach + random.random() * (length - 2 * reach) for length in photo.size)
        part = photo.crop((x - reach, y - reach, x + reach, y + reach))
        if np.abs(np.diff(np.asarray(part)[::8, ::2, 1].astype(np.int16))).mean() > random.uniform(0, 6):
            break
    part = part.rotate(np.degrees(angle), Image.Resampling.BICUBIC)
    return part.crop((*np.ceil(reach - size / 2), *np.floor(reach + size / 2)))


def _square_view(random: Generator, side: int, photos: list[Image.Image]) -> Image.Image:
    part = _view(random, side, photos[random.integers(len(photos))])
    return part.resize((side, side), Image.Resampling.LANCZOS)


def _recoloured(random: Generator, image: Image.Image) -> np.ndarray:
    if random.random() < 0.5:
        colours = np.eye(3)[random.permutation(3) if random.random() < 0.6 else range(3)]
        saturation = random.choice([0, random.uniform(0.7, 1.9)], p=[0.1, 0.9])
        contrast = random.uniform(0.7, 1.4) * random.choice([1, -1], p=[0.9, 0.1])
        matrix = contrast * (saturation * np.eye(3) + (1 - saturation) * np.array(LUMA)) @ colours
        offset = np.full(3, 128 - contrast * random.uniform(100, 156))
        image = image.convert("RGB", tuple(np.c_[matrix, offset].ravel()))
    return np.asarray(image)


def _turned(random: Generator, pixels: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(np.rot90(pixels[:: random.choice([1, -1])], random.integers(4)))
