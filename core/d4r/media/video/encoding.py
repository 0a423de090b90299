"""Chooses the encoder and its settings, and encodes frames."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, NamedTuple

import av
from numpy.typing import NDArray

from d4r.errors import Error, InputError
from d4r.media import Encoding
from d4r.media.video.clip import Clip
from d4r.media.video.formats import BT709, FULL, LIMITED, RGB, Storage, Tags, repacked, storage_of
from d4r.media.video.source import Timed

_ENCODERS = {"h264": "libx264", "hevc": "libx265", "h265": "libx265", "av1": "libsvtav1", "vp9": "libvpx-vp9"}
_ENCODERS |= {"prores": "prores_ks"}
_KEEP_CHROMA = ("ffv1", "rawvideo", "prores", "huffyuv", "ffvhuff", "utvideo")
"""Whoever asks for these wants a master, not a file that plays everywhere."""
_BITS_A_PIXEL = 0.25
"""Encoders that have no constant quality that we know of get this rate."""
_SLACK = 128
_LONGEST_DELAY = 86_400
"""A packet is never decoded so many seconds before it is shown."""
_LONGEST_SIDE = {"h264": 16384, "hevc": 16888, "av1": 16384, "vp9": 16384}


class _Habits(NamedTuple):
    crf: int
    options: Mapping[str, str]
    """{} stands for the quality."""
    lists: str | None = None
    """This option takes a list of its own."""


_X264 = _Habits(18, {"crf": "{}", "x264-params": "cpu-independent=1"}, "x264-params")
"""Without that option, frames can differ from run to run on some processors, and resuming would show."""
_HABITS = {
    "libx264": _X264,
    "libx264rgb": _X264,
    "libx265": _Habits(19, {"crf": "{}", "x265-params": "log-level=none:info=0"}, "x265-params"),
    "libsvtav1": _Habits(24, {"crf": "{}"}, "svtav1-params"),
    "libvpx-vp9": _Habits(22, {"crf": "{}", "row-mt": "1", "cpu-used": "3"}),
    "nvenc": _Habits(20, {"rc": "vbr", "cq": "{}", "preset": "p5"}),
    "qsv": _Habits(20, {"global_quality": "{}"}),
    "amf": _Habits(20, {"rc": "cqp", "qp_i": "{}", "qp_p": "{}"}),
}


class Coded(NamedTuple):
    """One frame's packet."""

    time: int
    decoded_at: int
    duration: int
    is_key: bool
    data: bytes


