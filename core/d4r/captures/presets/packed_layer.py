"""A window layer as a string of FP8 matrices, a string of f16 vectors, and 72 offsets into them."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from d4r.errors import InputError
from d4r.formats.raw_weights import CHUNK_WIDTH, Positions, gather, is_fp8, layer_layout, scatter
from d4r.graph import WindowLayer
from d4r.graph.ops import Floats
from d4r.graph.tokens import HEAD_WIDTH
from d4r.networks.temporal import KINDS

WORDS = 72
BIAS_ROWS = 16
"""A bias is written this many times, so that it loads as a matrix tile."""


class PackedLayer(NamedTuple):
    matrices: bytes
    vectors: bytes
    words: Sequence[int]
    """The offsets count the elements of their string."""


class Part(NamedTuple):
    """A tensor with an offset of its own."""

    word: int
    name: str
    """The name of the layer's array, which `place` picks the part from."""
    place: Any = ...
    copies: int = 1


def columns_of(number: int, width: int) -> Any:
    return np.s_[..., number * width : (number + 1) * width]


@cache
def _parts(kind: str) -> list[Part]:
    """List a layer's parts. Those of each string are in their stored order."""
    shape = KINDS[kind]
    heads, chunks = range(shape.heads), range(4 * shape.channels // CHUNK_WIDTH)
    parts = [
        Part(0, "attention_gain"),
        Part(1, "projection_bias", copies=BIAS_ROWS),
        Part(2, "mlp_gain"),
        Part(3, "output_bias", copies=BIAS_ROWS),
        *(Part(7 + 4 * head, "projection", columns_of(head, HEAD_WIDTH)[1]) for head in heads),
    ]
    for head in heads:
        columns, word = columns_of(head, HEAD_WIDTH), 4 + 4 * head
        parts += [Part(word, "query", columns), Part(word + 1, "value", columns)]
        parts.append(Part(word + 2, "score_bias", head))
    for chunk in chunks:
        columns, word = columns_of(chunk, CHUNK_WIDTH), 20 + 3 * chunk
        parts += [Part(word, "hidden", columns), Part(word + 1, "hidden_bias", columns, BIAS_ROWS)]
        parts.append(Part(word + 2, "output", columns[1]))
    if name := "merge" if shape.merged else "expand" if shape.coarse else None:
        parts += [Part(68, name), Part(69, f"{name}_bias", copies=BIAS_ROWS)]
    for step in range(2 if shape.embeds else 0):
        parts += [Part(60 + 2 * step, "embed", step), Part(61 + 2 * step, "embed_bias", step, BIAS_ROWS)]
    return parts


def _positions(kind: str, part: Part) -> Positions:
    """Give [copy][...] offsets in elements within the part. Matrices lie in column-major 16×16 tiles."""
    shape = layer_layout(kind).positions[part.name][part.place].shape
    if not is_fp8(part.name):
        return np.arange(part.copies * np.prod(shape)).reshape(part.copies, *shape)
    row, column = np.indices(shape)
    positions: Positions = 256 * (row // 16 * (shape[1] // 16) + column // 16) + column % 16 * 16 + row % 16
    return positions[None]


def _element_bytes(name: str) -> int:
    return 1 if is_fp8(name) else 2


def padded(content: bytes, unit: int = 64) -> bytes:
    """Pad with zeros to a multiple of `unit` bytes, and add one more unit of them."""
    return content + bytes(-len(content) % unit + unit)


def pack_layer(layer: WindowLayer, kind: str) -> PackedLayer:
    strings, words, arrays = {1: bytearray(), 2: bytearray()}, [0] * WORDS, layer.arrays
    for part in _parts(kind):
        size, positions = _element_bytes(part.name), _positions(kind, part)
        values, string = arrays[part.name][part.place], strings[size]
        words[part.word] = len(string) // size
        string += bytes(size * positions.size)
        # These matrices have no negative zero, and adding zero removes it.
        scatter(string, part.name, size * (words[part.word] + positions), values + 0 if size == 1 else values)
    return PackedLayer(padded(bytes(strings[1])), padded(bytes(strings[2]), 128), words)


def one_copy(name: str, copies: Floats) -> Floats:
    if (copies != copies[0]).any():
        raise InputError(f"the {len(copies)} copies of its {name} differ")
    first: Floats = copies[0]
    return first


def unpack_layer(packed: PackedLayer, kind: str, shift_x: int, shift_y: int) -> WindowLayer:
    shapes = layer_layout(kind).positions
    arrays: dict[str, Any] = {name: np.empty(each.shape, np.float32) for name, each in shapes.items()}
    for part in _parts(kind):
        size, positions = _element_bytes(part.name), _positions(kind, part)
        string, start = packed.matrices if size == 1 else packed.vectors, packed.words[part.word]
        if size * (start + positions.size) > len(string):
            raise InputError(f"offset {part.word} is {start}, which puts its {part.name} outside its weights")
        copies = gather(string, part.name, size * (start + positions))
        arrays[part.name][part.place] = one_copy(part.name, copies)
    for word, start in enumerate(packed.words):  # This checks those that this kind does not use.
        if start > len(packed.matrices):
            raise InputError(f"offset {word} is {start}, which is outside its weights")
    return WindowLayer(shift_x=shift_x, shift_y=shift_y, storage=KINDS[kind].storage, **arrays)
