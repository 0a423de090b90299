"""How close two pictures are."""

import math
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

_SSIM_TAPS = np.exp(-0.5 * (np.arange(-5, 6) / 1.5) ** 2)
_SSIM_BAND = 128
"""SSIM takes this many rows at a time, which bounds the temporaries."""


def psnr(a: NDArray[Any], b: NDArray[Any], peak: float = 1.0) -> float:
    """Return the PSNR in dB: infinite for equal pictures, and NaN if either holds one."""
    with np.errstate(all="ignore"):
        error = float(np.mean(np.square(np.subtract(a, b, dtype=np.float64))))
    return math.inf if error == 0 else 10 * (2 * math.log10(peak) - math.log10(error))


def luma(rgb: NDArray[Any]) -> NDArray[np.float64]:
    """Studio-range Y of RGB in 0..1, unrounded and on a 0..1 scale, as super-resolution papers take it."""
    weighted: NDArray[np.float64] = rgb @ np.array([65.481, 128.553, 24.966])
    return (weighted + 16) / 255


def pixel_errors(a: NDArray[Any], b: NDArray[Any]) -> NDArray[np.float32]:
    """Return each pixel's largest error over its channels. A NaN counts as infinitely wrong."""
    with np.errstate(all="ignore"):
        errors: NDArray[np.float32] = np.nan_to_num(np.abs(a - b), nan=np.inf, posinf=np.inf).max(axis=2)
    return errors


def _windowed_mean(values: NDArray[np.float64]) -> NDArray[np.float64]:
    for axis in (0, 1):
        values = sliding_window_view(values, len(_SSIM_TAPS), axis) @ (_SSIM_TAPS / _SSIM_TAPS.sum())
    return values


def ssim(a: NDArray[Any], b: NDArray[Any]) -> float | None:
    """Wang and others' index for H×W×C pictures in 0..1, or None if they are smaller than its window.

    It is the mean over channels and over every whole 11×11 Gaussian window of deviation 1.5.
    """
    margin = len(_SSIM_TAPS) - 1
    height, width, channels = a.shape
    if min(height, width) <= margin:
        return None
    total = 0.0
    with np.errstate(all="ignore"):
        for top in range(0, height - margin, _SSIM_BAND):
            x, y = (each[top : top + _SSIM_BAND + margin].astype(np.float64) for each in (a, b))
            mean_x, mean_y, squares, product = map(_windowed_mean, (x, y, x * x + y * y, x * y))
            mean_squares, mean_product = mean_x**2 + mean_y**2, mean_x * mean_y
            brightness = (2 * mean_product + 0.01**2) / (mean_squares + 0.01**2)
            structure = (2 * (product - mean_product) + 0.03**2) / (squares - mean_squares + 0.03**2)
            total += float((brightness * structure).sum())
    return total / int((height - margin) * (width - margin) * channels)
