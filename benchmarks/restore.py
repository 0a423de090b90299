"""Scores a network that enlarges damaged pictures, beside bicubic, `picture` and any other.

    python benchmarks/restore.py restore.d4r --pictures SET5/HR --small SET5/LR_x2
    python benchmarks/restore.py restore.d4r --peers realesr-animevideov3.pth --sheet restore.png

The first gives the scores that `restore` has targets for. Both add frames of H.264 and a scanned page, which
are made here and not by the training's code. Scores are the PSNR of luma, at the network's own scale.
"""

import argparse
import io
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import av
import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont

import d4r
from d4r.metrics import luma, psnr
from reporting import report

Pair = tuple[Image.Image, Image.Image]
"""What is given, and its truth."""
Way = Callable[[Image.Image], Image.Image]
PHOTO = Path(__file__).parents[1] / "examples/chelsea.png"
SIZE = 384, 240
"""Of the truths that are made here."""
JPEG_QUALITY, LEAST_GAIN, MOST_LOSS = 40, 1.5, 1.5
CRF, CLIP_FRAMES = 28, 12
WORDS = """Invoice 2048-17, payable within 30 days.
The quick brown fox jumps over the lazy dog,
and five boxing wizards jump quickly (twice).
Minimum illumination: 0.85 lx at 1/60 s; 93% of
all measurements lay between 6.38 and 8.06 mm.
Please return the signed form to room B 41."""


def saved(image: Image.Image, quality: int) -> Image.Image:
    image.save(file := io.BytesIO(), "jpeg", quality=quality)
    return Image.open(file).convert("RGB")


