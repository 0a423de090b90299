"""CNN2's weight file and checkpoint. docs/cnn2.md gives the layout."""

import struct
from collections.abc import Mapping

import numpy as np

from d4r.errors import InputError, error_context
from d4r.formats.archive import DAMAGED
from d4r.graph.cnn2 import MAX_KERNEL_SIZE
from d4r.graph.ops import Floats
from d4r.model import Model
from d4r.networks import cnn2

MAGIC = b"CNN2"
CONFIG_KEYS = ("kernel_sizes", "kernel_size", "num_layers", "mip_level")

_HEADER = struct.Struct("<4s3I")
"""The header holds the magic, the version, and counts of layers and weights. Version 2 adds the mip level."""
_MIP_LEVEL = struct.Struct("<I")
_RECORD = struct.Struct("<5I")
"""A record holds the kernel size, inputs, outputs, first weight and number of weights."""
_HALF = np.dtype("<f2")
_PROFILES = {1: "early", 2: "late"}
"""Each version's profile is assumed, since the file does not say which it was trained for."""


def read(name: str, content: bytes) -> Model:
    if len(content) < _HEADER.size:
        raise InputError(DAMAGED)
    _, version, layers, total = _HEADER.unpack_from(content)
    if version not in _PROFILES:
        raise InputError(f"it is a CNN2 file of version {version}, and d4r reads 1 and 2")
    cnn2.check_layer_count(layers)
    table = _HEADER.size + _MIP_LEVEL.size * (version == 2)
    start = table + _RECORD.size * layers
    if len(content) != (expected := start + _HALF.itemsize * total):
        raise InputError(f"it has {len(content)} bytes, and its header implies {expected}: {DAMAGED}")
    mip_level = _MIP_LEVEL.unpack_from(content, _HEADER.size)[0] if version == 2 else 0
    halves = np.frombuffer(content, _HALF, offset=start)
    weights = []
    for at, (size, inputs, outputs, first, count) in enumerate(_RECORD.iter_unpack(content[table:start])):
        with error_context(f"layer {at}"):
            _check_record(size, inputs, outputs, count)
            if first + count > total:
                raise InputError(f"its weights end at {first + count}, and the file has {total}: {DAMAGED}")
        weights.append(halves[first : first + count].astype(np.float32).reshape(outputs, inputs, size, size))
    return cnn2.build(name, weights, profile=_PROFILES[version], mip_level=mip_level)


def _check_record(size: int, inputs: int, outputs: int, count: int) -> None:
    if (inputs, outputs) != (12, 4):
        raise InputError(
            f"it has {inputs} inputs and {outputs} outputs, not 12 and 4; "
            "d4r does not read the older design of CNN2"
        )
    if size % 2 == 0 or size > MAX_KERNEL_SIZE:
        raise InputError(f"its kernel size is {size}; sizes must be odd, up to {MAX_KERNEL_SIZE}")
    if count != (needed := outputs * inputs * size**2):
        raise InputError(f"it has {count} weights, and a {size}×{size} kernel needs {needed}: {DAMAGED}")


def write(network: cnn2.Network) -> bytes:
    """Write version 1, which every reader knows, unless that would lose the mip level."""
    table, stored, total = [], [], 0
    for at, weight in enumerate(network.weights):
        with np.errstate(over="ignore"):
            halves = weight.astype(_HALF)
        if not np.isfinite(halves).all():
            raise InputError(
                f"layer {at} has a weight of size {np.abs(weight).max():g}, and f16 ends at 65504; "
                "train again with smaller weights, or use `d4r pack`"
            )
        outputs, inputs, size, _ = weight.shape
        table.append(_RECORD.pack(size, inputs, outputs, total, weight.size))
        stored.append(halves.tobytes())
        total += weight.size
    header = _HEADER.pack(MAGIC, 2 if network.mip_level else 1, len(table), total)
    mip_level = _MIP_LEVEL.pack(network.mip_level) if network.mip_level else b""
    return b"".join([header, mip_level, *table, *stored])


def from_checkpoint(name: str, weights: Mapping[str, Floats], config: Mapping[str, Floats]) -> Model | None:
    """The model with these weights, or None if they are another architecture's."""
    names = [f"layers.{at}.weight" for at in range(len(weights))]
    if not weights or weights.keys() != set(names) or any(each.ndim != 4 for each in weights.values()):
        return None
    layers = [weights[each] for each in names]
    sizes = [layer.shape[3] for layer in layers]
    found = {"num_layers": [len(layers)]}
    # Newer trainers may leave the older key beside the list.
    found |= {"kernel_sizes": sizes} if "kernel_sizes" in config else {"kernel_size": sorted(set(sizes))}
    for key in found:
        if key in config and (stated := _whole_numbers(config, key)) != found[key]:
            raise InputError(
                f"its config gives {key} as {', '.join(map(str, stated)):.80}, but its {len(sizes)} layers "
                f"have the kernel sizes {', '.join(map(str, sizes)):.80}; correct the config"
            )
    levels = _whole_numbers(config, "mip_level") if "mip_level" in config else [0]
    return cnn2.build(name, layers, mip_level=levels[0] if len(levels) == 1 else levels)


def _whole_numbers(config: Mapping[str, Floats], key: str) -> list[int]:
    values = config[key].ravel()
    if not 0 < len(values) <= cnn2.MAX_LAYERS or not all(float(each).is_integer() for each in values):
        raise InputError(f"`{key}` in its config is malformed; save it with plain whole numbers")
    return [int(each) for each in values]
