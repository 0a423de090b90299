"""What "the same picture" means: how far a device's result may lie from the reference's."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from d4r.compiler import Precision
from d4r.graph.ops import Floats
from d4r.graph.shapes import CODE_LIMITS, Storage
from d4r.metrics import pixel_errors, psnr
from d4r.reference import from_unit, to_unit

_LARGEST_ERROR = {"f32": 1e-3, "f16": 2 / 255}
_EDGE_SHARE = {"f32": 0.001, "f16": 0.01}
_LOWEST_PSNR = {"f32": -math.inf, "f16": 55.0}


class Agreement(NamedTuple):
    """A comparison of two pictures, on a 0..1 scale."""

    largest_error: float
    psnr: float
    is_same: bool


def _without_worst(actual: Floats, expected: Floats, share: float) -> tuple[Floats, Floats]:
    """Leave out that share of the pixels. A value that is not finite is never excused."""
    if not np.isfinite(actual).all():
        return actual, expected
    errors = pixel_errors(actual, expected)
    kept = errors <= np.quantile(errors, 1 - share, method="higher")
    return actual[kept], expected[kept]


def agreement(
    actual: NDArray[Any], expected: Floats, precision: Precision, *, has_edges: bool = False
) -> Agreement:
    """Integer results are held against the rounded reference, and may differ by one more code.

    With `has_edges`, the worst pixels are left out: beside a threshold or the rim of a rotation, the least
    rounding puts a value on the other side.
    """
    values, wanted = to_unit(actual), to_unit(from_unit(expected, actual.dtype))
    code = 1 / np.iinfo(actual.dtype).max if actual.dtype.kind == "u" else 0.0
    if has_edges:
        values, wanted = _without_worst(values, wanted, _EDGE_SHARE[precision])
    with np.errstate(all="ignore"):
        largest, decibels = float(np.abs(values - wanted).max()), psnr(values, wanted)
    is_same = largest <= _LARGEST_ERROR[precision] + code and decibels >= _LOWEST_PSNR[precision]
    return Agreement(largest, decibels, is_same)


class StageAgreement(NamedTuple):
    identical: float
    """The share of values that are equal."""
    largest_error: float
    psnr: float
    """The peak is the largest expected magnitude."""
    is_same: bool


def stage_agreement(
    actual: Floats,
    expected: Floats,
    storage: Storage | None,
    *,
    through_layer: bool = False,
    merged: bool = False,
) -> StageAgreement:
    """Compare one stage of a temporal graph that was given the right inputs.

    A window layer's relaxed arithmetic flips FP8 codes. `through_layer` allows for that, and `merged` for a
    product of such codes.
    """
    with np.errstate(all="ignore"):
        errors = np.where(actual == expected, 0, np.abs(actual - expected))
        finite = np.isfinite(expected)
        peak = float(np.abs(expected).max(initial=0, where=finite)) or 1.0
        identical, largest = float(np.mean(errors == 0)), float(errors.max())
        decibels = psnr(errors, np.zeros(1), peak)
    if storage == "fp8":
        # One step of FP8 at the peak, and at least 1.
        step = max(1.0, 2.0 ** (math.floor(math.log2(peak)) - 3))
        share, lowest = (0.45, 33.0) if merged else (0.58, 39.0) if through_layer else (0.98, 39.0)
        is_same = identical >= share and decibels >= lowest and (merged or largest <= step)
    elif through_layer:
        is_same = decibels >= 39.0
    elif storage in CODE_LIMITS:
        steps = errors * np.array(CODE_LIMITS[storage][: errors.shape[2]])
        share = float(np.mean(steps < (4.5 if storage == "unorm11" else 1.5)))
        is_same = share >= 0.995 and math.isfinite(largest)
    else:
        is_same = decibels >= 60.0
    return StageAgreement(identical, largest, decibels, is_same)


def k_layer_agreement(actual: Floats, expected: Floats) -> StageAgreement:
    """Compare a result of a layer of preset K. A value may be off by 0.06, or 4 f16 steps at the peak."""
    found = stage_agreement(actual, expected, "f16")
    peak = float(np.abs(expected).max(initial=1, where=np.isfinite(expected)))
    most = max(0.06, 2.0 ** (math.floor(math.log2(peak)) - 8))
    return found._replace(is_same=found.psnr >= 58.0 and found.largest_error <= most)


def k_stage_agreement(
    actual: Floats, expected: Floats, result: str = "", *, spared: float = 0
) -> StageAgreement:
    """Compare a result of one of preset K's stages, whose role is `result`.

    Highlights in the `lumas` and the `output` magnify one f16 step enormously, so both are compressed first.
    A `spared` share of the pixels is left out: beside a threshold, the least rounding picks another filter.
    """

    def compressed(values: Floats) -> Floats:
        if result == "lumas":
            return np.minimum(values, 0.99 + (values - 0.99) / 1000)
        return values / (1 + np.abs(values)) if result == "output" else values

    with np.errstate(all="ignore"):
        actual, expected = compressed(actual), compressed(expected)
        if spared:
            actual, expected = _without_worst(actual, expected, spared)
    found = stage_agreement(actual, expected, "f16")
    return found._replace(is_same=found.psnr >= 62.0)
