"""Checks the settings that only preset K's frames have."""

from collections.abc import Mapping
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np

from d4r.errors import InputError
from d4r.graph import FrameValues
from d4r.graph.frame import GIVEN_EXPOSURE, LARGEST_FACTOR, Exposing

_FOUND_EXPOSURE = ("exposure", "pre_exposure", "exposure_scale")
K_KEYWORDS = ("sharpness", *GIVEN_EXPOSURE, *_FOUND_EXPOSURE)


def _number(name: str, value: Any, least: float) -> float:
    if not isinstance(value, float | Real) or not least <= float(value) <= LARGEST_FACTOR:
        raise InputError(f"{name} must be a number from {least:g} to {LARGEST_FACTOR:g}, not {value!r:.40}")
    return float(np.float32(float(value)))


def with_k_settings(frame: FrameValues, values: Mapping[str, Any]) -> FrameValues:
    given = {name: values[name] for name in K_KEYWORDS if values.get(name) is not None}

    def factor(name: str) -> float:
        value = given.get(name, 1)
        is_unknown = name == "exposure" and isinstance(value, float | Real) and not value
        return 1.0 if is_unknown else _number(name, value, 1 / LARGEST_FACTOR)

    direct, found = ([name for name in names if name in given] for names in (GIVEN_EXPOSURE, _FOUND_EXPOSURE))
    if direct and found:
        raise InputError(f"{direct[0]} and {found[0]} belong to two ways of exposure; give only one way")
    if direct:
        color, ratio, gain = map(factor, GIVEN_EXPOSURE)
        exposing = Exposing(given=(color, ratio, gain))
    else:
        own, pre_exposure, scale = map(factor, _FOUND_EXPOSURE)
        exposing = Exposing(None, own if "exposure" in given else None, pre_exposure, scale)
    sharpness = _number("sharpness", given.get("sharpness", frame.sharpness), -LARGEST_FACTOR)
    return replace(frame, sharpness=sharpness, exposing=exposing)
