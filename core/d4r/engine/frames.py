"""Checks the arrays that users hand in, and brings them to the form that runners take."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from d4r.compiler import Precision, Samples
from d4r.compiler.ends import PLANES_IN, PLANES_OUT, Ends, with_ends
from d4r.errors import InputError
from d4r.graph import Cnn2Layer, Graph, Sizes
from d4r.graph.conversions import Yuv
from d4r.graph.output_size import Sizing
from d4r.model import Model
from d4r.networks.adapters import for_colour, is_grey
from d4r.networks.effects import split_at_effects
from d4r.reference import to_unit
from d4r.runtime.passes import Pass, Route
from d4r.runtime.runner import Work

_SAMPLES = {
    "uint8": "uint8",
    "uint16": "uint16",
    "float16": "float32",
    "float32": "float32",
    "float64": "float32",
}
_DEEPEST_FOR_F16 = 10
"""Bits. From ½ to 1, f16 has two values for each such code."""

Arrays = Mapping[str, NDArray[Any]]


class Planes(NamedTuple):
    """A video frame. Each plane is H×W."""

    arrays: Sequence[NDArray[Any]]
    yuv: Yuv


@dataclass(eq=False)
class Frame:
    """One picture on its way through a network.

    Its arrays are H×W×C in a sample type that kernels know. Usually they are the user's own.
    """

    framer: "Framer"
    network: Graph
    ends: Ends
    sources: Sequence[NDArray[Any]]
    further: Arrays
    targets: Sequence[NDArray[Any]]
    values: Mapping[str, float]
    is_deep: bool
    """Whether f16 would lose some of its samples' bits."""
    out: NDArray[Any] | None = None
    """The user's result, if that is one array."""
    is_done: bool = False

    def keep_inputs(self) -> None:
        """Copy them, so that the frame can be run again after the user has reused the arrays."""
        self.sources = [each.copy() for each in self.sources]
        self.further = {name: each.copy() for name, each in self.further.items()}

    def whole(self, precision: Precision) -> Pass:
        return self._pass(self.network, self.ends, self.sources, self.targets, precision, self.framer.wraps)

    def halves(self, precision: Precision) -> tuple[Pass, Pass] | None:
        """The model, which can be tiled, and then its effects. Between them the picture is on the host."""
        if not (graphs := self.framer.halves(self.network)):
            return None
        model, effects = graphs
        height, width = (length * model.scale for length in self.sources[0].shape[:2])
        between = [np.empty((height, width, model.output_channels), np.float32)]
        return (
            self._pass(model, Ends(self.ends.source), self.sources, between, precision, self.framer.wraps),
            self._pass(effects, self.ends._replace(source=None), between, self.targets, precision, False),
        )

    def _pass(
        self,
        network: Graph,
        ends: Ends,
        sources: Sequence[NDArray[Any]],
        targets: Sequence[NDArray[Any]],
        precision: Precision,
        wraps: bool,
    ) -> Pass:
        graph = self.framer.with_ends(network, ends)
        further = {name: each for name, each in self.further.items() if name in graph.inputs}
        given, wanted = sources[0].dtype.name, targets[0].dtype.name
        samples = Samples(
            given,
            next((each.dtype.name for each in further.values()), "float32"),
            absent=frozenset(graph.optional - further.keys()),
            result=None if wanted == given else wanted,
        )
        sizes = Sizes(sources[0].shape[1::-1], targets[0].shape[1::-1])
        return Pass(
            Route(network, ends, Work(graph, samples, precision), sizes, wraps),
            {**dict(zip(PLANES_IN if ends.source else [graph.input], sources, strict=True)), **further},
            dict(zip(PLANES_OUT if ends.result else [graph.output], targets, strict=True)),
            self.values,
        )

    def result(self) -> NDArray[Any]:
        """The user's result, once the frame is done."""
        assert self.out is not None
        if self.out.dtype != self.targets[0].dtype:
            self.out[...] = self.targets[0].reshape(self.out.shape)
        return self.out


class Framer:
    """Makes a model's frames. It keeps the graphs that they need, so that each is planned only once."""

    def __init__(self, model: Model, sizing: Sizing, wraps: bool = False) -> None:
        if wraps and any(isinstance(node.op, Cnn2Layer) for node in model.graph.nodes):
            raise InputError("CNN2 depends on a pixel's place, so its borders cannot wrap")
        self.model, self.sizing, self.wraps = model, sizing, wraps
        self.with_ends: Callable[[Graph, Ends], Graph] = cache(with_ends)
        self.halves: Callable[[Graph], tuple[Graph, Graph] | None] = cache(split_at_effects)
        self._for_colour = cache(lambda: for_colour(model).graph if is_grey(model.graph) else model.graph)

    def of_array(
        self,
        image: object,
        further: Mapping[str, object] = {},
        values: Mapping[str, float] = {},
        out: object = None,
    ) -> Frame:
        """A grey picture goes through a colour network as RGB, and comes back as the result's luma."""
        picture = checked_array(image)
        height, width, channels = np.atleast_3d(picture).shape
        size = self.sizing.of(width, height)[::-1]
        graph = self._for_colour() if channels == 3 else self.model.graph
        if channels != graph.input_channels and (channels, graph.input_channels) != (1, 3):
            raise InputError(
                f"the model takes {graph.input_channels} channels, but the picture has {channels}"
            )
        source = np.atleast_3d(picture).astype(_SAMPLES[picture.dtype.name], copy=False)
        ends = Ends(
            rescales=size != (height * graph.scale, width * graph.scale),
            gives_grey=channels == 1 and graph.input_channels == graph.output_channels == 3,
        )
        whole = (*size, 1 if ends.gives_grey else graph.output_channels)
        shape = size if picture.ndim == 2 and whole[2] == 1 else whole
        further = _further(graph, further, width, height)
        result = (
            np.empty(shape, picture.dtype) if out is None else checked_out(out, shape, picture.dtype, picture)
        )
        target = np.atleast_3d(result) if result.dtype == source.dtype else np.empty(whole, source.dtype)
        sources = [np.broadcast_to(source, (height, width, graph.input_channels))]
        return Frame(self, graph, ends, sources, further, [target], values, source.dtype == np.uint16, result)

    def of_planes(
        self, source: Planes, target: Planes, further: Mapping[str, object], values: Mapping[str, float]
    ) -> Frame:
        graph, (height, width) = self._for_colour(), source.arrays[0].shape
        if (graph.input_channels, graph.output_channels) != (3, 3):
            raise InputError("video needs a model that takes and gives RGB, or one channel")
        rescales = target.arrays[0].shape != (height * graph.scale, width * graph.scale)
        sources, targets = ([each[..., None] for each in planes.arrays] for planes in (source, target))
        ends, further = Ends(source.yuv, rescales, target.yuv), _further(graph, further, width, height)
        return Frame(self, graph, ends, sources, further, targets, values, source.yuv.bits > _DEEPEST_FOR_F16)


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
