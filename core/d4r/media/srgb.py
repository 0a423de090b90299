"""Between linear light and sRGB's curve, both from 0 to 1."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def srgb_of(light: NDArray[Any]) -> NDArray[Any]:
    light = np.nan_to_num(light).clip(0, 1)
    return np.asarray(np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055))


def light_of(srgb: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(np.where(srgb <= 0.04045, srgb / 12.92, ((srgb + 0.055) / 1.055) ** 2.4))
