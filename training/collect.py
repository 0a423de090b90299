"""Gathers the training photographs, as lossless WebP, and typefaces from unpacked sources into one folder.

    python training/collect.py PHOTOS SOURCE...

docs/built-in.md says where the sources come from. Only the files named here are taken: all have free
licences.
"""

import argparse
import shutil
from pathlib import Path

from PIL import Image

from d4r.media.pictures import read_picture

WANTED = (
    "*-lossless.jxl",
    *(
        "*_by_Aitzol_Berasategi.jpg",
        "*_by_freespace.jpg",
        "seeding_by_*.jpg",
        "umang_by_*.jpg",
        "Wine_by_*.jpg",
    ),
    "500px/*_srgb8.png",
    *(f"data/{name}.png" for name in ("astronaut", "coffee", "brick", "grass", "gravel", "ihc")),
)
FACES = (
    *(f"DejaVu{name}.ttf" for name in ("Sans", "Sans-Bold", "Sans-Oblique", "SansMono", "Serif")),
    *(f"STIXGeneral{name}.ttf" for name in ("", "Bol", "Italic")),
)
JPEG_REDUCTION = 3
"""It takes out the wallpapers' own artefacts and softness."""


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("photos", type=Path)
    parser.add_argument("sources", type=Path, nargs="+")
    arguments = parser.parse_args()
    arguments.photos.mkdir(parents=True, exist_ok=True)
    for path in (
        path for source in arguments.sources for pattern in WANTED for path in source.rglob(pattern)
    ):
        image = Image.fromarray(read_picture(path).colour.squeeze()).convert("RGB")
        if path.suffix == ".jpg":
            image = image.resize([side // JPEG_REDUCTION for side in image.size], Image.Resampling.LANCZOS)
        image.save(arguments.photos / f"{path.stem}.webp", lossless=True)
    for path in (path for source in arguments.sources for name in FACES for path in source.rglob(name)):
        shutil.copy(path, arguments.photos)


if __name__ == "__main__":
    main()
