"""Makes frames of the arrays that users hand in."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from d4r.compiler.ends import PLANES_IN, PLANES_OUT, Ends, with_ends
from d4r.engine.alpha import Alpha, replace_hidden
from d4r.engine.checks import (
    SAMPLES,
    as_finite,
    as_samples,
    checked_array,
    checked_extra,
    checked_guide,
    extra_inputs,
    has_large_motion,
    nearest_sample,
    other_width_of,
)
from d4r.engine.ensemble import MEAN, Ensemble, averaged_sections, split
from d4r.engine.frames import Frame, Planes
from d4r.engine.history import History
from d4r.engine.room import room_for
from d4r.engine.variants import Variants
from d4r.errors import InputError
from d4r.graph import Cnn2Layer, Effects, FrameValues, Graph, GraphBuilder, Sizes
from d4r.graph.motion import with_motion_at_output_size
from d4r.graph.output_size import Sizing
from d4r.graph.shapes import Size
from d4r.graph.temporal import IMAGES
from d4r.model import Model
from d4r.networks.light import Light
from d4r.networks.series import can_sharpen_alpha, has_styling
from d4r.runtime.arrays import Pool, copy
from d4r.runtime.dlpack import DeviceArray
from d4r.runtime.job import Array

_DEEPEST_FOR_F16 = 10
"""f16 serves samples of so many bits. From ½ to 1, it has two values for each such code."""
_TEMPORAL_IMAGES = ("color", "motion", "depth")
_NOT_FOR_VIDEO = "video needs a model that takes and gives RGB, or one channel"
_UNCHANGED = GraphBuilder(3).build()


class _Outline(NamedTuple):
    """All that follows from a picture's shape."""

    network: Graph
    ends: Ends
    sizes: Sizes
    channels: int
    """The result has so many."""


