"""Chooses the encoder and its settings, and encodes frames."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, Final, NamedTuple

import av
from av.packet import PacketSideData, packet_sidedata_type_from_literal

from d4r.errors import Error, InputError
from d4r.media import Encoding
from d4r.media.video.clip import Clip, Timed
from d4r.media.video.formats import BT709, FULL, LIMITED, RGB, Storage, Tags, repacked, storage_of

_ENCODERS = {"h264": "libx264", "hevc": "libx265", "h265": "libx265", "av1": "libsvtav1", "vp9": "libvpx-vp9"}
_ENCODERS |= {"prores": "prores_ks"}
_DEFAULTS = {
    "mp4": ("h264", "hevc"),
    "mov": ("h264", "hevc", "prores"),
    "matroska": ("h264", "hevc", "vp9", "ffv1"),
    "webm": ("vp9", "av1"),
    "nut": ("h264", "hevc", "ffv1"),
}
"""A container's default is the first of its encoders that loses least of the source."""
_MASTERING = ("ffv1", "rawvideo", "prores", "huffyuv", "ffvhuff", "utvideo")
"""These keep RGB and 16 bits, and take no bit rate."""
_DEEPEST = 12
_NO_COLOUR = ("gray", "ya", "pal", "mono")
_ADDITION: Final = "matroska_block_additional"
_BITS_A_PIXEL = 0.25
"""Encoders that have no constant quality that we know of get this rate."""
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
    alpha: bytes
    """VP8 and VP9 code it apart."""

    def packet(self) -> Any:
        packet: Any = av.Packet(self.data)
        packet.pts, packet.dts, packet.duration, packet.is_keyframe, *_ = self
        if self.alpha:
            addition = PacketSideData(packet_sidedata_type_from_literal(_ADDITION), len(self.alpha))  # type: ignore[call-arg]
            addition.update(self.alpha)
            packet.set_sidedata(addition)
        return packet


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
                f"({error.strerror}); try another --codec or --pixel-format"
            ) from None
        if context.options:
            raise InputError(f"the encoder {self.name} has no option {next(iter(context.options))!r:.60}")

    def encode(self, frames: Iterable[Timed]) -> Iterator[Coded]:
        context: Any = av.CodecContext.create(self.name, "w")
        self.configure(context)
        durations: dict[int, int] = {}

        def coded(frame: av.VideoFrame | None) -> Iterator[Coded]:
            with self._encoding():
                packets = context.encode(frame)
            for each in packets:
                # x265 leaves it unset if it was given only a frame or two.
                is_plausible = (
                    each.dts is not None and 0 <= (each.pts - each.dts) * self.clip.tick < _LONGEST_DELAY
                )
                decoded_at = each.dts if is_plausible else each.pts
                alpha = bytes(each.get_sidedata(_ADDITION)) if each.has_sidedata(_ADDITION) else b""
                yield Coded(
                    each.pts, decoded_at, durations.pop(each.pts, 0), each.is_keyframe, bytes(each), alpha
                )

        for frame, time, duration, _ in frames:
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
    if wanted.codec in (None, "none"):
        names = [each for each in _DEFAULTS[container] if each != "h264" or source.storage.bits == 8]
    else:
        names = [str(wanted.codec)]
    offers = [(name, codec, _formats(codec, container)) for name in names for codec in [_codec(name)]]
    choices = [
        (name, codec, wanted.pixel_format or _nearest(codec, formats, source.storage))
        for name, codec, formats in offers
        if not wanted.pixel_format or wanted.pixel_format in formats
    ]
    if not choices:
        raise InputError(
            f"{names[0]} cannot take the pixel format {wanted.pixel_format!r:.40} here; try yuv420p"
        )
    name, codec, pixel_format = min(choices, key=lambda each: _losses(source.storage, storage_of(each[2])))
    clip = stored_as(source, pixel_format, size)
    if max(clip.size) > (longest := _LONGEST_SIDE.get(codec.canonical_name, max(clip.size))):
        raise InputError(
            f"{name} holds at most {longest} pixels a side, and the result would be {size[0]}×{size[1]}"
        )
    return Encoder(codec.name, container, pixel_format, _options(codec.name, wanted, clip), clip)


def stored_as(source: Clip, pixel_format: str, size: tuple[int, int]) -> Clip:
    """Describe a result in that format, whose size is raised to what its chroma needs."""
    storage = storage_of(pixel_format)
    size = (size[0] + size[0] % storage.steps[1], size[1] + size[1] % storage.steps[0])
    return replace(source, size=size, storage=storage, tags=_tags(source, storage, pixel_format))


def _codec(name: str) -> Any:
    with suppress(ValueError):
        if (codec := av.Codec(_ENCODERS.get(name, name), "w")).type == "video":
            return codec
    raise InputError(
        f"there is no video encoder {name!r:.40}; try {', '.join(_ENCODERS)}, ffv1 or h264_nvenc"
    )


def _formats(codec: Any, container: str) -> list[str]:
    """x265 lists alpha that players do not show. That of VP8 and VP9 needs 4:2:0, and Matroska."""
    listed = [each.name for each in codec.video_formats or () if each.components]
    names = [each for each in listed or sorted(av.video.format.names) if not each.startswith(_NO_COLOUR)]
    if codec.name.startswith(("libvpx", "libx265")):
        with_alpha = ("yuva420p",) * (codec.name != "libx265" and container in ("matroska", "webm"))
        return [each for each in names if each in with_alpha or not storage_of(each).has_alpha]
    # Programs from before 2024 cannot read these in FFV1.
    return [each for each in names if codec.name != "ffv1" or each not in ("yuva422p12le", "yuva444p12le")]


def _losses(source: Storage, result: Storage) -> tuple[bool, ...]:
    return (
        source.has_alpha and not result.has_alpha,
        result.bits < min(source.bits, _DEEPEST),
        result.steps > source.steps and not source.is_grey,
    )


def _nearest(codec: Any, formats: list[str], source: Storage) -> str:
    best = source
    if codec.canonical_name not in _MASTERING:
        steps = (2, 2) if source.is_grey else source.steps
        best = Storage(min(source.bits, _DEEPEST), steps, has_alpha=source.has_alpha)

    def distance(name: str) -> tuple[int, ...]:
        its = storage_of(name)
        return (
            its.has_alpha != best.has_alpha,
            its.is_rgb != best.is_rgb,
            max(0, best.bits - its.bits),
            its.steps > best.steps,
            its.steps != best.steps,
            its.bits,
            name != its.name,
            -av.VideoFormat(name).bits_per_pixel,
        )

    return min(formats if codec.video_formats else [best.name], key=distance)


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
        return options | ({} if name.startswith(_MASTERING) else {"b": str(rate)}) | given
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
