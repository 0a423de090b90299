"""Checks the arrays that users hand in, and brings them to the form that runners take."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from d4r.errors import InputError
from d4r.graph import FrameValues, Graph, Sizes
from d4r.networks.adapters import LUMA
from d4r.plan import Samples
from d4r.plan.tiling import Tiling
from d4r.reference import to_unit
from d4r.runtime.runner import Job

MAX_OUTPUT_PIXELS = 1 << 30

_SAMPLES = {
    "uint8": "uint8",
    "uint16": "uint16",
    "float16": "float32",
    "float32": "float32",
    "float64": "float32",
}


def check_output_size(width: int, height: int, scale: int) -> None:
    if width * height * scale**2 > MAX_OUTPUT_PIXELS:
        size = f"{width * scale}×{height * scale}"
        raise InputError(f"the result would be {size}; the limit is {MAX_OUTPUT_PIXELS} pixels")


class Frame:
    """One picture on its way through a graph.

    `source` and `target` are H×W×C in a sample type that kernels know. Usually they are the user's own
    arrays. A grey picture goes through a colour network as RGB, and comes back as the result's luma.
    """

    def __init__(
        self,
        graph: Graph,
        image: object,
        out: object = None,
        further: Mapping[str, object] = {},
        values: Mapping[str, float] = {},
    ) -> None:
        picture = checked_array(image)
        height, width = picture.shape[:2]
        check_output_size(width, height, graph.scale)
        source = np.atleast_3d(picture).astype(_SAMPLES[picture.dtype.name], copy=False)
        channels = source.shape[2]
        self._is_grey = channels == 1 and graph.input_channels == graph.output_channels == 3
        if channels != graph.input_channels and (channels, graph.input_channels) != (1, 3):
            raise InputError(
                f"the model takes {graph.input_channels} channels, but the picture has {channels}"
            )
        self.source = np.broadcast_to(source, (height, width, graph.input_channels))
        self.graph, self.values = graph, values
        self.further = _further(graph, further, width, height)
        sample = next((each.dtype.name for each in self.further.values()), "float32")
        self.samples = Samples(
            source.dtype.name, sample, absent=frozenset(graph.optional - self.further.keys())
        )

        size = (height * graph.scale, width * graph.scale)
        result_channels = 1 if self._is_grey else graph.output_channels
        shape = size if picture.ndim == 2 and result_channels == 1 else (*size, result_channels)
        self._result = (
            np.empty(shape, picture.dtype) if out is None else checked_out(out, shape, picture.dtype, picture)
        )
        self._is_direct = not self._is_grey and self._result.dtype == source.dtype
        if self._is_direct:
            self.target = np.atleast_3d(self._result)
        else:
            self.target = np.empty((*size, graph.output_channels), source.dtype)

    def keep_inputs(self) -> None:
        """Copy them, so that the frame can be run again after the user has reused the arrays."""
        self.source, self.further = (
            self.source.copy(),
            {name: each.copy() for name, each in self.further.items()},
        )

    def jobs(self, tiling: Tiling) -> Iterator[Job]:
        scale, (width, height) = self.graph.scale, tiling.window
        sizes, whole = Sizes((width, height), (width * scale, height * scale)), self.source.shape[1::-1]
        for rows, columns in tiling.tiles:
            frame = FrameValues(
                sizes, origin=(columns.window.start, rows.window.start), whole=whole, values=self.values
            )
            inputs = {}
            for name, picture in {self.graph.input: self.source, **self.further}.items():
                factor = self.graph.shapes[name].scale
                inputs[name] = picture[rows.source(factor), columns.source(factor)]
            destination = self.target[rows.destination(scale), columns.destination(scale)]
            yield Job(inputs, self.samples, frame, destination, (rows.crop(scale), columns.crop(scale)))

    def result(self) -> NDArray[Any]:
        """The user's result, once `target` is complete."""
        if not self._is_direct:
            values = self.target
            if self._is_grey:
                values = values @ LUMA
                values = np.rint(values) if self._result.dtype.kind == "u" else values
            self._result[...] = values.reshape(self._result.shape)
        return self._result


def _further(graph: Graph, given: Mapping[str, object], width: int, height: int) -> dict[str, NDArray[Any]]:
    """The other input pictures, as H×W×C in one sample type."""
    pictures = {}
    for name in graph.inputs[1:]:
        shape = graph.shapes[name]
        wanted = (height * shape.scale, width * shape.scale, shape.channels)
        if given.get(name) is None:
            if name in graph.optional:
                continue
            raise InputError(
                f"this model needs a second picture, `{name}`, of {wanted[1]}×{wanted[0]} pixels"
            )
        picture = np.atleast_3d(checked_array(given[name]))
        if picture.shape[:2] != wanted[:2] or picture.shape[2] not in (1, shape.channels):
            found, needed = (
                f"{each[1]}×{each[0]} with {each[2]} channels" for each in (picture.shape, wanted)
            )
            raise InputError(f"`{name}` must be {needed}, but it is {found}")
        pictures[name] = np.broadcast_to(picture.astype(_SAMPLES[picture.dtype.name], copy=False), wanted)
    if len({each.dtype for each in pictures.values()}) > 1:
        return {name: to_unit(each) for name, each in pictures.items()}
    return pictures


def checked_array(image: object) -> NDArray[Any]:
    if not isinstance(image, np.ndarray):
        raise InputError(f"a picture must be a NumPy array, not {type(image).__name__}")
    if image.ndim not in (2, 3) or image.size == 0:
        raise InputError(f"a picture must be H×W or H×W×C and not empty, but its shape is {image.shape}")
    if image.dtype.name not in _SAMPLES:
        raise InputError(f"a picture must hold uint8, uint16 or floats, not {image.dtype}")
    return image


def checked_out(
    out: object, shape: tuple[int, ...], dtype: np.dtype[Any], picture: NDArray[Any]
) -> NDArray[Any]:
    if not isinstance(out, np.ndarray) or out.shape != shape or out.dtype != dtype:
        raise InputError(f"`out` must be a {dtype} array of shape {shape}")
    if not out.flags.writeable or np.may_share_memory(out, picture):
        raise InputError("`out` must be writable, and must not overlap the input")
    return out