@dataclass(frozen=True)
class Encoder:
    """All that decides the coded frames."""

    name: str
    container: str
    pixel_format: str
    options: Mapping[str, str]
    clip: Clip
    """The result is to be like this."""

    def configure(self, context: Any) -> None:
        """Set up a codec's context, and open it."""
        clip = self.clip
        context.width, context.height = clip.size
        context.pix_fmt, context.time_base, context.framerate = self.pixel_format, clip.tick, clip.rate
        context.colorspace, context.color_range, context.color_primaries, context.color_trc, _ = clip.tags
        context.sample_aspect_ratio, context.bit_rate = clip.pixel_aspect, 0
        context.thread_type, context.thread_count = "AUTO", 0
        if av.format.Flags.global_header in av.format.Flags(av.ContainerFormat(self.container, "w").flags):
            context.flags |= av.codec.context.Flags.global_header
        context.options = dict(self.options)
        try:
            context.open()
        except av.FFmpegError as error:
            settings = f"{clip.size[0]}×{clip.size[1]} {self.pixel_format}"
            raise InputError(
                f"the encoder {self.name} refuses {settings} with these options, or its hardware is missing "
                f"({error.strerror}); try another --codec"
            ) from None
        if context.options:
            raise InputError(f"the encoder {self.name} has no option {next(iter(context.options))!r:.60}")

    def new_frame(self, allocate: Callable[..., NDArray[Any]]) -> tuple[av.VideoFrame, list[NDArray[Any]]]:
        """Return an empty frame on arrays from `allocate(shape, dtype)`, and its planes."""
        (width, height), storage = self.clip.size, self.clip.storage
        shapes = [(height, width), *[(height // storage.steps[0], width // storage.steps[1])] * 2]
        dtype = "uint8" if storage.bits == 8 else "uint16"
        # FFmpeg's vector code may read a little past the last row.
        planes = [
            allocate(down * across + _SLACK, dtype)[:-_SLACK].reshape(down, across) for down, across in shapes
        ]
        frame = av.VideoFrame.from_dlpack(planes, storage.name)
        frame.colorspace, frame.color_range, frame.color_primaries, frame.color_trc, _ = self.clip.tags
        return frame, [planes[2], *planes[:2]] if storage.is_rgb else planes

    def encode(self, frames: Iterable[Timed]) -> Iterator[Coded]:
        context: Any = av.CodecContext.create(self.name, "w")
        self.configure(context)
        durations: dict[int, int] = {}

        def coded(frame: av.VideoFrame | None) -> Iterator[Coded]:
            with self._encoding():
                packets = context.encode(frame)
            for each in packets:
                # x265 leaves it unset if it was given only a frame or two.
                is_sound = (
                    each.dts is not None and 0 <= (each.pts - each.dts) * self.clip.tick < _LONGEST_DELAY
                )
                decoded_at = each.dts if is_sound else each.pts
                yield Coded(each.pts, decoded_at, durations.pop(each.pts, 0), each.is_keyframe, bytes(each))

        for frame, time, duration in frames:
            packed = repacked(frame, self.pixel_format)
            packed.pts, packed.time_base, durations[time] = time, self.clip.tick, duration
            yield from coded(packed)
        yield from coded(None)

    @contextmanager
    def _encoding(self) -> Iterator[None]:
        try:
            yield
        except av.FFmpegError as error:
            raise Error(f"the encoder {self.name} failed ({error.strerror}); try another --codec") from None


def choose_encoder(wanted: Encoding, container: str, source: Clip, size: tuple[int, int]) -> Encoder:
    """The result's size is `size`, raised to what its chroma needs."""
    default = "vp9" if container == "webm" else "hevc" if source.storage.bits > 8 else "h264"
    name = wanted.codec if wanted.codec not in (None, "none") else default
    try:
        codec = av.Codec(_ENCODERS.get(name or "", name or ""), "w")
    except ValueError:
        codec = None
    if not codec or codec.type != "video":
        raise InputError(
            f"there is no video encoder {name!r:.40}; try {', '.join(_ENCODERS)}, ffv1 or h264_nvenc"
        )
    pixel_format = _pixel_format(codec, wanted.pixel_format, source.storage)
    storage = storage_of(pixel_format)
    size = (size[0] + size[0] % storage.steps[1], size[1] + size[1] % storage.steps[0])
    if max(size) > (longest := _LONGEST_SIDE.get(codec.canonical_name, max(size))):
        raise InputError(
            f"{name} holds at most {longest} pixels a side, and the result would be {size[0]}×{size[1]}"
        )
    clip = replace(source, size=size, storage=storage, tags=_tags(source, storage, pixel_format))
    return Encoder(codec.name, container, pixel_format, _options(codec.name, wanted, clip), clip)


def _pixel_format(codec: Any, wanted: str | None, source: Storage) -> str:
    offered: list[str] = [each.name for each in codec.video_formats or () if each.components]
    if wanted:
        if wanted not in (offered or av.video.format.names) or wanted.startswith(
            ("gray", "ya", "pal", "mono")
        ):
            raise InputError(f"{codec.name} cannot take the pixel format {wanted!r:.40} here; try yuv420p")
        return wanted
    best = source if codec.canonical_name in _KEEP_CHROMA else Storage(min(source.bits, 10), (2, 2))

    def distance(name: str) -> tuple[int, ...]:
        its = storage_of(name)
        differences = (
            its.is_rgb != best.is_rgb,
            its.bits < best.bits,
            its.steps != best.steps,
            its.bits != best.bits,
        )
        return (name.startswith(("gray", "ya", "pal", "mono")), *differences, name != its.name)

    return min(offered or [best.name], key=distance)


def _tags(source: Clip, storage: Storage, pixel_format: str) -> Tags:
    tags = source.tags
    if storage.is_rgb:
        return tags._replace(matrix=RGB, range=FULL)
    if source.storage.is_rgb:
        tags = tags._replace(matrix=BT709, range=LIMITED)
    if storage.steps != source.storage.steps or storage.steps != (2, 2):
        tags = tags._replace(siting="left")
    return tags._replace(range=FULL) if pixel_format.startswith("yuvj") else tags


def _options(name: str, wanted: Encoding, clip: Clip) -> dict[str, str]:
    habits, given = _HABITS.get(name) or _HABITS.get(name.rpartition("_")[2]), dict(wanted.options)
    options = {"chroma_sample_location": clip.tags.siting} if clip.storage.steps != (1, 1) else {}
    if not habits:
        if wanted.crf is not None:
            raise InputError(f"--crf does not apply to {name}; set its quality with --encoder-option")
        rate = round(_BITS_A_PIXEL * clip.size[0] * clip.size[1] * clip.rate)
        return options | ({} if name.startswith(_KEEP_CHROMA) else {"b": str(rate)}) | given
    has_own_rate = wanted.crf is None and given.keys() & {"b", "qp"}
    quality = f"{habits.crf if wanted.crf is None else wanted.crf:g}"
    options |= {
        key: each.format(quality)
        for key, each in habits.options.items()
        if not (has_own_rate and each == "{}")
    }
    if habits.lists:
        listed = (options.get(habits.lists), *_hdr_settings(name, clip), given.pop(habits.lists, None))
        options[habits.lists] = ":".join(filter(None, listed))
    return {key: each for key, each in (options | given).items() if each or key in given}


def _hdr_settings(name: str, clip: Clip) -> Iterator[str]:
    mastering, levels = {
        "libx265": ("master-display", "max-cll"),
        "libsvtav1": ("mastering-display", "content-light"),
    }.get(name, ("mastering-display", "cll"))
    if clip.mastering:

        def pair(first: int, second: int, units: int) -> str:
            assert clip.mastering
            terms: tuple[Fraction, ...] = (clip.mastering[first], clip.mastering[second])
            return ",".join(
                f"{float(each):.5f}" if name == "libsvtav1" else str(round(each * units)) for each in terms
            )

        points = (
            f"{letter}({pair(at, at + 1, 50000)})" for letter, at in (("G", 2), ("B", 4), ("R", 0), ("WP", 6))
        )
        yield f"{mastering}={''.join(points)}L({pair(9, 8, 10000)})"
    if clip.light_levels:
        yield f"{levels}={clip.light_levels[0]},{clip.light_levels[1]}"