def reduced(image: Image.Image, scale: int) -> Image.Image:
    return image.resize([side // scale for side in image.size], Image.Resampling.BICUBIC)


def filmed(original: Image.Image, scale: int) -> Pair:
    """The last frame of a pan to the picture's middle."""
    left, top = ((whole - part) // 2 for whole, part in zip(original.size, SIZE, strict=True))
    places = [(left + 2 * early, top + early) for early in reversed(range(CLIP_FRAMES))]
    truths = [original.crop((x, y, x + SIZE[0], y + SIZE[1])) for x, y in places]
    ways = av.video.reformatter.Interpolation
    exact = {"interpolation": ways.BICUBIC | ways.ACCURATE_RND | ways.FULL_CHR_H_INT}
    with av.open(file := io.BytesIO(), "w", "mp4") as clip:
        track = clip.add_stream("libx264", 25, {"crf": str(CRF), "threads": "1"})
        track.width, track.height = (side // scale for side in SIZE)
        for each in truths:
            frame = av.VideoFrame.from_image(reduced(each, scale))
            clip.mux(track.encode(frame.reformat(format="yuv420p", **exact)))
        clip.mux(track.encode())
    with av.open(io.BytesIO(file.getvalue())) as clip:
        *_, last = clip.decode(video=0)
        return last.to_image(**exact), truths[-1]


def _fine_canvas(colour: str) -> tuple[Image.Image, ImageDraw.ImageDraw]:
    """It is four times too large, and has room for a pan."""
    image = Image.new("RGB", (4 * SIZE[0] + 256, 4 * SIZE[1] + 256), colour)
    return image, ImageDraw.Draw(image)


def cartoon() -> Image.Image:
    (image, draw), random = _fine_canvas("#9fd3f2"), np.random.default_rng(1)
    for corners in random.choice([3, 4, 5, 60, 60], 40).tolist():
        circle = (*random.uniform(0, image.size), random.uniform(50, 220))
        paint = tuple(random.integers(70, 256, 3).tolist())
        draw.regular_polygon(circle, corners, random.uniform(0, 90), paint, "#201820", 7)
    draw.text(
        (520, 480),
        "Where did they go?",
        "white",
        ImageFont.load_default(84),
        stroke_width=6,
        stroke_fill="black",
    )
    return reduced(image, 4)


def scanned(scale: int) -> Pair:
    """A page that lies askew, seen through a soft lens by a noisy sensor, and saved as JPEG."""
    image, draw = _fine_canvas("#efe9dc")
    for top, size in ((30, 92), (710, 68)):
        draw.multiline_text((170, top), WORDS, "#26242b", ImageFont.load_default(size), spacing=size // 4)
    page = image.rotate(0.8, Image.Resampling.BICUBIC).crop((128, 128, image.width - 128, image.height - 128))
    seen = np.asarray(reduced(page.filter(ImageFilter.GaussianBlur(1.6 * scale)), 4 * scale))
    seen = seen + np.random.default_rng(2).normal(0, 4, seen.shape)
    return saved(Image.fromarray(np.uint8(seen.round().clip(0, 255))), 60), reduced(page, 4)


def read_pairs(truths: Path, smalls: Path, scale: int) -> list[Pair]:
    """At a scale of 1, the small pictures are their own truths."""
    small, large = (
        [Image.open(path).convert("RGB") for path in sorted(folder.iterdir())]
        for folder in (smalls, truths if scale > 1 else smalls)
    )
    if any(whole.width // scale != part.width for part, whole in zip(small, large, strict=True)):
        raise SystemExit(f"the network's scale is {scale}, so {smalls} must be so many times smaller")
    return [
        (part, whole.crop((0, 0, scale * part.width, scale * part.height)))
        for part, whole in zip(small, large, strict=True)
    ]


def score(result: Image.Image, truth: Image.Image, scale: int) -> float:
    return psnr(*(luma(np.asarray(each) / 255)[scale:-scale, scale:-scale] for each in (result, truth)))


def sheet(rows: list[dict[str, Image.Image]]) -> Image.Image:
    """Each row shows the middle of its pictures at twice their size, under their names."""
    width, height, band = SIZE[0], SIZE[1] + 80, 24
    image = Image.new("RGB", (len(rows[0]) * (width + 4) - 4, band + len(rows) * (height + 4) - 4), "white")
    for column, name in enumerate(rows[0]):
        left = column * (width + 4)
        ImageDraw.Draw(image).text((left + 2, 3), name, "black", ImageFont.load_default(16))
        for at, row in enumerate(rows):
            part = row[name].crop((width // 4, 70, 3 * width // 4, 70 + height // 2))
            image.paste(
                part.resize((width, height), Image.Resampling.NEAREST), (left, band + at * (height + 4))
            )
    return image


def compare(ways: dict[str, Way], scale: int, published: list[Pair], sheet_path: Path | None) -> None:
    """The last of the ways is the one that is judged."""

    def trial(title: str, pairs: list[Pair]) -> tuple[dict[str, float], dict[str, Image.Image]]:
        results = {name: [way(given) for given, _ in pairs] for name, way in ways.items()}
        means = {
            name: np.mean([score(each, truth, scale) for each, (_, truth) in zip(own, pairs, strict=True)])
            for name, own in results.items()
        }
        *others, (_, ours) = means.items()
        report(title, ours, "dB", note=", ".join(f"{name} {mean:.2f}" for name, mean in others))
        return means, {name: own[0] for name, own in results.items()} | {"truth": pairs[0][1]}

    if published:
        *_, judged = ways
        clean, _ = trial("as published", published)
        pairs = [(saved(given, JPEG_QUALITY), truth) for given, truth in published]
        harmed, _ = trial(f"then JPEG at {JPEG_QUALITY}", pairs)
        if scale == 2:
            gain = harmed[judged] - harmed["bicubic"]
            verdict = f"target {LEAST_GAIN}: {'met' if gain >= LEAST_GAIN else 'MISSED'}"
            report("  gain over bicubic on JPEG", gain, "dB", note=verdict)
            report("  loss to picture as published", clean["picture"] - clean[judged], "dB", MOST_LOSS)
    made = {
        f"a photograph, H.264 at CRF {CRF}": filmed(Image.open(PHOTO).convert("RGB"), scale),
        f"a cartoon, H.264 at CRF {CRF}": filmed(cartoon(), scale),
        "a scanned page": scanned(scale),
    }
    rows = [trial(title, [pair])[1] for title, pair in made.items()]
    if sheet_path:
        sheet(rows).save(sheet_path, quality=95)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", help="a name or a path")
    parser.add_argument("--peers", nargs="+", default=[], help="other models, which run at its scale")
    parser.add_argument("--pictures", type=Path, help="a folder of originals")
    parser.add_argument("--small", type=Path, help="the same, smaller by its scale, in the same order")
    parser.add_argument("--sheet", type=Path, help="a picture of the results on H.264 and the page")
    parser.add_argument("--backend", default="auto")
    arguments = parser.parse_args()
    if bool(arguments.pictures) != bool(arguments.small):
        parser.error("--pictures and --small go together")
    scale = int(d4r.load(arguments.model).scale)
    published = read_pairs(arguments.pictures, arguments.small, scale) if arguments.pictures else []
    models = {"picture": "picture"} if scale > 1 else {}
    models |= {Path(each).stem: each for each in (*arguments.peers, arguments.model)}
    ways: dict[str, Way] = {
        "bicubic": lambda given: given.resize([scale * side for side in given.size], Image.Resampling.BICUBIC)
    }
    with ExitStack() as stack:
        for name, path in models.items():
            engine = stack.enter_context(d4r.Engine(d4r.load(path), arguments.backend, scale=scale))
            ways[name] = lambda given, engine=engine: Image.fromarray(engine.run(np.asarray(given)))
        compare(ways, scale, published, arguments.sheet)


if __name__ == "__main__":
    main()
