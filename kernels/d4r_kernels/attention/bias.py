"""A window's biases as f16 tiles. Those that follow from relative places repeat, and are kept once."""

import numpy as np
from numpy.typing import NDArray

from d4r_kernels.attention.problem import NO_KEY


def distinct_tiles(bias: NDArray[np.float32], side: int) -> tuple[list[bytes], NDArray[np.intp]]:
    """Return the tiles as right operands, and their numbers by [head][down][across]. Tile 0 has no keys."""
    # A softmax does not see a constant, and f16 is finest near 0.
    lowered = np.maximum(bias - bias.max((1, 2), keepdims=True), NO_KEY / 2)
    rows = np.pad(lowered, ((0, 0), (0, -bias.shape[1] % side), (0, 0)))
    whole = np.pad(rows, ((0, 0), (0, 0), (0, -bias.shape[2] % side)), constant_values=NO_KEY)
    tiles = (
        whole.astype("<f2").reshape(len(bias), len(rows[0]) // side, side, -1, side).transpose(0, 1, 3, 4, 2)
    )
    numbers = {np.full(side**2, NO_KEY, "<f2").tobytes(): 0}
    places = [numbers.setdefault(each.tobytes(), len(numbers)) for each in tiles.reshape(-1, side**2)]
    return list(numbers), np.reshape(places, tiles.shape[:3])
