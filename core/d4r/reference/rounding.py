"""The number formats of temporal graphs. Arithmetic is f64, so the only roundings are those asked for."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import numpy as np
from numpy.typing import NDArray

from d4r.graph.ops import Floats
from d4r.graph.shapes import CODE_LIMITS, Storage

Doubles = NDArray[np.float64]
Reals = NDArray[np.floating[Any]]

_LARGEST_F16 = 65504.0
_LARGEST_FP8 = 448.0


def round_f16(values: Reals) -> Doubles:
    """Round to nearest, with ties to even. Large values overflow to infinity."""
    return values.astype(np.float16).astype(np.float64)


def cut_f16(values: Reals) -> Floats:
    """Round to f32, and then toward zero to f16. Large values saturate."""
    singles = np.asarray(values.clip(-_LARGEST_F16, _LARGEST_F16), np.float32)
    nearest = singles.astype(np.float16)
    inward = np.nextafter(nearest, np.float16(0))
    return np.where(np.abs(nearest) > np.abs(singles), inward, nearest).astype(np.float32)


def of_f16(function: Callable[[Doubles], Doubles]) -> Callable[[Reals], Doubles]:
    """Tabulate `function` of a value that is first rounded to f16, for all 65,536 of them."""

    @cache
    def table() -> Doubles:
        with np.errstate(all="ignore"):
            return function(np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float64))

    @wraps(function)
    def look_up(values: Reals) -> Doubles:
        return table().take(values.astype(np.float16).view(np.uint16))

    return look_up


@of_f16
def round_fp8(values: Doubles) -> Doubles:
    """Round to f16 and then to E4M3, each to nearest with ties to even, and saturate at ±448."""
    import ml_dtypes

    return values.clip(-_LARGEST_FP8, _LARGEST_FP8).astype(ml_dtypes.float8_e4m3fn).astype(np.float64)


def stored(values: Reals, storage: Storage | None) -> Floats:
    """Return what reads back from an image that [y][x][channel] values were written to."""
    if storage == "fp8":
        values = round_fp8(values)
    elif storage == "f16":
        values = values.clip(-_LARGEST_F16, _LARGEST_F16).astype(np.float16)
    elif storage in CODE_LIMITS:
        limits = np.array(CODE_LIMITS[storage][: values.shape[-1]], np.float64)
        scaled = np.where(np.isnan(values), 0, values).clip(-1 if storage == "snorm8" else 0, 1) * limits
        values = np.trunc(scaled + np.copysign(0.5, scaled)) / limits
    return values.astype(np.float32)
