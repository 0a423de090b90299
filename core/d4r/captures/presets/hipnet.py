"""`hipnet.bin`: the ten layers' raw allocations, with their shifts."""

import struct
from collections.abc import Mapping, Sequence

from d4r.captures.kernels import layer_kernel
from d4r.errors import InputError
from d4r.formats import raw_weights
from d4r.graph import WindowLayer
from d4r.networks.temporal import LAYERS

_HEADER = struct.pack("<8sI4x", b"D4RMHIP1", len(LAYERS))
_ENTRY = struct.Struct("<32s2iI4x2Q")
"""An entry holds the kernel's name, the shift, the grid divisor, and the payload's position and length."""
_PAYLOADS = len(_HEADER) + len(LAYERS) * _ENTRY.size
_DIVISORS = {"enc1": 1, "enc2": 2, "tube": 4, "dec2": 2, "dec1": 1}


def write(layers: Sequence[WindowLayer], extras: Mapping[str, bytes]) -> bytes:
    entries, payloads = b"", b""
    for layer, op in zip(LAYERS, layers, strict=True):
        raw = raw_weights.write_weights(op.arrays, raw_weights.layer_layout(layer.kind))
        raw += extras.get(raw_weights.spare_name(layer), b"")
        name, position = layer_kernel(layer.kind).encode(), _PAYLOADS + len(payloads)
        entries += _ENTRY.pack(name, op.shift_x, op.shift_y, _DIVISORS[layer.kind], position, len(raw))
        payloads += raw + bytes(-len(raw) % 64)
    return _HEADER + entries + payloads


def read(content: bytes) -> tuple[list[WindowLayer], dict[str, bytes]]:
    """The layers, and their spare bytes."""
    if not content.startswith(_HEADER[:12]) or len(content) < _PAYLOADS:
        raise InputError(f"it does not start with D4RMHIP1 and a table of {len(LAYERS)} layers")
    layers, allocations = [], []
    for layer, entry in zip(LAYERS, _ENTRY.iter_unpack(content[len(_HEADER) : _PAYLOADS]), strict=True):
        name, shift_x, shift_y, divisor, position, length = entry
        kernel = layer_kernel(layer.kind)
        if (name.rstrip(b"\0"), divisor) != (kernel.encode(), _DIVISORS[layer.kind]):
            raise InputError(f"the entry for layer {layer.name} is not that of {kernel}")
        if not {shift_x, shift_y} <= {0, 2}:
            raise InputError(f"layer {layer.name} has the shift {shift_x}, {shift_y}; each must be 0 or 2")
        if position < _PAYLOADS or position + length > len(content):
            raise InputError(f"the weights of layer {layer.name} lie outside it")
        allocations.append(content[position : position + length])
        layers.append(raw_weights.read_layer(allocations[-1], layer.kind, shift_x, shift_y))
    return layers, raw_weights.spare_bytes(allocations)
