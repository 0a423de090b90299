"""Preset K's `weights.bin`, and `offsets.bin`, which says where each tensor lies in it."""

import struct
from collections.abc import Sequence
from functools import cache

import numpy as np

from d4r.captures.presets.packed_layer import BIAS_ROWS, Part, columns_of, one_copy
from d4r.captures.presets.weight_files import OFFSETS, read_tag
from d4r.errors import InputError, error_context
from d4r.formats.raw_k_weights import k_layer, k_layout
from d4r.formats.raw_weights import CHUNK_WIDTH, finite
from d4r.graph import WideLayer
from d4r.graph.ops import Floats
from d4r.graph.tokens import HEAD_WIDTH
from d4r.networks.preset_k_layers import K_LAYERS, KLayer

WEIGHTS = "weights.bin"

_TAGS = ("D4RK0001", "D4RK0002")
"""Both have one layout, and d4r writes the last."""
_HEADER = struct.Struct("<8s2I")
"""The header holds the tag, the number of layers, and the bytes in weights.bin."""
_WORDS = 108
_RECORD = struct.Struct(f"<{_WORDS}I")
"""A layer's offsets count f16 values from the start of weights.bin."""
_OFFSET_BYTES = _HEADER.size + len(K_LAYERS) * _RECORD.size


@cache
def _parts(kind: KLayer) -> list[Part]:
    """List a layer's parts in their stored order."""

    def product(word: int, name: str, is_present: object) -> list[Part]:
        return [Part(word, name), Part(word + 1, f"{name}_bias", copies=BIAS_ROWS)] if is_present else []

    parts = [*product(106, "embed", kind.embeds), *product(104, "expand", kind.coarse)]
    parts.append(Part(0, "attention_gain", copies=BIAS_ROWS))
    for head in range(kind.heads):
        columns, word = columns_of(head, HEAD_WIDTH), 4 + 5 * head
        parts += [Part(word + at, name, columns) for at, name in enumerate(("query", "key", "value"))]
        parts += [Part(word + 3, "table", head), Part(word + 4, "projection", columns[1])]
    for word, name in enumerate(("projection_bias", "mlp_gain", "output_bias"), 1):
        parts.append(Part(word, name, copies=BIAS_ROWS))
    chunks = [(44 + 3 * at, columns_of(at, CHUNK_WIDTH)) for at in range(4 * kind.channels // CHUNK_WIDTH)]
    parts += [Part(word, "hidden", columns) for word, columns in chunks]
    parts += [Part(word + 1, "hidden_bias", columns, BIAS_ROWS) for word, columns in chunks]
    parts += [Part(word + 2, "output", columns[1]) for word, columns in chunks]
    return [*parts, *product(104, "merge", kind.merged), *product(106, "head", kind.has_head)]


def write(layers: Sequence[WideLayer]) -> dict[str, bytes]:
    weights, records = bytearray(), b""
    for kind, op in zip(K_LAYERS, layers, strict=True):
        words, arrays = [0] * _WORDS, op.arrays
        for part in _parts(kind):
            words[part.word] = len(weights) // 2
            weights += arrays[part.name][part.place].astype("<f2").tobytes() * part.copies
        records += _RECORD.pack(*words)
    header = _HEADER.pack(_TAGS[-1].encode(), len(K_LAYERS), len(weights))
    return {WEIGHTS: bytes(weights), OFFSETS: header + records}


def _read_arrays(weights: bytes, kind: KLayer, words: Sequence[int]) -> dict[str, Floats]:
    for word, start in enumerate(words):  # This checks those that this kind does not use too.
        if start % 16 or 2 * start > len(weights):
            raise InputError(f"offset {word} is {start}, which is outside {WEIGHTS}, or no multiple of 16")
    arrays = {name: np.empty(each.shape, np.float32) for name, each in k_layout(kind).positions.items()}
    for part in _parts(kind):
        start, array = words[part.word], arrays[part.name][part.place]
        if 2 * (start + part.copies * array.size) > len(weights):
            raise InputError(f"offset {part.word} is {start}, so its {part.name} ends beyond {WEIGHTS}")
        copies = np.frombuffer(weights, "<f2", part.copies * array.size, 2 * start).astype(np.float32)
        array[...] = one_copy(part.name, finite(part.name, copies).reshape(part.copies, *array.shape))
    return arrays


def read(weights: bytes, offsets: bytes, *, is_folded: bool) -> list[WideLayer]:
    if (tag := read_tag(offsets)) not in _TAGS:
        raise InputError(f"{OFFSETS} has the tag {tag!r}; d4r reads {' and '.join(_TAGS)}")
    if len(offsets) != _OFFSET_BYTES:
        raise InputError(f"{OFFSETS} has {len(offsets)} bytes, and {tag} takes {_OFFSET_BYTES}")
    _, count, size = _HEADER.unpack_from(offsets)
    if count != len(K_LAYERS):
        raise InputError(f"{OFFSETS} states {count} layers, and there must be {len(K_LAYERS)}")
    if size != len(weights):
        raise InputError(
            f"{WEIGHTS} has {len(weights)} bytes, and {OFFSETS} says {size}; copy the folder again"
        )
    layers = []
    for kind, words in zip(K_LAYERS, _RECORD.iter_unpack(offsets[_HEADER.size :]), strict=True):
        with error_context(f"layer {kind.name}, where {OFFSETS} puts it in {WEIGHTS}"):
            layers.append(k_layer(kind, _read_arrays(weights, kind, words), is_folded=is_folded))
    return layers