class Framer:
    """Makes a model's frames. It keeps the graphs that they need, so that each is planned only once."""

    def __init__(
        self,
        model: Model,
        sizing: Sizing,
        history: History,
        pool: Pool,
        *,
        wraps: bool,
        packs: bool,
        tta: bool,
    ) -> None:
        if wraps and any(isinstance(node.op, Cnn2Layer) for node in model.graph.nodes):
            raise InputError("CNN2 depends on a pixel's place, so its borders cannot wrap")
        if tta and not averaged_sections(model.graph):
            raise InputError("tta averages a network's results, and is not for effects or CNN2; leave it out")
        self._graph, self._sizing, self._wraps, self._packs = model.graph, sizing, wraps, packs
        self._history, self._pool, self._is_upscaler = history, pool, is_upscaler(model.graph)
        self._with_ends: Callable[[Graph, Ends], Graph] = cache(with_ends)
        self._outline = lru_cache(self._outline_of)
        self._split: Callable[[Graph], tuple[Graph | None, Graph]] | None = cache(split) if tta else None
        self._variants = Variants(model)
        self._room: Size | None = None

    def keep_inputs(self, frame: Frame) -> None:
        """Give a frame copies of its arrays on the host. All render sizes take turns in the same blocks."""
        graph, sizes = frame.signature.graph, frame.signature.sizes
        if graph.is_temporal:
            self._room = room_for(sizes, self._room)
        for name, array in frame.inputs.items():
            if isinstance(array, np.ndarray) and name != MEAN:
                width, height = (
                    graph.shapes[name].grid.size(Sizes(self._room, sizes.output)) if self._room else (0, 0)
                )
                room = width * height * array[0, 0].nbytes
                frame.inputs[name] = kept = self._pool.allocate(array.shape, array.dtype, room)
                copy(kept, array)

    def has_alpha(self, shape: tuple[int, ...]) -> bool:
        """Tell whether such a picture's last channel is an alpha that the model does not take itself."""
        takes = self._graph.input_channels
        return shape[2:] in ((2,), (4,)) and takes in (1, 3) and not self._graph.is_temporal

    def of_picture(
        self,
        image: object,
        given: Mapping[str, Any],
        named: Mapping[str, float],
        out: object,
        masks: Sequence[object],
        light: Light | None,
        alpha: NDArray[Any] | None,
    ) -> Frame:
        """A grey picture goes through a colour network as RGB, and comes back as the result's luma."""
        picture = checked_array(image)
        has_alpha = isinstance(picture, np.ndarray) and self.has_alpha(picture.shape)
        height, width, channels = (*picture.shape, 1)[:3]
        outline = self._outline(
            (height, width, channels - has_alpha), None, other_width_of(given), light, False
        )
        is_joined = has_alpha and outline.channels != 4  # Such a network gives its own alpha.
        shape = outline.sizes.output[::-1] + (outline.channels + is_joined,) * (
            picture.ndim == 3 or outline.channels > 1
        )
        result = self.result_for(picture, shape, picture.dtype, out)
        colour = as_finite(picture)
        if has_alpha and isinstance(colour, np.ndarray):
            colour, own = colour[..., :-1].copy(), colour[..., -1:]
            replace_hidden(colour, own)
            alpha = own if is_joined else None
        if is_joined:
            target: Array = self._pool.allocate((*shape[:2], outline.channels), colour.dtype)
        else:
            target = self._target(result)
        frame = self._frame(outline, [colour], [target], given, named, masks, alpha)
        frame.out, frame.is_deep = result, picture.dtype.char == "H" or light is not None
        return frame

    def _outline_of(
        self,
        shape: tuple[int, ...],
        size: Size | None,
        other_width: int | None,
        light: Light | None,
        is_alpha: bool,
    ) -> _Outline:
        height, width, channels = shape
        sizes = Sizes((width, height), size or self._sizing.of(width, height))
        network = self._variants.choose(sizes, channels, other_width, light, is_alpha)
        if channels != network.input_channels and (channels, network.input_channels) != (1, 3):
            raise InputError(
                f"the model takes {network.input_channels} channels, but the picture has {channels}"
            )
        rescales = sizes.output != (width * network.scale, height * network.scale)
        ends = Ends(
            rescales=rescales,
            gives_grey=channels == 1 and network.input_channels == network.output_channels == 3,
            stays_positive=rescales and light is not None and not light.is_signed,
        )
        return _Outline(network, ends, sizes, 1 if ends.gives_grey else network.output_channels)

    def of_planes(
        self,
        source: Planes,
        target: Planes,
        given: Mapping[str, Any],
        named: Mapping[str, float],
        masks: Sequence[object],
        alpha: NDArray[Any] | None,
    ) -> Frame:
        if self._graph.input_channels not in (1, 3):
            raise InputError(_NOT_FOR_VIDEO)
        size = target.arrays[0].shape[::-1]
        outline = self._outline((*source.arrays[0].shape, 3), size, other_width_of(given), None, False)
        if outline.channels != 3:
            raise InputError(_NOT_FOR_VIDEO)
        outline = outline._replace(ends=outline.ends._replace(source=source.yuv, result=target.yuv))
        sources, targets = [*map(as_finite, source.arrays)], [*map(self._target, target.arrays)]
        frame = self._frame(outline, sources, targets, given, named, masks, alpha)
        frame.is_deep = source.yuv.bits > _DEEPEST_FOR_F16 and not source.yuv.is_float
        return frame

    def _frame(
        self,
        outline: _Outline,
        sources: Sequence[Array],
        targets: Sequence[Array],
        given: Mapping[str, Any],
        named: Mapping[str, float],
        masks: Sequence[object] = (),
        alpha_plane: NDArray[Any] | None = None,
    ) -> Frame:
        """`sources` and `targets` are each one picture, or the planes of a video's frame."""
        network, ends, sizes, _ = outline
        alpha = None if alpha_plane is None else self._alpha(alpha_plane, sizes, given, named)
        masks = [*masks, *(alpha.masks if alpha else ())]
        averaged, rest = self._split(network) if self._split else (None, network)
        graph = self._with_ends(rest, ends._replace(masks=len(masks)))
        inputs = dict(zip(PLANES_IN if ends.source else [graph.input], sources, strict=True))
        outputs = dict(zip(PLANES_OUT if ends.result else [graph.output], targets, strict=True))
        values, extras = FrameValues(sizes, values=named), extra_inputs(network, given, *sizes.input)
        ensemble = self._ensemble(averaged, ends, inputs, extras, values) if averaged else None
        inputs |= {name: each for name, each in extras.items() if name in graph.inputs}
        if averaged:  # This only stands for the mean, which takes its memory when the frame is submitted.
            shape = (*(side * averaged.scale for side in sizes.input[::-1]), averaged.output_channels)
            inputs[MEAN] = np.broadcast_to(np.float32(0), shape)
        for at, mask in enumerate(masks, -len(masks)):
            inputs[graph.inputs[at]] = plane = checked_extra("a mask", mask, (*sizes.input[::-1], 1))
            outputs[graph.outputs[at]] = self._pool.allocate((*sizes.output[::-1], 1), plane.dtype)
        frame = Frame.of(graph, inputs, outputs, values, self._wraps)
        frame.alpha, frame.ensemble = alpha, ensemble
        return frame

    @cached_property
    def _alpha_rules(self) -> dict[str, bool]:
        nodes = self._graph.nodes
        is_moved = any(isinstance(each.op, Effects) and not each.op.is_local for each in nodes)
        return {"may_sharpen": can_sharpen_alpha(self._graph), "is_moved": is_moved}

    def _alpha(
        self, plane: NDArray[Any], sizes: Sizes, given: Mapping[str, Any], named: Mapping[str, float]
    ) -> Alpha:
        alpha = Alpha(plane, **self._alpha_rules)
        if alpha.is_sharpened:
            # Without styling, it shares the graph of any grey picture.
            is_styled = has_styling(self._graph.nodes)
            outline = self._outline(plane.shape, sizes.output, other_width_of(given), None, is_styled)
            result = self._pool.allocate((*sizes.output[::-1], outline.channels), plane.dtype)
            alpha.frame = frame = self._frame(outline, [alpha.plane], [result], given, named)
            frame.out, frame.is_deep = result, plane.dtype.char == "H"
        return alpha

    def _ensemble(
        self,
        networks: Graph,
        ends: Ends,
        sources: Mapping[str, Array],
        extras: Mapping[str, Array],
        values: FrameValues,
    ) -> Ensemble:
        inputs = {name: each for name, each in extras.items() if name in networks.inputs}
        if not ends.source:
            return Ensemble(networks, {networks.input: next(iter(sources.values())), **inputs}, self._pool)
        size, graph = values.sizes.input, self._with_ends(_UNCHANGED, Ends(ends.source))
        picture = self._pool.allocate((*size[::-1], 3), np.float32)
        unpacking = Frame.of(
            graph, {**sources}, {graph.output: picture}, FrameValues(Sizes(size, size)), False
        )
        return Ensemble(networks, {networks.input: picture, **inputs}, self._pool, unpacking)

    @cached_property
    def _graph_for_large_motion(self) -> Graph:
        return with_motion_at_output_size(self._graph)

    def of_rendering(
        self, color: object, given: Mapping[str, Any], named: Mapping[str, float], out: object
    ) -> Frame:
        """Make a temporal model's frame."""
        graph = self._graph
        if not self._is_upscaler:
            raise InputError("this model is only a part of a temporal upscaler, and cannot run frames")
        picture = checked_array(color)
        if picture.ndim != 3 or picture.shape[2] not in (3, 4):
            raise InputError(f"the colour must be H×W×3 or H×W×4, but its shape is {picture.shape}")
        height, width, channels = picture.shape
        values = self._history.values_of((width, height), given, named)
        if has_large_motion(given, values.sizes):
            graph = self._graph_for_large_motion
        guides = {name: checked_guide(name, given, values.sizes) for name in graph.inputs[1:]}
        inputs = {"color": as_samples(picture)} | guides
        size = values.sizes.output[::-1]
        shape, dtype = (size, np.dtype(np.uint32)) if self._packs else ((*size, channels), picture.dtype)
        result = self.result_for(picture, shape, dtype, out)
        frame = Frame.of(graph, inputs, {graph.output: self._target(result)}, values, False)
        frame.out = result
        return frame

    def result_for(self, picture: Array, shape: tuple[int, ...], dtype: np.dtype[Any], out: object) -> Array:
        """Return `out` if it suits, or else a new array where the picture is."""
        if out is None:
            on_card = isinstance(picture, DeviceArray)
            return DeviceArray(shape, dtype, picture.device) if on_card else self._pool.allocate(shape, dtype)  # type: ignore[arg-type]
        if isinstance(out, DeviceArray):
            raise InputError(
                "`out` must be on the host; without it, a picture on the GPU gives a result there"
            )
        if not isinstance(out, np.ndarray) or out.shape != shape or out.dtype != dtype:
            raise InputError(f"`out` must be a {dtype} array of shape {shape}")
        if not out.flags.writeable or (isinstance(picture, np.ndarray) and np.may_share_memory(out, picture)):
            raise InputError("`out` must be writable, and must not overlap the input")
        return out

    def _target(self, result: Array) -> Array:
        """Return what the device writes. The host converts only f64 and the other byte order."""
        if isinstance(result, DeviceArray):
            return result
        target = result if result.ndim == 3 else result[..., None]
        if result.dtype in SAMPLES or result.dtype == np.uint32:
            return target
        return self._pool.allocate(target.shape, nearest_sample(result.dtype))


def is_upscaler(graph: Graph) -> bool:
    inputs = {name: graph.shapes[name] for name in graph.inputs}
    return (
        inputs == {name: IMAGES[name] for name in _TEMPORAL_IMAGES}
        and graph.shapes[graph.output] == IMAGES["output"]
    )
