"""What "the same picture" means: how far a device's result may lie from the reference's."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from d4r.graph.ops import Floats
from d4r.metrics import psnr
from d4r.plan import Precision
from d4r.reference import from_unit, to_unit

_LARGEST_ERROR = {"f32": 1e-3, "f16": 2 / 255}
_LOWEST_PSNR = {"f32": -math.inf, "f16": 55.0}


class Agreement(NamedTuple):
    """On a 0..1 scale."""

    largest_error: float
    psnr: float
    is_same: bool


def agreement(actual: NDArray[Any], expected: Floats, precision: Precision) -> Agreement:
    """Integer results are held against the rounded reference, and may differ by one more code."""
    values, wanted = to_unit(actual), to_unit(from_unit(expected, actual.dtype))
    code = 1 / np.iinfo(actual.dtype).max if actual.dtype.kind == "u" else 0.0
    with np.errstate(all="ignore"):
        largest, decibels = float(np.abs(values - wanted).max()), psnr(values, wanted)
    is_same = largest <= _LARGEST_ERROR[precision] + code and decibels >= _LOWEST_PSNR[precision]
    return Agreement(largest, decibels, is_same)
