"""The two parameter blocks that follow from preset K's input and output launches."""

import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from d4r.captures.launch import CapturedLaunch
from d4r.errors import InputError
from d4r.graph import Sizes
from d4r.graph.preset_k import TABLES
from d4r.networks.preset_k import TABLE_BYTES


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


def exposure_factors(launch: CapturedLaunch) -> tuple[np.float32, np.float32, np.float32]:
    """Return the colour's factor, the history's ratio, and the network's gain, which is 1 for the output."""
    is_input = launch.stage == "input"
    unit, scale = (_number(launch, offset) for offset in ((144, 156) if is_input else (160, 168)))
    needs_previous = not launch["reset"] or launch.offset("previous_exposure") in launch.dumps
    with np.errstate(all="ignore"):
        present = unit * launch.exposure("exposure")
        previous = unit * launch.exposure("previous_exposure") if needs_previous else present
        gain = _number(launch, 148) * launch.exposure("network_exposure") / present if is_input else 1
        return scale * present or np.float32(1), present / previous, np.float32(gain)


def table_index(launch: CapturedLaunch) -> int:
    """Return the number of an output launch's filter table, and refuse its unknown forms."""
    if any(launch.unpack(89, "3B")):
        raise InputError(f"{launch.arguments_path}: bytes 89 to 91 are not 0, so it is an unknown form of K")
    table = launch.pointer(launch.offset("filter_table")).delta // TABLE_BYTES
    if table >= TABLES:
        raise InputError(f"{launch.manifest_path}: it selects filter table {table}, and there are {TABLES}")
    return table


def unusual_constants(launch: CapturedLaunch, sizes: Sizes) -> Iterator[str]:
    """Name the arguments that d4r's stages hold fixed or derive from the sizes, where a launch has others."""
    steps = np.divide(sizes.input, sizes.output)
    constants: dict[str, tuple[int, str, Any]] = {"render_over_output": (40, "2f", steps)}
    if launch.stage == "input":
        constants["smallest_weight"] = (160, "f", 1e-4)
    else:
        constants |= {"smallest_blend": (176, "f", 0.02), "blend_threshold": (180, "f", 0.02)}
        constants |= {"blend_constants": (184, "2e", (0.04, 1.042)), "table_scale": (188, "e", 8)}
        constants["confidence_slopes"] = (190, "2e", -16 / steps)
    for name, (offset, form, usual) in constants.items():
        # Some are stored in f16, and the sign of the blend's first constant is not known.
        if not np.allclose(np.abs(found := launch.unpack(offset, form)), np.abs(usual), rtol=1e-3, atol=0):
            yield f"its {name} is {np.round(found, 6).tolist()}, and d4r uses {np.round(usual, 6).tolist()}"


def _input_block(launch: CapturedLaunch) -> list[Parameter]:
    exposure, ratio, gain = exposure_factors(launch)
    return [
        *_copied(launch, ("render_over_output", 40, "2f"), ("jitter", 24, "2f")),
        *_copied(launch, ("motion_scale", 8, "2f"), ("motion_offset", 16, "2f")),
        *_copied(launch, ("history_texel", 120, "2f"), ("valid_history_texel", 136, "2f")),
        *_copied(launch, ("output_to_token", 128, "2f"), ("color_depth_motion_areas", 72, "12i")),
        *_copied(launch, ("token_grid_width", 64, "i")),
        _word("reset", launch.unpack(32, "B")),
        _floats("exposure", exposure),
        _floats("network_scale", gain),
        _floats("exposure_ratio", ratio),
        *_copied(launch, ("smallest_weight", 160, "f")),
    ]


def _output_block(launch: CapturedLaunch) -> list[Parameter]:
    table, (exposure, ratio, _) = table_index(launch), exposure_factors(launch)
    return [
        *_copied(launch, ("render_over_output", 40, "2f"), ("jitter_less_half", 16, "2f")),
        *_copied(launch, ("texel_scale", 56, "2f"), ("subpixel_scale", 48, "2f"), ("token_scale", 64, "2f")),
        *_copied(launch, ("motion_scale", 0, "2f"), ("motion_offset", 8, "2f")),
        *_copied(launch, ("output_texel", 144, "2f"), ("valid_output_texel", 152, "2f")),
        *_copied(launch, ("color_area", 208, "4i"), ("depth_motion_output_areas", 96, "12i")),
        *_copied(launch, ("token_grid", 80, "2i")),
        _word("reset_and_table", launch.unpack(32, "B") + 256 * table),
        _floats("exposure", exposure),
        _floats("exposure_ratio", ratio),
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
