"""safetensors files."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from d4r.errors import InputError
from d4r.formats.archive import DAMAGED
from d4r.formats.elements import as_floats, element_type
from d4r.graph.ops import Floats

_TYPES = {
    "F16": "float16",
    "BF16": "bfloat16",
    "F32": "float32",
    "F64": "float64",
    "I64": "int64",
    "I32": "int32",
    "I16": "int16",
    "I8": "int8",
    "U8": "uint8",
    "BOOL": "bool",
}


def is_safetensors(start: bytes) -> bool:
    """These files begin with the length of a JSON header, as a u64."""
    return start[4:9] == b"\0\0\0\0{"


def read(content: bytes) -> dict[str, Floats]:
    try:
        tensors = safetensors.deserialize(content)  # type: ignore[no-untyped-call]
    except safetensors.SafetensorError as error:
        raise InputError(f"{DAMAGED} ({error})") from None
    weights = {}
    for name, tensor in tensors:
        if tensor["dtype"] not in _TYPES:
            raise InputError(f"tensor {name!r:.80} is {tensor['dtype']}; save it as F32, F16 or BF16")
        values = np.frombuffer(tensor["data"], element_type(_TYPES[tensor["dtype"]]))
        try:
            weights[name] = as_floats(values.reshape(tensor["shape"]))
        except ValueError:
            raise InputError(f"tensor {name!r:.80} has an impossible shape") from None
    return weights


def write(weights: Mapping[str, NDArray[Any]]) -> bytes:
    return safetensors.numpy.save({name: np.ascontiguousarray(array) for name, array in weights.items()})
