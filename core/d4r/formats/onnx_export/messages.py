"""ONNX's messages in the wire format of protocol buffers. The numbers are those of the fields in onnx.proto.

The `onnx` package could make them, but importing it takes longer than `cpu` needs for a small picture.
"""

import struct
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

OPSET, _IR_VERSION = 20, 9
ELEMENTS = {"float32": 1, "int64": 7, "bool": 9}

Attribute = int | float | str | Sequence[int]


def _varint(number: int) -> bytes:
    """Seven bits to a byte, the lowest first. A negative number is taken as 64 bits."""
    number, groups = number % (1 << 64), []
    while number > 0x7F:
        groups.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*groups, number])


def _field(number: int, *values: int | float | str | bytes) -> bytes:
    """Several values make a repeated field."""
    parts = []
    for value in values:
        if isinstance(value, str | bytes):
            content = value.encode(errors="replace") if isinstance(value, str) else value
            parts += [_varint(number << 3 | 2), _varint(len(content)), content]
        elif isinstance(value, float):
            parts += [_varint(number << 3 | 5), struct.pack("<f", value)]
        else:
            parts += [_varint(number << 3), _varint(int(value))]
    return b"".join(parts)


def _attribute(name: str, value: Attribute) -> bytes:
    if isinstance(value, int | float | str):
        number, kind = (2, 1) if isinstance(value, float) else (3, 2) if isinstance(value, int) else (4, 3)
        return _field(1, name) + _field(number, value) + _field(20, kind)
    return _field(1, name) + _field(8, *value) + _field(20, 7)


def node(operator: str, inputs: Iterable[str], output: str, attributes: Mapping[str, Attribute]) -> bytes:
    ends = _field(1, *inputs) + _field(2, output) + _field(3, output)
    return ends + _field(4, operator) + _field(5, *(_attribute(*each) for each in attributes.items()))


def tensor(name: str, array: NDArray[Any]) -> bytes:
    content = np.asarray(array, array.dtype.newbyteorder("<")).tobytes()
    return (
        _field(1, *array.shape) + _field(2, ELEMENTS[array.dtype.name]) + _field(8, name) + _field(9, content)
    )


def value_info(name: str, element: str, shape: Iterable[int | str]) -> bytes:
    """A length that is free has a name."""
    dimensions = _field(1, *(_field(2 if isinstance(each, str) else 1, each) for each in shape))
    return _field(1, name) + _field(2, _field(1, _field(1, ELEMENTS[element]) + _field(2, dimensions)))


def graph(
    nodes: Iterable[bytes], constants: Iterable[bytes], inputs: Iterable[bytes], outputs: Iterable[bytes]
) -> bytes:
    parts = (
        _field(1, *nodes),
        _field(2, "d4r"),
        _field(5, *constants),
        _field(11, *inputs),
        _field(12, *outputs),
    )
    return b"".join(parts)


def model(content: bytes, metadata: Mapping[str, str]) -> bytes:
    """`content` is a `graph`."""
    entries = (_field(1, key) + _field(2, value) for key, value in metadata.items())
    opset = _field(1, "") + _field(2, OPSET)
    parts = (
        _field(1, _IR_VERSION),
        _field(2, "d4r"),
        _field(7, content),
        _field(8, opset),
        _field(14, *entries),
    )
    return b"".join(parts)
