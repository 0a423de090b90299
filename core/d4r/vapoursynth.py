"""A model as a VapourSynth filter."""

import os
import warnings
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np
import vapoursynth as vs
from numpy.typing import NDArray

from d4r.engine.engine import Engine
from d4r.engine.feeder import Feeder
from d4r.engine.frames import Planes
from d4r.errors import AccuracyWarning, InputError, error_context
from d4r.files import widen_pipe
from d4r.graph.conversions import COSITED, SHARES, Layout, Yuv
from d4r.graph.shapes import Size
from d4r.loading import load
from d4r.model import Model

_Source = str | os.PathLike[str]
_BT709, _BT601 = 1, 6
_NO_MATRIX = (0, 2, 3)
"""H.273 has these codes for RGB, unspecified and reserved. On a YUV frame, none of them says anything."""
_SITINGS = tuple(COSITED.values())
_GREY_CHROMA = Layout((2, 2))
"""Grey goes through as YUV with neutral chroma, of which this layout has the least."""
_LARGEST_UNPOOLED = 1 << 20
"""VapourSynth takes planes of up to so many bytes straight from the C heap. Between Python's own blocks,
glibc can seldom use their room again, and loses a gigabyte in a few thousand frames."""
_STANDARD_OUTPUT = 1


def apply(
    clip: vs.VideoNode,
    model: Model | _Source | Sequence[_Source] | None = None,
    *,
    values: Mapping[str, Any] = {},
    **engine_options: Any,
) -> vs.VideoNode:
    """Return a clip of the model's results, with the source's format and frame properties.

    Args:
        model: a loaded model, or what `d4r.load` takes.
        values: the named values of its effects. Each frame gives its own `frame_num` and `t`.
        engine_options: the keywords of `Engine`.
    """
    _check_clip(clip)
    model = model if isinstance(model, Model) else load(model)
    if model.is_temporal:
        raise InputError("a temporal model needs a renderer's motion and depth, which a clip does not have")
    engine = Engine(model, **engine_options)
    try:
        converter = _Converter(engine, clip, values)
    except BaseException:
        engine.close()
        raise
    widen_pipe(_STANDARD_OUTPUT)  # That is where vspipe writes the frames.
    # Beyond the frames that the engine holds, as many again are being copied in and out.
    return _in_lanes(clip, converter.size, converter.convert, 2 * engine.executor.depth)


def _in_lanes(
    clip: vs.VideoNode, size: Size, convert: Callable[[int, vs.VideoFrame], vs.VideoFrame], count: int
) -> vs.VideoNode:
    """Return a clip that converts so many frames at once. Each needs a node, as ModifyFrame does only one.

    A frame joins the shortest queue. If lanes took turns, one could fall far behind, and the other lanes'
    results would pile up in a reader that wants them in order.
    """
    queues: list[set[int]] = [set() for _ in range(count)]

    def serve(queue: set[int], n: int, f: vs.VideoFrame) -> vs.VideoFrame:
        try:
            return convert(n, f)
        finally:
            queue.discard(n)

    def choose(n: int) -> vs.VideoNode:
        at = min(range(count), key=lambda at: len(queues[at]))
        queues[at].add(n)
        return lanes[at]

    blank = clip.std.BlankClip(*size)
    lanes = [blank.std.ModifyFrame(clip, partial(serve, queue)) for queue in queues]
    for lane in lanes:
        lane.std.SetVideoCache(mode=0)
    return blank.std.FrameEval(choose, clip_src=lanes)


def _check_clip(clip: vs.VideoNode) -> None:
    if not isinstance(clip, vs.VideoNode):
        raise InputError(f"apply takes a video clip, not {type(clip).__name__}")
    if not (clip.format and clip.format.id and clip.width):
        raise InputError("the clip's format or size varies; give it one of each with core.resize")
    form = clip.format
    if form.sample_type == vs.INTEGER and form.bits_per_sample > 16:
        raise InputError(f"{form.name} has integers of more than 16 bits; convert it with core.resize")
    if max(form.subsampling_w, form.subsampling_h) > 1:
        raise InputError(f"{form.name} has too little chroma; convert it to 4:2:0 or finer with core.resize")


