"""A temporal upscaler's weights as its vendor's kernels read them, in captures and in `hipnet.bin`.

A layout gives, for each of an operation's arrays, the byte position of every element. Reading gathers
through it and writing scatters, so the two cannot disagree. Zeros keep their signs both ways.
"""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from d4r.errors import InputError
from d4r.graph import TokenExpand, TokenMerge, WindowLayer
from d4r.graph.ops import Floats
from d4r.graph.tokens import HEAD_WIDTH, WINDOW_TOKENS
from d4r.networks.temporal import KINDS, LAYERS

Positions = NDArray[np.intp]

DITHER_SHAPE = (8, 16, 16)
DITHER_BYTES = 4096
CHUNK_WIDTH = 32
"""The MLP's hidden channels are stored in chunks of this many."""


class WeightLayout(NamedTuple):
    positions: Mapping[str, Positions]
    size: int
    """The length in bytes. Any bytes beyond these are spare."""


def is_fp8(name: str) -> bool:
    """Tell whether an operation's array of this name is an FP8 matrix. The others are f16."""
    return not name.endswith(("bias", "gain"))


@cache
def _fp8_values() -> Floats:
    import ml_dtypes

    values: Floats = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    return values


def decode_fp8(codes: NDArray[np.uint8]) -> Floats:
    return _fp8_values()[codes]


def encode_fp8(values: Floats) -> NDArray[np.uint8]:
    import ml_dtypes

    return values.astype(ml_dtypes.float8_e4m3fn).view(np.uint8)


def shuffled_bits(number: Positions, *sources: int) -> Positions:
    """The number whose bits, from the highest down, are these bits of `number`."""
    return sum(((number >> bit & 1) << place for place, bit in enumerate(sources[::-1])), number * 0)


def pair_order(count: int) -> Positions:
    """Return where each channel is stored, within its group of 32."""
    index = np.arange(count)
    return index & ~31 | shuffled_bits(index, 1, 4, 3, 2, 0)


