"""The model in a capture, and the operations in its single launches."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from d4r.captures.capture import Capture
from d4r.captures.launch import CapturedLaunch
from d4r.errors import InputError, error_context
from d4r.formats import raw_weights
from d4r.graph import TokenExpand, TokenMerge, WindowLayer
from d4r.graph.ops import Floats
from d4r.model import Model
from d4r.networks.temporal import L_INPUT, L_OUTPUT, LAYERS, M_CONSTANTS, Constants, Preset

LAYER_KINDS = {layer.name: layer.kind for layer in LAYERS}


@contextmanager
def _weights(launch: CapturedLaunch) -> Iterator[bytes]:
    """Errors in the block name the allocation's file."""
    raw = launch.before("weights")
    with error_context(launch.allocation_path(launch.pointer(launch.offset("weights")).allocation)):
        yield raw


def launch_layer(launch: CapturedLaunch, kind: str) -> WindowLayer:
    """Read a window layer, with the shift that it was launched with."""
    shift_x, shift_y = launch["shift"]
    if not {shift_x, shift_y} <= {0, 2}:
        raise InputError(f"{launch.arguments_path}: its shift is {shift_x}, {shift_y}; each must be 0 or 2")
    with _weights(launch) as raw:
        return raw_weights.read_layer(raw, kind, shift_x, shift_y)


def launch_dither(launch: CapturedLaunch) -> Floats:
    with _weights(launch) as raw:
        return raw_weights.read_dither(raw)


def first_op(launch: CapturedLaunch) -> TokenMerge | WindowLayer:
    """Read the network's first operation from an input launch."""
    if launch.preset == "L":
        return launch_layer(launch, L_INPUT.kind)
    with _weights(launch) as raw:
        return raw_weights.read_merge(raw)


def last_op(launch: CapturedLaunch) -> TokenExpand | WindowLayer:
    """Read the network's last operation from an expansion launch."""
    if launch.preset == "L":
        return launch_layer(launch, L_OUTPUT.kind)
    with _weights(launch) as raw:
        return raw_weights.read_expand(raw)


def launch_constant(launch: CapturedLaunch, name: str) -> float:
    value: float = launch[name]
    if not 0 < value < 100:
        what = launch.describe(launch.offset(name))
        raise InputError(f"{launch.arguments_path}: {what} must lie between 0 and 100, not {value}")
    return value


def _pick(capture: Capture, stage: str, frame: int, ldr: bool) -> CapturedLaunch:
    """Launches of the other range serve where there are none of the one that is asked for."""
    launches = [launch for launch in capture.runnable() if launch.stage == stage]
    for launch in launches:
        launch.check_supported()
    for launch in [launch for launch in launches if launch.hdr != ldr] or launches:
        if launch.frame == frame:
            return launch
    raise InputError(
        f"{capture.path} has no {stage} launch of preset M or L in frame {frame}; "
        "a model needs every launch of a frame, so record more of them"
    )


def read_model(capture: Capture, frame: int = 0, *, ldr: bool = False) -> Model:
    """Read the model, whose even frames take the shifts of `frame`. Only LDR launches give an LDR model."""
    capture.runnable()  # Preset K is refused before anything else is.
    capture.check_frame(frame)
    entry, expansion = (_pick(capture, stage, frame, ldr) for stage in ("input", "expansion"))
    launches = [_pick(capture, layer.name, frame, ldr) for layer in LAYERS]
    constants = M_CONSTANTS
    if entry.preset == "L":
        holders = (entry, entry, expansion, expansion, _pick(capture, "reconstruction", frame, ldr))
        constants = Constants(*map(launch_constant, holders, Constants._fields))
    preset = Preset(
        hdr=entry.hdr and not ldr,
        dither=launch_dither(entry),
        constants=constants,
        first=first_op(entry),
        layers=[launch_layer(launch, layer.kind) for launch, layer in zip(launches, LAYERS, strict=True)],
        last=last_op(expansion),
    )
    allocations = [launch.before("weights") for launch in launches]
    return replace(preset.model(capture.name), extras=raw_weights.spare_bytes(allocations))
