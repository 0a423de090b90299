"""PyTorch's two checkpoint containers, read without PyTorch."""

import io
import math
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from d4r.errors import InputError
from d4r.formats.archive import DAMAGED, MAX_BYTES, Zip, check_size
from d4r.formats.cnn2 import CONFIG_KEYS
from d4r.formats.elements import as_floats, element_type
from d4r.formats.unpickle import PickledStorage, PickledTensor, unpickle
from d4r.graph.ops import Floats

_LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_MAX_NESTING = 8
_MAX_AXES = 8
_PRO_MARK = "pro"
"""Real-CUGAN marks its pro models with this key, whose value need not be a tensor."""
_BIG_ENDIAN = "it was saved on a big-endian machine; save it again on another"


def read_zip(archive: Zip) -> dict[str, Floats] | None:
    """The tensors and config of a checkpoint from PyTorch 1.6 or later, or None for another zip."""
    pickles = [name for name in archive.names if name.rpartition("/")[2] == "data.pkl"]
    if not pickles:
        return None
    folder = min(pickles, key=len).removesuffix("data.pkl")
    if f"{folder}constants.pkl" in archive.names:
        raise InputError("it is a TorchScript program; save the model's state_dict instead")
    if f"{folder}byteorder" in archive.names and archive.read(f"{folder}byteorder") != b"little":
        raise InputError(_BIG_ENDIAN)
    root, _ = unpickle(io.BytesIO(archive.read(f"{folder}data.pkl")))
    return _weights(root, cache(lambda key: archive.read(f"{folder}data/{key}")))


def is_legacy(start: bytes) -> bool:
    return start.startswith(b"\x80") and _LEGACY_MAGIC in start


def read_legacy(content: bytes) -> dict[str, Floats]:
    """The older container: five pickles, then each storage as an i64 count and its elements."""
    stream = io.BytesIO(content)
    _magic, _version, (system, _), (root, storages), (keys, _) = (unpickle(stream) for _ in range(5))
    if isinstance(system, dict) and system.get("little_endian") is False:
        raise InputError(_BIG_ENDIAN)
    if not isinstance(keys, list) or not all(isinstance(key, str) and key in storages for key in keys):
        raise InputError(DAMAGED)
    stored = {}
    for key in keys:
        count = stream.read(8)
        size = int.from_bytes(count, "little") * element_type(storages[key].element).itemsize
        if len(count) < 8 or size > len(content) - stream.tell():
            raise InputError(DAMAGED)
        stored[key] = stream.read(size)
    return _weights(root, lambda key: stored.get(key, b""))


def _leaves(tree: Any, prefix: str, seen: set[int], depth: int = 0) -> Iterator[tuple[str, Any]]:
    """What nested dicts hold, under their keys joined with dots."""
    if not isinstance(tree, dict):
        yield prefix.removesuffix("."), tree
    elif depth < _MAX_NESTING and id(tree) not in seen:
        seen.add(id(tree))
        for key, branch in dict.items(tree):
            if isinstance(key, str):
                yield from _leaves(branch, f"{prefix}{key:.200}.", seen, depth + 1)


def _weights(root: Any, storage_bytes: Callable[[str], bytes]) -> dict[str, Floats]:
    weights, total = {}, 0
    for name, leaf in _leaves(root, "", set()):
        if not isinstance(leaf, PickledTensor):
            if name.rpartition(".")[2] == _PRO_MARK:
                weights[name] = np.ones(1, np.float32)
            continue
        storage, offset, shape, strides = leaf
        is_tuples = isinstance(shape, tuple) and isinstance(strides, tuple)
        if not (
            is_tuples and isinstance(storage, PickledStorage) and len(shape) == len(strides) <= _MAX_AXES
        ):
            raise InputError(f"tensor {name!r:.80} is malformed: {DAMAGED}")
        element, content = element_type(storage.element), storage_bytes(storage.key)
        values = np.frombuffer(content, element, len(content) // element.itemsize)
        if not _lies_within(len(values), offset, shape, strides):
            raise InputError(f"tensor {name!r:.80} does not fit its storage: {DAMAGED}")
        total += 4 * math.prod(shape)
        check_size(total)  # Many tensors may view one storage.
        view = as_strided(values[offset:], shape, [stride * element.itemsize for stride in strides])
        weights[name] = as_floats(view)
    return _config(root) | weights


def _config(root: Any) -> dict[str, Floats]:
    """The settings that d4r knows, named as tensors would be. What is no plain number becomes NaN."""
    config = dict.get(root, "config") if isinstance(root, dict) else None
    if not isinstance(config, dict):
        return {}
    found = {}
    for key in CONFIG_KEYS:
        value = dict.get(getattr(config, "attributes", config), key)
        if value is not None:
            listed = value if isinstance(value, list | tuple) else [value]
            numbers = [
                each if type(each) in (int, float) and abs(each) < MAX_BYTES else math.nan for each in listed
            ]
            found[f"config.{key}"] = np.array(numbers, np.float32)
    return found


def _lies_within(count: int, offset: Any, shape: tuple[Any, ...], strides: tuple[Any, ...]) -> bool:
    if not all(type(number) is int and 0 <= number < MAX_BYTES for number in (offset, *shape, *strides)):
        return False
    if 0 in shape:
        return math.prod(filter(None, shape)) < MAX_BYTES
    last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return bool(last < count and math.prod(shape) <= count)
