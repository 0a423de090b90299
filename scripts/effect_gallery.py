"""Makes docs/images/effects.jpg: each effect on the example picture, labelled with its chain."""

import textwrap
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from OpenImageIO import ROI, UINT8, ImageBuf, ImageBufAlgo

import d4r
from d4r.graph.signatures import EFFECTS
from d4r.media.pictures import read_picture

ROOT = Path(__file__).parents[1]
COLUMNS, WIDTH, GAP = 4, 224, 8
FONT_SIZE, LINE_HEIGHT, LINE_CHARACTERS, LABEL_LINES = 13, 16, 35, 2

SETTINGS = {
    "rotate": ":angle 20",
    "zoom": ":amount 1.8",
    "ripple": ":amplitude 5 :frequency 4",
    "brightness": ":factor 1.5",
    "hue_shift": ":degrees 90",
    "color_cycle": ":time 0.6",
    "saturation": ":amount 2",
    "contrast": ":amount 2",
    "color_adjust": ":brightness 0.15 :contrast 1.5 :saturation 0.5",
    "vignette": ":strength 1 :radius 0.2",
    "scanlines": ":intensity 0.6 :spacing 3",
    "noise": ":amount 0.25",
    "film_grain": ":amount 0.25",
}
"""Where the defaults would show little or nothing."""
CHAINS = [
    "(->)",
    *(f"({name} {SETTINGS[name]})" if name in SETTINGS else f"({name})" for name in EFFECTS),
    "(flip :vertical true)",
    "(-> (sepia) (vignette) (film_grain))",
    "(-> (zoom :amount 0.7) (ripple) (invert))",
]


def tile(chain: str, picture: NDArray[np.uint8]) -> NDArray[np.uint8]:
    model = d4r.load(fx=chain)
    second = {"other": picture[:, ::-1]} if "other" in model.graph.inputs else {}
    with d4r.Engine(model, "cpu") as engine:
        result = engine.run(picture, **second)
    label = ImageBuf(np.full((LABEL_LINES * LINE_HEIGHT + GAP, WIDTH, 3), 255, np.uint8))
    for number, line in enumerate(textwrap.wrap(chain, LINE_CHARACTERS), 1):
        if not ImageBufAlgo.render_text(label, 0, number * LINE_HEIGHT, line, FONT_SIZE, "", (0, 0, 0)):
            raise SystemExit(f"cannot draw the labels: {label.geterror()}")
    labelled = np.vstack([result, label.get_pixels(UINT8)])
    return np.pad(labelled, ((GAP // 2,) * 2, (GAP // 2,) * 2, (0, 0)), constant_values=255)


def main() -> None:
    full = read_picture(ROOT / "examples/chelsea.png").colour
    size = ROI(0, WIDTH, 0, WIDTH * full.shape[0] // full.shape[1], 0, 1, 0, 3)
    picture = ImageBufAlgo.resize(ImageBuf(np.ascontiguousarray(full)), roi=size)
    tiles = [tile(chain, picture.get_pixels(UINT8)) for chain in CHAINS]
    tiles += [np.full_like(tiles[0], 255)] * (-len(tiles) % COLUMNS)
    rows = [np.hstack(tiles[first : first + COLUMNS]) for first in range(0, len(tiles), COLUMNS)]
    sheet = ImageBuf(np.vstack(rows))
    sheet.specmod().attribute("compression", "jpeg:72")
    if not sheet.write(str(ROOT / "docs/images/effects.jpg")):
        raise SystemExit(sheet.geterror())


if __name__ == "__main__":
    main()
