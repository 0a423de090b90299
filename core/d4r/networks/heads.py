"""Lays heads out as the operations of attention take them: side by side, each padded with zeros."""

from collections.abc import Sequence

import numpy as np

from d4r.errors import InputError
from d4r.graph import ChannelProducts, ChannelSoftmax, GraphBuilder, MixChannels, Reduce
from d4r.graph.attention import HEAD_MULTIPLE
from d4r.graph.ops import Floats


def by_head(array: Floats, heads: int) -> Floats:
    """Pad each head's part of the first axis."""
    if heads < 1 or len(array) % heads:
        raise InputError(f"{len(array)} channels do not make {heads} equal heads")
    split = array.reshape(heads, len(array) // heads, *array.shape[1:])
    padding = [(0, 0), (0, -split.shape[1] % HEAD_MULTIPLE), *[(0, 0)] * (array.ndim - 1)]
    return np.pad(split, padding).reshape(-1, *array.shape[1:])


def attend_across(
    net: GraphBuilder,
    inputs: Sequence[str],
    temperatures: Floats,
    used: int,
    *,
    window: int = 0,
    period: int = 1,
) -> str:
    """Attend across the `used` channels of each head, within windows or else over pixels a period apart."""
    (queries, keys, values), heads = inputs, temperatures.size
    sums = net.add(ChannelProducts(heads=heads, size=window or period, is_windowed=window > 0), queries, keys)
    if not window:
        sums = net.add(Reduce("sum", "y", period), sums)
    shares = net.add(ChannelSoftmax(temperatures.ravel(), net.channels(values) // heads, used), sums)
    return net.add(MixChannels(heads=heads, size=window or period, is_windowed=window > 0), values, shares)
