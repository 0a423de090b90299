"""`weights8.bin`, `weights16.bin`, and `offsets.bin`, which says where everything in those two lies."""

import struct
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager

import numpy as np

from d4r.captures.presets.packed_layer import (
    BIAS_ROWS,
    WORDS,
    PackedLayer,
    one_copy,
    pack_layer,
    padded,
    unpack_layer,
)
from d4r.errors import InputError, error_context
from d4r.formats import raw_weights
from d4r.graph import TokenExpand, TokenMerge, WindowLayer
from d4r.graph.ops import Floats
from d4r.networks.temporal import L_INPUT, L_OUTPUT, LAYERS, M_CONSTANTS, Constants, Layer, Preset

MATRICES, VECTORS, OFFSETS = "weights8.bin", "weights16.bin", "offsets.bin"

TAGS = {"M": "D4RM0004", "L": "D4RL0002"}
"""The tags that d4r writes."""
_READ_TAGS = {f"D4RM000{version}": "M" for version in range(3, 8)} | {"D4RL0001": "L", "D4RL0002": "L"}

# The tag and both files' sizes. Then M has five positions, and L its dither's position and its constants.
_HEADERS = {"M": struct.Struct("<8s2I5I"), "L": struct.Struct("<8s2II5f")}
_RECORD = struct.Struct(f"<{2 + WORDS}I")
"""The positions of a layer's two strings, and its offsets."""
_LAYERS = {"M": LAYERS, "L": (L_INPUT, *LAYERS, L_OUTPUT)}


def _append(file: bytearray, piece: bytes) -> int:
    position = len(file)
    file += padded(piece)
    return position


def write(preset: Preset) -> dict[str, bytes]:
    matrices, vectors, letter = bytearray(), bytearray(), preset.letter

    def append_product(op: TokenMerge | TokenExpand) -> tuple[int, int]:
        bias = op.bias.astype("<f2").tobytes() * BIAS_ROWS
        return _append(matrices, raw_weights.encode_fp8(op.weight).tobytes()), _append(vectors, bias)

    dither, ops = preset.dither.astype("<u2").tobytes(), list(preset.layers)
    header: Sequence[float]
    match preset.first, preset.last:
        case TokenMerge() as first, TokenExpand() as last:
            if preset.constants != M_CONSTANTS:
                raise InputError(
                    "a preset folder has no place for M's constants, and this model changes them"
                )
            header = (*append_product(first), _append(vectors, dither), *append_product(last))
        case WindowLayer() as first_layer, WindowLayer() as last_layer:
            header, ops = (_append(vectors, dither), *preset.constants), [first_layer, *ops, last_layer]
    records = b""
    for layer, op in zip(_LAYERS[letter], ops, strict=True):
        packed = pack_layer(op, layer.kind)
        records += _RECORD.pack(
            _append(matrices, packed.matrices), _append(vectors, packed.vectors), *packed.words
        )
    offsets = _HEADERS[letter].pack(TAGS[letter].encode(), len(matrices), len(vectors), *header) + records
    return {MATRICES: bytes(matrices), VECTORS: bytes(vectors), OFFSETS: offsets}


def read_tag(offsets: bytes) -> str:
    return offsets[:8].decode("ascii", "replace")


def _pieces(files: Mapping[str, bytes], name: str, size: int, positions: Sequence[int]) -> list[bytes]:
    """Each piece ends where the next begins."""
    content = files[name]
    if len(content) != size:
        raise InputError(f"{name} has {len(content)} bytes, and {OFFSETS} says {size}; copy the folder again")
    if name == VECTORS and size % 64:
        raise InputError(f"{name} has {size} bytes, which is no multiple of 64")
    for position in positions:
        if position % 64 or position >= size:
            raise InputError(f"{OFFSETS}: position {position} is outside {name}, or no multiple of 64")
    return [content[start : min(end for end in (*positions, size) if end > start)] for start in positions]


def _product(matrix: bytes, bias: bytes, rows: int, columns: int) -> tuple[Floats, Floats]:
    if len(matrix) < rows * columns or len(bias) < 2 * BIAS_ROWS * columns:
        raise InputError(f"there is no room for its {rows}×{columns} product")
    weight = raw_weights.gather(matrix, "weight", np.arange(rows * columns).reshape(rows, columns))
    copies = raw_weights.gather(bias, "bias", 2 * np.arange(BIAS_ROWS * columns).reshape(BIAS_ROWS, columns))
    return weight, one_copy("bias", copies)


def _layer_context(layer: Layer) -> AbstractContextManager[None]:
    return error_context(f"layer {layer.name}, where {OFFSETS} puts it in {MATRICES} and {VECTORS}")


def read(files: Mapping[str, bytes], *, hdr: bool) -> Preset:
    """Read a preset. Its layers get the usual shifts, since these files hold none."""
    offsets, tag = files[OFFSETS], read_tag(files[OFFSETS])
    if tag not in _READ_TAGS:
        raise InputError(f"{OFFSETS} has the tag {tag!r}; d4r reads {', '.join(_READ_TAGS)}")
    letter = _READ_TAGS[tag]
    layout, layers = _HEADERS[letter], _LAYERS[letter]
    if len(offsets) != (length := layout.size + len(layers) * _RECORD.size):
        raise InputError(f"{OFFSETS} has {len(offsets)} bytes, and {tag} takes {length}")
    _, matrix_bytes, vector_bytes, *header = layout.unpack_from(offsets)
    records = list(_RECORD.iter_unpack(offsets[layout.size :]))
    # The header's pieces come after the layers' in both lists, and the dither is the last of all.
    own_matrices, own_vectors = (
        (header[::3], [header[1], header[4], header[2]]) if letter == "M" else ([], header[:1])
    )
    matrices = _pieces(files, MATRICES, matrix_bytes, [each[0] for each in records] + own_matrices)
    vectors = _pieces(files, VECTORS, vector_bytes, [each[1] for each in records] + own_vectors)
    ops = []
    for layer, record, *strings in zip(layers, records, matrices, vectors, strict=False):
        with _layer_context(layer):
            packed = PackedLayer(strings[0], strings[1], record[2:])
            ops.append(unpack_layer(packed, layer.kind, layer.shift, layer.shift))
    with error_context(f"the dither table in {VECTORS}"):
        dither = raw_weights.read_dither(vectors[-1])
    if letter == "L":
        constants = Constants(*header[1:])
        for name, value in constants._asdict().items():
            if not 0 < value < 100:
                raise InputError(f"{OFFSETS}: its {name} must lie between 0 and 100, not {value}")
        return Preset(
            hdr=hdr, dither=dither, constants=constants, first=ops[0], layers=ops[1:-1], last=ops[-1]
        )
    with _layer_context(L_INPUT):
        first = TokenMerge(*_product(matrices[-2], vectors[-3], 128, 64))
    with _layer_context(L_OUTPUT):
        last = TokenExpand(*_product(matrices[-1], vectors[-2], 64, 80))
    return Preset(hdr=hdr, dither=dither, constants=M_CONSTANTS, first=first, layers=ops, last=last)
