"""The two parameter blocks that follow from preset K's input and output launches."""

import struct
from typing import Any, NamedTuple

import numpy as np

from d4r.captures.launch import CapturedLaunch
from d4r.errors import InputError

_TABLE_BYTES = 32768


class Parameter(NamedTuple):
    name: str
    form: str
    """The type, in the notation of `struct`."""
    content: bytes

    @property
    def value(self) -> Any:
        values = struct.unpack(f"<{self.form}", self.content)
        return values if len(values) > 1 else values[0]


def _copied(launch: CapturedLaunch, *places: tuple[str, int, str]) -> list[Parameter]:
    return [
        Parameter(name, form, launch.unpack(offset, f"{struct.calcsize(form)}s"))
        for name, offset, form in places
    ]


def _floats(name: str, *values: np.float32) -> Parameter:
    return Parameter(name, f"{len(values)}f", np.array(values, "<f4").tobytes())


def _word(name: str, value: int) -> Parameter:
    return Parameter(name, "I", struct.pack("<I", value))


def _number(launch: CapturedLaunch, offset: int, form: str = "f") -> np.float32:
    """Arithmetic on these is rounded to f32 at every step, as the blocks require."""
    return np.float32(launch.unpack(offset, form))


def _input_block(launch: CapturedLaunch) -> list[Parameter]:
    present, previous = (
        _number(launch, 144) * launch.exposure(name) for name in ("exposure", "previous_exposure")
    )
    return [
        *_copied(launch, ("render_over_output", 40, "2f"), ("jitter", 24, "2f")),
        *_copied(launch, ("motion_scale", 8, "2f"), ("motion_offset", 16, "2f")),
        *_copied(launch, ("history_texel", 120, "2f"), ("valid_history_texel", 136, "2f")),
        *_copied(launch, ("output_to_token", 128, "2f"), ("color_depth_motion_areas", 72, "12i")),
        *_copied(launch, ("token_grid_width", 64, "i")),
        _word("reset", launch.unpack(32, "B")),
        _floats("exposure", _number(launch, 156) * present or np.float32(1)),
        _floats("network_scale", _number(launch, 148) * launch.exposure("network_exposure") / present),
        _floats("exposure_ratio", present / previous),
        *_copied(launch, ("smallest_weight", 160, "f")),
    ]


def _output_block(launch: CapturedLaunch) -> list[Parameter]:
    if any(launch.unpack(89, "3B")):
        raise InputError(f"{launch.arguments_path}: bytes 89 to 91 are not 0, so it is an unknown form of K")
    table = launch.pointer(launch.offset("filter_table")).delta // _TABLE_BYTES
    if table >= 16:
        raise InputError(f"{launch.manifest_path}: it selects filter table {table}, and there are 16")
    present, previous = (
        _number(launch, 160) * launch.exposure(name) for name in ("exposure", "previous_exposure")
    )
    return [
        *_copied(launch, ("render_over_output", 40, "2f"), ("jitter_less_half", 16, "2f")),
        *_copied(launch, ("texel_scale", 56, "2f"), ("subpixel_scale", 48, "2f"), ("token_scale", 64, "2f")),
        *_copied(launch, ("motion_scale", 0, "2f"), ("motion_offset", 8, "2f")),
        *_copied(launch, ("output_texel", 144, "2f"), ("valid_output_texel", 152, "2f")),
        *_copied(launch, ("color_area", 208, "4i"), ("depth_motion_output_areas", 96, "12i")),
        *_copied(launch, ("token_grid", 80, "2i")),
        _word("reset_and_table", launch.unpack(32, "B") + 256 * table),
        _floats("exposure", _number(launch, 168) * present or np.float32(1)),
        _floats("exposure_ratio", present / previous),
        *_copied(
            launch, ("sharpness", 172, "f"), ("smallest_blend", 176, "f"), ("blend_threshold", 180, "f")
        ),
        _floats("table_scale", _number(launch, 188, "e")),
        _floats("confidence_slopes", _number(launch, 190, "e"), _number(launch, 192, "e")),
        _floats("blend_constants", _number(launch, 184, "e"), _number(launch, 186, "e")),
    ]


def parameter_block(launch: CapturedLaunch) -> list[Parameter]:
    """List the parameters in order: 128 gapless bytes for K's input, 188 for its output, and else none."""
    if launch.preset != "K" or launch.stage not in ("input", "output"):
        return []
    with np.errstate(all="ignore"):
        return _input_block(launch) if launch.stage == "input" else _output_block(launch)
