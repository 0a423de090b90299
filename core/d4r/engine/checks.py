"""Checks the arrays that users hand in, and brings them into the types that devices take."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from d4r.engine.mending import mended
from d4r.errors import InputError
from d4r.graph import Graph, Sizes
from d4r.graph.temporal import IMAGES
from d4r.networks.effects import OTHER
from d4r.reference import to_unit
from d4r.runtime.dlpack import DeviceArray
from d4r.runtime.job import Array

SAMPLES = {np.dtype(each) for each in ("uint8", "uint16", "float16", "float32")}
_ARRAYS = (np.ndarray, DeviceArray)


def checked_array(image: object) -> Array:
    if not isinstance(image, _ARRAYS):
        raise InputError(f"a picture must be a NumPy array or a DLPack tensor, not {type(image).__name__}")
    if image.ndim not in (2, 3) or not all(image.shape):
        raise InputError(f"a picture must be H×W or H×W×C and not empty, but its shape is {image.shape}")
    if image.dtype.char not in "BHefd":
        raise InputError(f"a picture must hold uint8, uint16 or floats, not {image.dtype}")
    return image


def nearest_sample(dtype: np.dtype[Any]) -> np.dtype[Any]:
    native = dtype.newbyteorder("=")
    return native if native in SAMPLES else np.dtype(np.float32)


def as_samples(array: Array) -> Array:
    """Return it in a type that a device knows, and on the host as H×W×C."""
    if isinstance(array, DeviceArray):
        return array
    if array.dtype not in SAMPLES:
        with np.errstate(over="ignore"):
            nearest = nearest_sample(array.dtype)
            array = to_unit(array) if nearest == np.float32 else array.astype(nearest)
    return array if array.ndim == 3 else array[..., None]


def as_finite(array: Array) -> Array:
    known = as_samples(array)
    return mended(known) if isinstance(known, np.ndarray) else known


def other_width_of(given: Mapping[str, object]) -> int | None:
    other = given.get(OTHER)
    return None if other is None else checked_array(other).shape[1]


def extra_inputs(graph: Graph, given: Mapping[str, object], width: int, height: int) -> dict[str, Array]:
    pictures = {}
    for name in graph.inputs[1:]:
        shape = graph.shapes[name]
        wanted = (height * shape.scale, width * shape.scale, shape.channels)
        if given.get(name) is not None:
            pictures[name] = checked_extra(f"`{name}`", given[name], wanted)
        elif name not in graph.optional:
            raise InputError(
                f"this model needs a second picture, `{name}`, of {wanted[1]}×{wanted[0]} pixels"
            )
    return pictures


def checked_extra(name: str, given: object, wanted: tuple[int, int, int]) -> Array:
    picture = checked_array(given)
    shape = (*picture.shape, 1)[:3]
    if shape[:2] != wanted[:2] or shape[2] not in (1, wanted[2]):
        found, needed = (f"{each[1]}×{each[0]} with {each[2]} channels" for each in (shape, wanted))
        raise InputError(f"{name} must be {needed}, but it is {found}")
    return as_finite(picture)


def has_large_motion(given: Mapping[str, Any], sizes: Sizes) -> bool:
    """Say whether the motion is at output size. If both sizes are equal, it is so only without a depth."""
    has_that_size = getattr(given.get("motion"), "shape", ())[:2] == sizes.output[::-1]
    return has_that_size and (sizes.input != sizes.output or given.get("depth") is None)


def checked_guide(name: str, values: Mapping[str, Any], sizes: Sizes) -> Array:
    given, channels = values.get(name), IMAGES[name].channels
    (width, height), wanted = sizes.input, (*sizes.input[::-1], channels)
    if not isinstance(given, _ARRAYS) or given.dtype.kind not in ("fu" if name == "depth" else "f"):
        found = getattr(given, "dtype", type(given).__name__)
        unless = "; only motion at the output's size needs none" * (name == "depth" and given is None)
        raise InputError(
            f"a temporal model needs `{name}`, an array of floats, and was given {found}{unless}"
        )
    large = (*sizes.output[::-1], channels)
    if given.shape not in (wanted, large if name == "motion" else wanted[:2]):
        shape = f"{height}×{width}" + (f"×{channels}" if channels > 1 else "") + ", like the colour"
        shape += f", or {large[0]}×{large[1]}×{channels}, like the output" * (name == "motion")
        raise InputError(f"`{name}` must be {shape}, but its shape is {given.shape}")
    return as_samples(given)
