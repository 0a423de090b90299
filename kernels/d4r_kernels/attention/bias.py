"""A window's biases as f16 tiles. Those that follow from relative places repeat, and are kept once."""

import numpy as np
from numpy.typing import NDArray

from d4r_kernels.attention.problem import NO_KEY
from d4r_shaders import MatrixUnits


def is_added_by_product(units: MatrixUnits) -> bool:
    """The identity times a right operand is quicker than loading a tile of sums, but takes square tiles."""
    return units.m == units.k


def distinct_tiles(bias: NDArray[np.float32], units: MatrixUnits) -> tuple[list[bytes], NDArray[np.intp]]:
    """Return the tiles as they are loaded, and their numbers by [head][down][across]. Tile 0 has no keys."""
    m, n = units.m, units.n
    # A softmax does not see a constant, and f16 is finest near 0.
    lowered = np.maximum(bias - bias.max((1, 2), keepdims=True), NO_KEY / 2)
    rows = np.pad(lowered, ((0, 0), (0, -bias.shape[1] % m), (0, 0)))
    whole = np.pad(rows, ((0, 0), (0, 0), (0, -bias.shape[2] % n)), constant_values=NO_KEY)
    tiles = whole.astype("<f2").reshape(len(bias), len(rows[0]) // m, m, -1, n).swapaxes(2, 3)
    tiles = tiles.swapaxes(3, 4) if is_added_by_product(units) else tiles
    numbers = {np.full(m * n, NO_KEY, "<f2").tobytes(): 0}
    places = [numbers.setdefault(each.tobytes(), len(numbers)) for each in tiles.reshape(-1, m * n)]
    return list(numbers), np.reshape(places, tiles.shape[:3])
