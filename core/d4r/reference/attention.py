"""Layer norms, and attention within windows, over a whole picture and across channels."""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from d4r.graph import (
    ChannelProducts,
    ChannelSoftmax,
    Condense,
    GlobalAttention,
    LayerNorm,
    MixChannels,
    WindowAttention,
)
from d4r.graph.attention import CONDENSED_SIDE, CONDENSING_STEP
from d4r.graph.channel_attention import SHORTEST_NORM
from d4r.graph.ops import Floats
from d4r.graph.shapes import Size
from d4r.reference.bands import runs
from d4r.reference.ops import apply


def _softmax(scores: NDArray[Any]) -> Floats:
    """The scores are overwritten."""
    scores -= scores.max(-1, keepdims=True)
    np.exp(scores, out=scores)
    scores /= scores.sum(-1, keepdims=True)
    return np.asarray(scores, np.float32)


@apply.register
def layer_norm(op: LayerNorm, source: Floats) -> Floats:
    centred = source - source.mean(-1, keepdims=True)
    return np.asarray(centred / np.sqrt(np.square(centred).mean(-1, keepdims=True) + np.float32(op.epsilon)))


@apply.register
def window_attention(op: WindowAttention, queries: Floats, keys: Floats, values: Floats) -> Floats:
    height, width, _ = queries.shape
    leads = [-shift % side for shift, side in zip(op.shift, op.window, strict=True)]
    counts = [
        -(-(lead + length) // side)
        for lead, length, side in zip(leads, (height, width), op.window, strict=True)
    ]

    def windows(picture: Floats, step: int, margin: int) -> NDArray[Any]:
        """Return [down][across][channel][y][x], with zeros beyond the picture."""
        down, across = (side // step for side in op.window)
        padding = [
            (lead // step + margin, side + margin) for lead, side in zip(leads, (down, across), strict=True)
        ]
        view: Any = sliding_window_view
        found = view(np.pad(picture, [*padding, (0, 0)]), (down + 2 * margin, across + 2 * margin), (0, 1))
        return np.asarray(found[::down, ::across][: counts[0], : counts[1]])

    def by_head(row: Floats) -> Floats:
        """[window][channel][y][x] → [window][head][channel][token]."""
        return row.reshape(len(row), op.heads, row.shape[1] // op.heads, -1)

    padded = [length + -length % op.multiple for length in keys.shape[:2]]
    exist = windows(np.ones((*padded, 1), np.float32), op.key_step, op.margin)
    rows = []
    for own, its, shown, mask in zip(
        windows(queries, 1, 0),
        *(windows(each, op.key_step, op.margin) for each in (keys, values)),
        exist,
        strict=True,
    ):
        scores = by_head(own).swapaxes(2, 3) @ by_head(its)
        scores += op.bias
        if not (op.margin or mask.all()):
            np.copyto(scores, np.float32(-1e30), where=mask.reshape(len(mask), 1, 1, -1) == 0)
        mixed = _softmax(scores) @ by_head(shown).swapaxes(2, 3)
        pixels = mixed.reshape(len(own), op.heads, *op.window, -1).transpose(2, 0, 3, 1, 4)
        rows.append(pixels.reshape(op.window[0], -1, values.shape[2]))
    return np.ascontiguousarray(np.concatenate(rows)[leads[0] :, leads[1] :][:height, :width])


def _condensed(sides: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(np.maximum(sides // CONDENSING_STEP, 1))


@apply.register
def condense(op: Condense, source: Floats) -> Floats:
    small, step = source, CONDENSING_STEP
    while max(small.shape[:2]) >= CONDENSED_SIDE:
        down, across = _condensed(np.array(small.shape[:2]))
        blocks = np.pad(small, ((0, step), (0, step), (0, 0)))[: down * step, : across * step]
        small = np.einsum("aybxc,cyx->abc", blocks.reshape(down, step, across, step, -1), op.weight) + op.bias
    return np.pad(small, [(0, whole - own) for whole, own in zip(source.shape, small.shape, strict=True)])


def global_attention(
    op: GlobalAttention, whole: Size, queries: Floats, keys: Floats, values: Floats
) -> Floats:
    """The queries may be a tile of a picture of the size `whole`."""
    sides = np.maximum(np.array(whole) // op.key_step, 1)
    while sides.max() >= CONDENSED_SIDE:
        sides = _condensed(sides)

    def by_head(picture: Floats) -> Floats:
        return picture.reshape(-1, op.heads, picture.shape[2] // op.heads).swapaxes(0, 1)

    own, (its, shown) = by_head(queries), (by_head(each[: sides[1], : sides[0]]) for each in (keys, values))
    mixed = [_softmax(own[:, run] @ its.swapaxes(1, 2)) @ shown for run in runs(own.shape[1], its.shape[1])]
    return np.concatenate(mixed, axis=1).swapaxes(0, 1).reshape(*queries.shape[:2], -1)


def _regions(op: ChannelProducts | MixChannels, picture: Floats, period_down: int) -> Floats:
    """Return [down][across][head][pixel][channel], with zeros to fill the last period."""
    down = op.size if op.is_windowed else period_down
    padded = np.pad(picture, ((0, -len(picture) % down), (0, -picture.shape[1] % op.size), (0, 0)))
    split = padded.reshape(len(padded) // down, down, -1, op.size, op.heads, picture.shape[2] // op.heads)
    ordered = split.transpose((0, 2, 4, 1, 3, 5) if op.is_windowed else (1, 3, 4, 0, 2, 5))
    return ordered.reshape(*ordered.shape[:3], -1, ordered.shape[-1])


@apply.register
def channel_products(op: ChannelProducts, queries: Floats, keys: Floats) -> Floats:
    own, its = (_regions(op, each, len(each)) for each in (queries, keys))
    squares = (np.square(each).sum(3, np.float64, keepdims=True) for each in (own, its))
    sums = np.concatenate([own.swapaxes(3, 4) @ its, *squares], axis=3, dtype=np.float32)
    return sums.reshape(*sums.shape[:2], -1)


@apply.register
def channel_softmax(op: ChannelSoftmax, source: Floats) -> Floats:
    sums = source.reshape(*source.shape[:2], -1, op.width + 2, op.width)[..., : op.used]
    own, its = (np.maximum(np.sqrt(sums[..., row, :]), SHORTEST_NORM) for row in (-2, -1))
    cosines = sums[..., : op.used, :] / own[..., None] / its[..., None, :]
    shares = _softmax(cosines * op.temperatures[:, None, None]).swapaxes(3, 4)
    return np.pad(shares, [(0, 0)] * 3 + [(0, op.width - op.used)] * 2).reshape(*source.shape[:2], -1)


@apply.register
def mix_channels(op: MixChannels, values: Floats, matrices: Floats) -> Floats:
    regions, (height, width, channels) = _regions(op, values, op.size), values.shape
    mixed = regions @ matrices.reshape(*regions.shape[:3], channels // op.heads, -1)
    down = op.size if op.is_windowed else -(-height // op.size)
    split = mixed.reshape(*mixed.shape[:3], down, -1, mixed.shape[-1])
    ordered = split.transpose((0, 3, 1, 4, 2, 5) if op.is_windowed else (3, 0, 4, 1, 2, 5))
    return ordered.reshape(height + -height % op.size, -1, channels)[:height, :width]
