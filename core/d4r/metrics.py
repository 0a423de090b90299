"""How close two pictures are."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray


def psnr(a: NDArray[Any], b: NDArray[Any], peak: float = 1.0) -> float:
    """In dB: infinite for equal pictures, and NaN if either holds one."""
    error = float(np.mean(np.square(np.subtract(a, b, dtype=np.float64))))
    return math.inf if error == 0 else 10 * (2 * math.log10(peak) - math.log10(error))


def luma(rgb: NDArray[Any]) -> NDArray[np.float64]:
    """Studio-range Y of RGB in 0..1, unrounded and on a 0..1 scale, as super-resolution papers take it."""
    weighted: NDArray[np.float64] = rgb @ np.array([65.481, 128.553, 24.966])
    return (weighted + 16) / 255
