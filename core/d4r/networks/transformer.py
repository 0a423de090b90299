"""The layers that transformers share, on heads that are padded by their weights and so at no cost."""

import math
from collections.abc import Sequence

import numpy as np

from d4r.errors import InputError
from d4r.graph import Conv
from d4r.graph.attention import MAX_WINDOW
from d4r.graph.checks import check_count
from d4r.graph.ops import Floats, check_per_channel
from d4r.networks.heads import by_head
from d4r.networks.layers import Layers


def into_heads(
    net: Layers, x: str, layer: str, heads: int, *, parts: int = 1, is_scaled: bool = False
) -> str:
    """Apply a linear layer that gives some parts of so many heads. The first may be scaled as queries."""
    weight, bias = net.linear_weights(layer)
    width = max(1, len(bias) // (parts * heads))
    scales = np.where((np.arange(len(bias)) < heads * width) & is_scaled, width**-0.5, 1).astype(np.float32)
    return net.dense(
        x, by_head(weight * scales[:, None], parts * heads), by_head(bias * scales, parts * heads)
    )


def from_heads(net: Layers, x: str, layer: str, heads: int) -> str:
    weight, bias = net.linear_weights(layer)
    return net.dense(x, by_head(weight.T, heads).T, bias)


def filter_heads(net: Layers, x: str, layer: str, heads: int, norm: str | None = None) -> str:
    """Apply a depthwise convolution, and any batch norm after it."""
    weight = net.weight(f"{layer}.weight", 4)
    bias = net.weight(f"{layer}.bias") if net.has(f"{layer}.bias") else np.zeros(len(weight), np.float32)
    factor, term = net.batch_norm_weights(norm) if norm else (np.ones_like(bias), np.zeros_like(bias))
    for each in (bias, factor):
        check_per_channel(repr(layer), each, len(weight))
    scaled = by_head(weight * factor[:, None, None, None], heads)
    return net.add(Conv(scaled, by_head(bias * factor + term, heads), len(scaled)), x)


def offset_places(window: Sequence[int]) -> Floats:
    """Number the offsets between a window's tokens in reading order, and give each pair its number."""
    (height, width), (y, x) = window, np.indices(window).reshape(2, -1)
    return np.asarray(
        (y[:, None] - y + height - 1) * (2 * width - 1) + x[:, None] - x + width - 1, np.float32
    )


def looked_up(table: Floats, places: Floats) -> Floats:
    """Turn an [offset][head] table into [head][query][key] biases."""
    if not -len(table) <= places.min() <= places.max() < len(table):
        raise InputError("an index of its position biases points outside their table; the file is damaged")
    return np.ascontiguousarray(table.T).take(places.astype(np.intp), axis=1)


def table_window(table: Floats) -> int:
    """Return the side of the square window that a table has an entry for each offset of."""
    side = (math.isqrt(len(table)) + 1) // 2
    check_count("its window", side, MAX_WINDOW)
    return side
