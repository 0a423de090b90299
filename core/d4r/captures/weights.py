"""The model in a capture, and the operations in its single launches."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from d4r.captures.capture import Capture
from d4r.captures.k_weights import read_k_model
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
    with error_context(launch.allocation_of("weights")):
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


def read_model(capture: Capture, frame: int = 0, *, ldr: bool = False) -> Model:
    """Read the model. M's and L's even frames take the shifts of `frame`. LDR launches give an LDR model."""
    if capture.preset() == "K":
        with capture.naming_preset():
            return read_k_model(capture, frame, ldr=ldr)
    capture.check_frame(frame)
    entry, expansion = (capture.pick(stage, frame, ldr=ldr) for stage in ("input", "expansion"))
    launches = [capture.pick(layer.name, frame, ldr=ldr) for layer in LAYERS]
    constants = M_CONSTANTS
    if entry.preset == "L":
        holders = (entry, entry, expansion, expansion, capture.pick("reconstruction", frame, ldr=ldr))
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
