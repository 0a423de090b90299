"""Generated pictures that bring out what f16 does to a network. Hard edges hurt far more than photographs."""

import numpy as np

from d4r.graph.ops import Floats

PROBE_SIDE = 48


def probes(channels: int) -> dict[str, Floats]:
    random = np.random.default_rng(0)
    y, x = np.mgrid[:PROBE_SIDE, :PROBE_SIDE]

    # Cells of 4×6 pixels, each with a 3×5 glyph in a saturated colour, on white.
    inks = random.integers(0, 2, (PROBE_SIDE // 6, PROBE_SIDE // 4, channels))[y // 6, x // 4]
    is_glyph = (random.random((PROBE_SIDE, PROBE_SIDE)) < 0.55) & (x % 4 < 3) & (y % 6 < 5)
    text = np.where(is_glyph[..., None], inks, 1)

    is_line = (np.hypot(x - 20, y - 26) % 9 < 1) | ((2 * x + y) % 23 < 2)
    lines = np.repeat(~is_line[..., None], channels, axis=2)

    noise = random.random((PROBE_SIDE, PROBE_SIDE, channels))
    return {
        name: each.astype(np.float32)
        for name, each in (("text", text), ("line art", lines), ("noise", noise))
    }
