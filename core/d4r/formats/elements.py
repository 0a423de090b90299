"""The element types of stored arrays."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from d4r.graph.ops import Floats


def element_type(name: str) -> np.dtype[Any]:
    if name == "bfloat16":
        import ml_dtypes

        return np.dtype(ml_dtypes.bfloat16)  # type: ignore[no-any-return]
    return np.dtype(name).newbyteorder("<")


def as_floats(values: NDArray[Any]) -> Floats:
    with np.errstate(all="ignore"):  # The graph refuses what is not finite, by name.
        return values.astype(np.float32, order="C", copy=False)