class _Sequence:
    """Hands out the positions of parts that follow each other without gaps."""

    def __init__(self, start: int = 0) -> None:
        self.end = start

    def _take(self, size: int) -> int:
        self.end += size
        return self.end - size

    def matrix(self, rows: int, columns: int, *, across: bool = False) -> Positions:
        """Tiles of 32 × 16 run down the matrix, or `across` it."""
        row, column = np.indices((rows, columns))
        down, along = row // 32, column // 16
        tile = down * (columns // 16) + along if across else down + along * (rows // 32)
        within = shuffled_bits(column % 16 << 5 | row % 32, 7, 6, 5, 3, 2, 8, 4, 1, 0)
        positions: Positions = self._take(rows * columns) + 512 * tile + within
        return positions

    def vector(self, count: int) -> Positions:
        return self._take(2 * count) + 2 * np.arange(count)

    def paired_vector(self, count: int) -> Positions:
        return self.vector(count)[pair_order(count)]

    def paired_product(self, rows: int, columns: int) -> tuple[Positions, Positions]:
        return self.matrix(rows, columns)[:, pair_order(columns)], self.paired_vector(columns)

    def twice_paired_matrix(self, rows: int, columns: int) -> Positions:
        return self.matrix(rows, columns)[np.argsort(pair_order(rows))][:, pair_order(columns)]

    def score_table(self) -> Positions:
        order = shuffled_bits(np.arange(WINDOW_TOKENS**2), 6, 5, 4, 2, 1, 3, 7, 0)
        return self.vector(WINDOW_TOKENS**2)[order].reshape(WINDOW_TOKENS, WINDOW_TOKENS)


@cache
def layer_layout(kind: str) -> WeightLayout:
    shape = KINDS[kind]
    channels, parts = shape.channels, _Sequence(DITHER_BYTES if shape.embeds else 0)
    at: dict[str, Positions] = {}
    if shape.embeds:
        first = parts.matrix(channels, channels), parts.vector(channels)
        second = parts.twice_paired_matrix(channels, channels), parts.paired_vector(channels)
        at["embed"], at["embed_bias"] = map(np.stack, zip(first, second, strict=True))
    if shape.coarse:
        at["expand"], at["expand_bias"] = parts.paired_product(shape.coarse, 4 * channels)
    at["attention_gain"] = parts.paired_vector(channels)
    heads = [
        (
            parts.matrix(channels, HEAD_WIDTH, across=True),
            parts.matrix(channels, HEAD_WIDTH, across=True),
            parts.score_table(),
            parts.twice_paired_matrix(HEAD_WIDTH, channels),
        )
        for _ in range(shape.heads)
    ]
    query, value, scores, projection = zip(*heads, strict=True)
    at |= {"query": np.hstack(query), "value": np.hstack(value), "score_bias": np.stack(scores)}
    at |= {"projection": np.vstack(projection), "projection_bias": parts.paired_vector(channels)}
    at["mlp_gain"] = parts.paired_vector(channels)
    hidden, hidden_bias, output = [], [], []
    for chunk in range(4 * channels // CHUNK_WIDTH):
        hidden.append(parts.matrix(channels, CHUNK_WIDTH))
        hidden_bias.append(parts.vector(CHUNK_WIDTH))
        output.append(parts.twice_paired_matrix(CHUNK_WIDTH, channels))
        if chunk == 0:
            at["output_bias"] = parts.paired_vector(channels)
    at |= {"hidden": np.hstack(hidden), "hidden_bias": np.hstack(hidden_bias), "output": np.vstack(output)}
    if shape.merged:
        at["merge"], at["merge_bias"] = parts.paired_product(4 * channels, shape.merged)
    return WeightLayout(at, parts.end)


def merge_layout() -> WeightLayout:
    parts = _Sequence(DITHER_BYTES)
    weight, bias = parts.paired_product(128, 64)
    return WeightLayout({"weight": weight, "bias": bias}, parts.end)


def expand_layout() -> WeightLayout:
    """Of each pixel's 32 stored columns, the first 20 are used."""
    parts, used = _Sequence(), np.arange(128) % 32 < 20
    return WeightLayout(
        {"weight": parts.matrix(64, 128)[:, used], "bias": parts.vector(128)[used]}, parts.end
    )


def gather(raw: bytes, name: str, positions: Positions) -> Floats:
    """The array of this name, from bytes that hold all of the positions."""
    if is_fp8(name):
        values = decode_fp8(np.frombuffer(raw, np.uint8)[positions])
    else:
        values = np.frombuffer(raw, "<f2", len(raw) // 2)[positions // 2].astype(np.float32)
    return finite(name, values)


def finite(name: str, values: Floats) -> Floats:
    if not np.isfinite(values).all():
        raise InputError(f"its {name} holds values that are not finite, so these are not valid weights")
    return values


def scatter(raw: bytearray, name: str, positions: Positions, values: Floats) -> None:
    if is_fp8(name):
        np.frombuffer(raw, np.uint8)[positions] = encode_fp8(values)
    else:
        np.frombuffer(raw, "<f2", len(raw) // 2)[positions // 2] = values


def check_length(raw: bytes, size: int) -> None:
    if len(raw) < size:
        raise InputError(f"its weights take {size} bytes, and only {len(raw)} follow their pointer")


def _read(raw: bytes, layout: WeightLayout) -> dict[str, Any]:
    check_length(raw, layout.size)
    return {name: gather(raw, name, positions) for name, positions in layout.positions.items()}


def read_layer(raw: bytes, kind: str, shift_x: int, shift_y: int) -> WindowLayer:
    """`raw` is the allocation from the weight pointer on, here and below. `kind` is one of KINDS."""
    arrays = _read(raw, layer_layout(kind))
    return WindowLayer(shift_x=shift_x, shift_y=shift_y, storage=KINDS[kind].storage, **arrays)


def read_merge(raw: bytes) -> TokenMerge:
    """Read preset M's input product."""
    return TokenMerge(**_read(raw, merge_layout()))


def read_expand(raw: bytes) -> TokenExpand:
    """Read preset M's expansion product."""
    return TokenExpand(**_read(raw, expand_layout()))


def read_dither(raw: bytes) -> Floats:
    """Read the dither table from the input kernel's weights, of either preset."""
    check_length(raw, DITHER_BYTES)
    return np.frombuffer(raw, "<u2", DITHER_BYTES // 2).reshape(DITHER_SHAPE).astype(np.float32)


def write_weights(arrays: Mapping[str, Floats], layout: WeightLayout) -> bytes:
    """An operation's arrays in a layout. Bytes that it does not use are zeros."""
    raw = bytearray(layout.size)
    for name, positions in layout.positions.items():
        scatter(raw, name, positions, arrays[name])
    return bytes(raw)


def spare_name(layer: str) -> str:
    """Name a layer's spare bytes in a model's `extras`."""
    return f"{layer}.spare"


def spare_bytes(allocations: Sequence[bytes]) -> dict[str, bytes]:
    """Return what follows the weights of each of LAYERS. Nothing reads it, but an exact export holds it."""
    return {
        spare_name(layer.name): spare
        for layer, raw in zip(LAYERS, allocations, strict=True)
        if (spare := raw[layer_layout(layer.kind).size :])
    }