def _usual_matrix(size: Size) -> int:
    """Players take a frame of this size to have this matrix, if it names none."""
    return _BT709 if size[0] >= 1280 or size[1] > 576 else _BT601


def _has_full_range(props: Mapping[str, Any], default: bool) -> bool:
    """`_Range` took the place of `_ColorRange` in R74, and counts the other way round."""
    if "_Range" in props:
        return int(props["_Range"]) == 1
    return int(props["_ColorRange"]) == 0 if "_ColorRange" in props else default


def _yuv_of(form: vs.VideoFormat, size: Size, props: Mapping[str, Any]) -> Yuv:
    bits, is_float = form.bits_per_sample, form.sample_type == vs.FLOAT
    is_full = is_float or _has_full_range(props, form.color_family == vs.RGB)
    if form.color_family == vs.RGB:
        return Yuv(None, bits, is_full, is_float=is_float)
    if form.color_family == vs.GRAY:
        return Yuv(SHARES[_BT601], bits, is_full, _GREY_CHROMA, is_float)
    matrix = int(props.get("_Matrix", 2))
    matrix = _usual_matrix(size) if matrix in _NO_MATRIX else matrix
    if matrix not in SHARES:
        raise InputError(f"_Matrix {matrix} is not supported; convert the clip to RGB with core.resize")
    siting = int(props.get("_ChromaLocation", 0))
    if not form.subsampling_h:
        siting %= 2  # Even codes are on the left, and odd ones in the middle.
    if siting not in range(len(_SITINGS)):
        raise InputError(f"_ChromaLocation {siting} is not supported; move the chroma with core.resize")
    steps = (1 << form.subsampling_h, 1 << form.subsampling_w)
    return Yuv(SHARES[matrix], bits, is_full, Layout(steps, _SITINGS[siting]), is_float)


