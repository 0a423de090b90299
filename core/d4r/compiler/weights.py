"""Brings a convolution's weights into the form that a kernel reads."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from d4r.errors import InputError
from d4r.graph import (
    Conv,
)
from d4r.graph.ops import Floats

_MAX_SPREAD_WEIGHTS = 1 << 27
"""A convolution may have so many weights once its groups are spelt out with zeros."""


def spread(name: str, op: Conv, places: Sequence[int], channels: int) -> Floats:
    """Return weights for a source of so many channels, with zeros for those that an output does not read."""
    if op.groups == 1 and list(places) == list(range(channels)):
        return op.weight
    outputs, inputs = op.weight.shape[:2]
    if op.weight.size // inputs * channels > _MAX_SPREAD_WEIGHTS:
        raise InputError(f"layer {name!r} has too many channels in groups for a GPU; use the cpu backend")
    weight = np.zeros((outputs, channels, *op.taps), np.float32)
    for channel, place in enumerate(places):
        group, member = divmod(channel, inputs)
        rows = slice(group * outputs // op.groups, (group + 1) * outputs // op.groups)
        weight[rows, place] += op.weight[rows, member]
    return weight


def packed_bytes(name: str, pack: Callable[[], NDArray[Any]]) -> bytes:
    with np.errstate(over="ignore"):
        packed = pack()
    if not np.isfinite(packed).all():
        raise InputError(f"layer {name!r} has weights too large for f16; use precision f32")
    return packed.tobytes()
