"""The buffer of a frame's own values: how the host fills it, and how kernels read it."""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from d4r_kernels.fields import Field, Site
from d4r_kernels.index import round_up
from d4r_shaders import Uniforms, Value, f32, i32, vector

Size = tuple[int, int]
Pair = tuple[float, float]

_BUFFER = Uniforms("frame")
_FIELDS = {
    **{"render": "2I", "output": "2I", "reconstruction": "2I", "number": "I", "reset": "I"},
    **dict.fromkeys(("jitter", "previous_jitter", "motion_scale", "motion_offset"), "2f"),
    **{"ratio": "2f", "inverse_ratio": "2f", "reconstruction_steps": "2i", "output_steps": "2i"},
    **{"reconstruction_rest": "2f", "depth_inverted": "I4x"},
    **{"given_motion_scale": "2f", "output_ratio": "2f", "inverse_reconstruction": "2f8x"},
    **{"render_step": "2f", "inverse_output": "2f", "given_exposure": "3f", "own_exposure": "f"},
    **{"pre_exposure": "f", "exposure_factor": "f", "sharpness": "f", "table": "I"},
}
_LAYOUT = struct.Struct("<" + "".join(_FIELDS.values()))


def frame_fields(names: Sequence[str]) -> list[tuple[str, int, str]]:
    """List each field's name, offset and `struct` format. Named values come last, each after a `$`."""
    formats = _FIELDS | {f"${name}": "f" for name in names}
    offsets = accumulate((struct.calcsize(f"<{each}") for each in formats.values()), initial=0)
    return [(name, offset, form) for (name, form), offset in zip(formats.items(), offsets, strict=False)]


def frame_bytes(values: int) -> int:
    return _LAYOUT.size + round_up(4 * values, 16)


def pack_frame(
    *,
    render: Size,
    output: Size,
    number: int,
    reset: bool,
    depth_inverted: bool,
    jitter: Pair,
    previous_jitter: Pair,
    motion_scale: Pair,
    motion_offset: Pair,
    values: Sequence[float],
    sharpness: float = 0.0,
    table: int = 0,
    given_exposure: Sequence[float] | None = None,
    own_exposure: float | None = None,
    pre_exposure: float = 1.0,
    exposure_factor: float = 1.0,
) -> bytes:
    """The keywords that have defaults are preset K's."""
    inverse = struct.unpack("2f", struct.pack("2f", 1 / output[0], 1 / output[1]))
    large = [3 * length // 2 for length in output]
    ratio = [each / length for each, length in zip(large, render, strict=True)]
    steps = [2 * length * each for size in (large, output) for length, each in zip(size, jitter, strict=True)]
    fixed = _LAYOUT.pack(
        *(*render, *output),
        *(*large, number % 8, reset),
        *(*jitter, *previous_jitter),
        *(motion_scale[0] * ratio[0], motion_scale[1] * ratio[1], *motion_offset),
        *(*ratio, 1 / ratio[0], 1 / ratio[1]),
        *map(math.floor, steps),
        *(steps[0] % 1, steps[1] % 1, depth_inverted),
        *(*motion_scale, output[0] / render[0], output[1] / render[1], 1 / large[0], 1 / large[1]),
        *(render[0] * inverse[0], render[1] * inverse[1], *inverse),
        *(*(given_exposure or (0, 0, 0)), 0 if own_exposure is None else own_exposure or 1),
        *(pre_exposure, exposure_factor, sharpness, table),
    )
    return (fixed + struct.pack(f"<{len(values)}f", *values)).ljust(frame_bytes(len(values)), b"\0")


def _read(name: str) -> Value:
    ((offset, form),) = [(offset, form) for own, offset, form in frame_fields(()) if own == name]
    count, kind = (int(form[0]), form[1]) if form[0].isdigit() else (1, form[0])
    words = [_BUFFER[at // 4][at % 4] for at in range(offset // 4, offset // 4 + count)]
    value = vector(*words) if count > 1 else words[0]
    return value if kind == "I" else value.bits_as(f32 if kind == "f" else i32)


def _field(name: str, doc: str | None = None) -> property:
    return property(lambda _: _read(name), doc=doc)


class _Frame:
    """Pairs are x, then y."""

    render = _field("render")
    output = _field("output")
    reconstruction = _field("reconstruction")
    number = _field("number", "It counts modulo 8.")
    has_history = property(lambda _: _read("reset").equals(0))
    jitter = _field("jitter")
    previous_jitter = _field("previous_jitter")
    motion_scale = _field("motion_scale", "It gives reconstruction pixels.")
    motion_offset = _field("motion_offset")
    ratio = _field("ratio", "It is reconstruction over render size.")
    inverse_ratio = _field("inverse_ratio")
    # Which texel a pixel falls into must not depend on a driver's rounding, so it is found in integers,
    # in steps of a texel over twice the size. The jitter is given in whole steps and the rest of one.
    reconstruction_steps = _field("reconstruction_steps")
    output_steps = _field("output_steps")
    reconstruction_rest = _field("reconstruction_rest")
    depth_inverted = property(lambda _: _read("depth_inverted").equals(1))
    given_motion_scale = _field("given_motion_scale", "It gives the motion's pixels.")
    output_ratio = _field("output_ratio", "It is output over render size.")
    inverse_reconstruction = _field("inverse_reconstruction")
    render_step = _field("render_step", "It is render over output size.")
    inverse_output = _field("inverse_output")
    # Preset K measures its exposure if the first two of these are 0.
    given_exposure = _field("given_exposure")
    own_exposure = _field("own_exposure")
    pre_exposure = _field("pre_exposure")
    exposure_factor = _field("exposure_factor")
    sharpness = _field("sharpness")
    table = _field("table")

    def value(self, place: int) -> Value:
        """Read one of the graph's named values."""
        return _BUFFER[_LAYOUT.size // 16 + place // 4][place % 4].bits_as(f32)

    def is_usable(self, position: Value) -> Value:
        """Say whether the history has a value at a position in reconstruction pixels."""
        (x, y), (width, height) = position, self.reconstruction.to(f32)
        usable: Value = self.has_history & (x >= 0.0) & (x <= width) & (y >= 0.0) & (y <= height)
        return usable


FRAME = _Frame()


@dataclass(frozen=True)
class Named(Field):
    """One of the frame's named values, at every site."""

    place: int

    def _compute(self, site: Site) -> Value:
        return FRAME.value(self.place)
