"""The model in a capture of preset K, and the weights and tables in its single launches."""

from collections.abc import Sequence
from dataclasses import replace

from d4r.captures.capture import Capture
from d4r.captures.launch import CapturedLaunch
from d4r.captures.manifest import Pointer
from d4r.errors import InputError, error_context
from d4r.formats import raw_k_weights
from d4r.graph import WideLayer
from d4r.graph.ops import Floats
from d4r.graph.preset_k import TABLES
from d4r.model import Model
from d4r.networks.preset_k import TABLE_BYTES, PresetK, tables_of
from d4r.networks.preset_k_layers import K_LAYERS

K_KINDS = {kind.name: kind for kind in K_LAYERS}


def launch_k_layer(launch: CapturedLaunch) -> WideLayer:
    """Read a layer. It has its usual shifts, whichever it was launched with."""
    kind = K_KINDS[str(launch.stage)]
    raw = launch.before("weights", raw_k_weights.k_layout(kind).size)
    with error_context(launch.allocation_of("weights")):
        return raw_k_weights.read_layer(raw, kind)


def launch_tables(launch: CapturedLaunch) -> Floats:
    """Read all the tables in the allocation that an output launch takes one from."""
    path = launch.allocation_of("filter_table")
    if (size := path.stat().st_size) not in (TABLE_BYTES, TABLES * TABLE_BYTES):
        raise InputError(
            f"{path} has {size} bytes, and the {TABLES} filter tables take {TABLES * TABLE_BYTES}"
        )
    whole = Pointer(launch.pointer(launch.offset("filter_table")).allocation, 0)
    return tables_of(launch.read(whole, size, "the filter tables"))


def _allocation(launch: CapturedLaunch, launches: Sequence[CapturedLaunch]) -> bytes:
    """A layer's bytes end where the next layer's begin, or else with the allocation that they share."""
    address, size = launch["weights"], raw_k_weights.k_layout(K_KINDS[str(launch.stage)]).size
    held = launch.manifest.allocations[launch.pointer(launch.offset("weights")).allocation]
    later = [each for each in launches if each["weights"] > address and held.holds(each["weights"])]
    if not later:
        return launch.before("weights")
    following = min(later, key=lambda each: each["weights"])
    if (room := following["weights"] - address) < size:
        raise InputError(
            f"the weights of layer {launch.stage} take {size} bytes, "
            f"and those of {following.stage} begin after {room}"
        )
    return launch.before("weights", room)


def read_k_model(capture: Capture, frame: int, *, ldr: bool) -> Model:
    """Read the model. Its shifts are the same whichever frame is read, and the input kernel is not needed."""
    capture.check_frame(frame)
    launches = [capture.pick(kind.name, frame, ldr=ldr) for kind in K_LAYERS]
    output = capture.pick("output", frame, ldr=ldr)
    layers = [launch_k_layer(launch) for launch in launches]
    extras = raw_k_weights.leftovers([_allocation(launch, launches) for launch in launches], layers)
    preset = PresetK(hdr=output.hdr and not ldr, layers=layers, tables=launch_tables(output))
    return replace(preset.model(capture.name), extras=extras)
