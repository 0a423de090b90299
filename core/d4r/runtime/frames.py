"""Checks the arrays that users hand in, and brings them to the form that runners take."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from d4r.errors import InputError
from d4r.graph import FrameValues, Graph, Sizes
from d4r.plan import Samples
from d4r.plan.tiling import Tiling
from d4r.runtime.runner import Job

MAX_OUTPUT_PIXELS = 1 << 30

_SAMPLES = {
    "uint8": "uint8",
    "uint16": "uint16",
    "float16": "float32",
    "float32": "float32",
    "float64": "float32",
}
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


def check_output_size(width: int, height: int, scale: int) -> None:
    if width * height * scale**2 > MAX_OUTPUT_PIXELS:
        size = f"{width * scale}×{height * scale}"
        raise InputError(f"the result would be {size}; the limit is {MAX_OUTPUT_PIXELS} pixels")


class Frame:
    """One picture on its way through a graph.

    `source` and `target` are H×W×C in a sample type that kernels know. Usually they are the user's own
    arrays. A grey picture goes through a colour network as RGB, and comes back as the result's luma.
    """

    def __init__(self, graph: Graph, image: object, out: object = None) -> None:
        picture = checked_array(image)
        height, width = picture.shape[:2]
        check_output_size(width, height, graph.scale)
        source = np.atleast_3d(picture).astype(_SAMPLES[picture.dtype.name], copy=False)
        channels = source.shape[2]
        self._is_grey = channels == 1 and graph.input_channels == graph.output_channels == 3
        if channels != graph.input_channels and not self._is_grey:
            raise InputError(
                f"the model takes {graph.input_channels} channels, but the picture has {channels}"
            )
        self.source = np.broadcast_to(source, (height, width, graph.input_channels))
        self._graph, self.samples = graph, Samples(source.dtype.name)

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

    def jobs(self, tiling: Tiling) -> Iterator[Job]:
        scale, (width, height) = self._graph.scale, tiling.window
        frame = FrameValues(Sizes((width, height), (width * scale, height * scale)))
        for rows, columns in tiling.tiles:
            inputs = {self._graph.input: self.source[rows.window, columns.window]}
            destination = self.target[rows.destination(scale), columns.destination(scale)]
            yield Job(inputs, self.samples, frame, destination, (rows.crop(scale), columns.crop(scale)))

    def result(self) -> NDArray[Any]:
        """The user's result, once `target` is complete."""
        if not self._is_direct:
            values = self.target
            if self._is_grey:
                values = values @ _LUMA
                values = np.rint(values) if self._result.dtype.kind == "u" else values
            self._result[...] = values.reshape(self._result.shape)
        return self._result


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
