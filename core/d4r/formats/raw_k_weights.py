"""Preset K's weights as its vendor's kernels read them, in captures and in `hipnet.bin`.

Every value is f16, and positions count values. Reading gathers through a layout and writing scatters.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from d4r.errors import InputError
from d4r.formats.raw_weights import CHUNK_WIDTH, Positions, check_length, finite, shuffled_bits, spare_name
from d4r.graph import WideLayer
from d4r.graph.ops import Floats
from d4r.graph.tokens import HEAD_WIDTH
from d4r.graph.wide_layer import HEAD_COLUMNS, WIDE_TOKENS
from d4r.networks.preset_k_layers import K_LAYERS, KLayer

# The bits of a value's place in its tile, from the highest, as bits of 16 · row + column.
_MATRIX_BITS = (2, 1, 0, 6, 5, 3, 7, 4)
_TABLE_BITS = (6, 5, 4, 2, 1, 3, 7, 0)
_GAINS = dict.fromkeys(("query", "key", "value"), "attention_gain") | {"hidden": "mlp_gain"}
"""Folding multiplies the rows of these matrices by these gains."""


class KLayout(NamedTuple):
    positions: Mapping[str, Positions]
    unused: Positions
    """Nothing reads these columns of a merge."""
    size: int
    """The length in bytes. Any bytes beyond these are spare."""


class _Sequence:
    """Hands out the positions of parts that follow each other without gaps."""

    def __init__(self) -> None:
        self.end = 0

    def vector(self, count: int) -> Positions:
        self.end += count
        return np.arange(self.end - count, self.end)

    def matrix(self, rows: int, columns: int, bits: Sequence[int] = _MATRIX_BITS) -> Positions:
        """Tiles of 16×16 run down the matrix."""
        starts = self.vector(rows * columns)[::256].reshape(columns // 16, rows // 16).T
        within = shuffled_bits(np.arange(256), *bits).reshape(16, 1, 16)
        return (starts[:, None, :, None] + within).reshape(rows, columns)

    def stacked(self, rows: int, columns: int) -> Positions:
        """Each run of 32 rows is a matrix of its own."""
        return np.vstack([self.matrix(CHUNK_WIDTH, columns) for _ in range(rows // CHUNK_WIDTH)])


@cache
def k_layout(kind: KLayer) -> KLayout:
    channels, heads, parts = kind.channels, range(kind.heads), _Sequence()
    at: dict[str, Positions] = {}
    unused = np.arange(0)
    if kind.embeds:
        at["embed_bias"], at["embed"] = parts.vector(channels), parts.matrix(16, channels)
    if kind.coarse:
        at["expand"], at["expand_bias"] = parts.matrix(kind.coarse, 4 * channels), parts.vector(4 * channels)
    at["attention_gain"] = parts.vector(channels)
    # The three matrices of each head take turns, 32 rows at a time.
    turns = parts.stacked(3 * channels * kind.heads, HEAD_WIDTH).reshape(kind.heads, -1, 3, 32, HEAD_WIDTH)
    at["query"], at["key"], at["value"] = turns.transpose(2, 1, 3, 0, 4).reshape(3, channels, -1)
    at["table"] = np.stack([parts.matrix(WIDE_TOKENS, WIDE_TOKENS, _TABLE_BITS) for _ in heads])
    at["projection_bias"] = parts.vector(channels)
    at["projection"] = parts.stacked(HEAD_WIDTH * kind.heads, channels)
    at["mlp_gain"], at["output_bias"] = parts.vector(channels), parts.vector(channels)
    at["hidden"], at["hidden_bias"] = parts.matrix(channels, 4 * channels), parts.vector(4 * channels)
    at["output"] = parts.stacked(4 * channels, channels)
    if kind.merged:
        # The widest merge has 8 unused columns after each quarter of its own.
        stored = 192 if kind.merged == 160 else kind.merged
        product = np.vstack([parts.matrix(4 * channels, stored), parts.vector(stored)])
        is_used = np.arange(stored) % (stored // 4) < kind.merged // 4
        at["merge"], at["merge_bias"] = product[:-1, is_used], product[-1, is_used]
        unused = product[:, ~is_used].ravel()
    if kind.has_head:
        at["head_bias"], at["head"] = parts.vector(HEAD_COLUMNS), parts.matrix(channels, HEAD_COLUMNS)
    return KLayout({name: np.ascontiguousarray(each) for name, each in at.items()}, unused, 2 * parts.end)


def k_layer(kind: KLayer, arrays: Mapping[str, Any], *, is_folded: bool = False) -> WideLayer:
    return WideLayer(shifts=kind.shifts, is_scored=kind.is_scored, is_folded=is_folded, **arrays)


def read_layer(raw: bytes, kind: KLayer) -> WideLayer:
    """`raw` is the allocation from the weight pointer on. Its gains are never folded."""
    layout = k_layout(kind)
    check_length(raw, layout.size)
    values = np.frombuffer(raw, "<f2", layout.size // 2).astype(np.float32)
    return k_layer(kind, {name: finite(name, values[each]) for name, each in layout.positions.items()})


def folded(op: WideLayer) -> WideLayer:
    """Put the gains into the matrices. A product that f16 cannot hold becomes infinite."""
    if op.is_folded:
        return op
    arrays = op.arrays
    with np.errstate(over="ignore"):
        products: dict[str, Any] = {
            name: (arrays[gain][:, None] * arrays[name]).astype(np.float16).astype(np.float32)
            for name, gain in _GAINS.items()
        }
    return replace(op, is_folded=True, **products)


def have_same_weights(first: WideLayer, second: WideLayer) -> bool:
    return all(np.array_equal(second.arrays[name], each) for name, each in first.arrays.items())


def _unheld(kind: KLayer, op: WideLayer) -> tuple[str, Positions]:
    """Name the values of an allocation that this layer lacks, as in `extras`, and give their positions."""
    layout = k_layout(kind)
    if not op.is_folded:
        return f"{kind.name}.unused", layout.unused
    matrices = [layout.positions[name].ravel() for name in _GAINS]
    return f"{kind.name}.unfolded", np.concatenate([layout.unused, *matrices])


def leftovers(allocations: Sequence[bytes], layers: Sequence[WideLayer]) -> dict[str, bytes]:
    """Return a model's `extras`: all that its layers do not hold of the allocations that they came from."""
    extras = {}
    for kind, raw, op in zip(K_LAYERS, allocations, layers, strict=True):
        size, (name, positions) = k_layout(kind).size, _unheld(kind, op)
        extras[name] = np.frombuffer(raw, "<u2", size // 2)[positions].tobytes()
        extras[spare_name(kind.name)] = raw[size:]
    return {name: content for name, content in extras.items() if content}


def write_layer(op: WideLayer, kind: KLayer, extras: Mapping[str, bytes]) -> bytes | None:
    """Return a layer's allocation, or None if its gains are folded and `extras` cannot undo that."""
    layout, (name, positions) = k_layout(kind), _unheld(kind, op)
    if op.is_folded and name not in extras:
        return None
    values = np.zeros(layout.size // 2, "<f2")
    arrays: Mapping[str, Floats] = op.arrays
    for array, places in layout.positions.items():
        values[places] = arrays[array]
    if name in extras:
        if len(extras[name]) != 2 * len(positions):
            raise InputError(f"its extras/{name} has {len(extras[name])} bytes, not {2 * len(positions)}")
        values[positions] = np.frombuffer(extras[name], "<f2")
    raw = values.tobytes()
    if op.is_folded and not have_same_weights(folded(read_layer(raw, kind)), op):
        raise InputError(f"its extras/{name} holds other weights than the layer")
    return raw + extras.get(spare_name(kind.name), b"")