class _Converter:
    """Makes the result of each frame of a clip, in several threads at once.

    A frame is copied once to memory that the device reads in place, and its result once from such memory.
    NumPy does both without the GIL.
    """

    def __init__(self, engine: Engine, clip: vs.VideoNode, values: Mapping[str, Any]) -> None:
        self._engine, self._feeder, self._values = engine, Feeder(engine), dict(values)
        self._format, self._rate, self._old_size = clip.format, clip.fps, (clip.width, clip.height)
        self.size = width, height = engine.sizing.of(*self._old_size)
        if width % (1 << self._format.subsampling_w) or height % (1 << self._format.subsampling_h):
            raise InputError(
                f"the chroma of {self._format.name} does not fit a result of {width}×{height}; "
                "give an even output_size, or convert the clip to 4:4:4"
            )
        self._spare: defaultdict[int, deque[vs.VideoFrame]] = defaultdict(deque)
        """These frames, by their format, share the planes of the latest results."""
        self._most_in_use = vs.core.num_threads + 2 * engine.executor.depth
        self._stretch = Fraction(clip.width * height, clip.height * width)
        """A pixel of the result is so many times as wide for its height as one of the source."""
        # What no frame could get past is refused while the script runs.
        yuv = _yuv_of(self._format, self._old_size, {})
        given = self._planes(yuv, self._old_size)
        for each in given.arrays:
            each.fill(0)
        engine.prepare(given, self._values, out=self._planes(yuv, self.size))

    def convert(self, number: int, source: vs.VideoFrame) -> vs.VideoFrame:
        props = dict(source.props)
        with error_context(f"frame {number}"):
            yuv = _yuv_of(self._format, self._old_size, props)
            if props.get("_FieldBased"):
                message = "the clip is marked as interlaced, and its fields get mixed; deinterlace it first"
                warnings.warn(message, AccuracyWarning, stacklevel=1)
            given, wanted = self._planes(yuv, self._old_size), self._planes(yuv, self.size)
            neutral = 0 if yuv.is_float else 1 << (yuv.bits - 1)
            for at, plane in enumerate(given.arrays):
                plane[...] = np.asarray(source[at]) if at < len(source) else neutral
            masks = [self._mask_of(props["_Alpha"])] if "_Alpha" in props else []
            values = self._values | self._times(number, props)
            frame = self._engine.prepare(given, values, out=wanted, masks=masks)
            self._feeder.run(frame)
        if masks:
            props["_Alpha"] = self._alpha_of(frame.masks()[0][..., 0], props["_Alpha"])
        return self._frame_of(self._format, wanted.arrays, props | self._corrections(props))

    def _planes(self, yuv: Yuv, size: Size) -> Planes:
        (width, height), (down, across) = size, yuv.chroma.steps
        shapes = [(height, width), *[(-(-height // down), -(-width // across))] * 2]
        return Planes([self._engine.allocate(each, yuv.dtype) for each in shapes], yuv)

    def _frame_of(
        self, form: vs.VideoFormat, planes: Sequence[NDArray[Any]], props: Mapping[str, Any]
    ) -> vs.VideoFrame:
        """Small planes are used again. VapourSynth copies one first if anything else still holds it."""
        spare = self._spare[form.id]
        if len(spare) > self._most_in_use:
            frame = spare.popleft()
        else:
            frame = vs.core.create_video_frame(form.id, *self.size)
        for at in range(form.num_planes):
            np.copyto(np.asarray(frame[at]), planes[at])
        if planes[form.num_planes - 1].nbytes <= _LARGEST_UNPOOLED:
            spare.append(frame.copy())
        frame.props.update(props)
        return frame

    def _times(self, number: int, props: Mapping[str, Any]) -> dict[str, float]:
        """A source's own times survive trimming and splicing, so they count only where there is no rate."""
        if self._rate:
            return {"frame_num": number, "t": float(number / self._rate)}
        return {"frame_num": number} | ({"t": props["_AbsoluteTime"]} if "_AbsoluteTime" in props else {})

    def _corrections(self, props: Mapping[str, Any]) -> dict[str, int]:
        """Return the properties that keep the picture's shape and colours at its new size."""
        changes: dict[str, int] = {}
        if self._stretch != 1 and props.get("_SARNum", 0) > 0 and props.get("_SARDen", 0) > 0:
            aspect = Fraction(props["_SARNum"], props["_SARDen"]) * self._stretch
            changes |= {"_SARNum": aspect.numerator, "_SARDen": aspect.denominator}
        is_guessed = self._format.color_family == vs.YUV and int(props.get("_Matrix", 2)) in _NO_MATRIX
        if is_guessed and (matrix := _usual_matrix(self._old_size)) != _usual_matrix(self.size):
            changes["_Matrix"] = matrix
        return changes

    def _mask_of(self, alpha: vs.VideoFrame) -> NDArray[Any]:
        """Resampling is linear, so codes of any depth go through as they are."""
        if not isinstance(alpha, vs.VideoFrame) or (alpha.width, alpha.height) != self._old_size:
            raise InputError("_Alpha must be one video frame of the clip's size")
        plane = np.asarray(alpha[0])
        mask = self._engine.allocate(plane.shape, plane.dtype)
        mask[...] = plane
        return mask

    def _alpha_of(self, mask: NDArray[Any], old: vs.VideoFrame) -> vs.VideoFrame:
        """Cubic resampling rings, and alpha has no room beyond clear and opaque."""
        form = old.format
        opaque = 1 if form.sample_type == vs.FLOAT else (1 << form.bits_per_sample) - 1
        return self._frame_of(form, [mask.clip(0, opaque, out=mask)] * form.num_planes, dict(old.props))
