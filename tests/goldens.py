"""The golden data of presets M and L, as cases that any backend can run. All arrays are decoded float32.

LAYERS, STEPPED_LAYERS, PRODUCTS and STAGES list the arguments of the loaders, and need no data.
"""

from dataclasses import dataclass, replace
from functools import cache
from itertools import product

import ml_dtypes
import numpy as np

from d4r.formats.raw_weights import read_expand, read_layer, read_merge
from d4r.graph import (
    Downsample,
    Exposure,
    FrameValues,
    Graph,
    Heads,
    Input,
    InputFeatures,
    Node,
    Op,
    Reconstruct,
    Sizes,
)
from d4r.graph.shapes import CODE_LIMITS
from d4r.graph.temporal import IMAGES
from d4r.networks.temporal import Constants

_COMMON_KINDS = ("enc1", "enc2", "tube", "dec2", "dec1")
LAYERS = [
    *product(_COMMON_KINDS, (0, 2), (0, 2)),
    *product(["enc0l"], (0, 2), [2]),
    *product(["dec0l"], (0, 2), [0]),
]
"""Kind, shift_x, shift_y."""
STEPPED_LAYERS = [(kind, shift, shift) for kind in _COMMON_KINDS for shift in (0, 2)]
PRODUCTS = ["enc0m", "dec0m"]
STAGES = [
    (preset, light, number, stage)
    for preset, light, number in product("ML", ("hdr", "ldr"), (0, 1))
    for stage in ("exposure", "features", "heads", "reconstruction", "downsample")
    if light == "hdr" or stage != "exposure"
]
"""Preset, range, frame number, stage. Frame 0 is a reset."""

_STORED_AS = {"near": "A", "far": "B", "own": "C", "feature": "F", "history": "hist", "values": "v"}
_RESULT_ROLES = {
    "exposure": ("exposure",),
    "features": ("features", "near", "far", "own"),
    "heads": ("feature", "gates", "mix", "shape"),
    "reconstruction": ("packed", "history", "half"),
    "downsample": ("output",),
}


@dataclass(frozen=True)
class Case:
    """`graph` is the inputs and one node. Arrays go by its tensors' names, and are in the op's order."""

    graph: Graph
    inputs: dict[str, np.ndarray]
    frame: FrameValues
    expected: dict[str, np.ndarray]

    @property
    def op(self) -> Op:
        return self.graph.nodes[-1].op

    def known(self, name, result):
        """A result without what the goldens lack: enc0l's padding, and dec0m's last three channels."""
        return result[tuple(map(slice, self.expected[name].shape))]


def _case(name, op, inputs, frame, expected):
    """`inputs` gives each name's Input op and array."""
    nodes = [Node(each, source) for each, (source, _) in inputs.items()]
    graph = Graph([*nodes, Node(name, op, tuple(inputs))])
    arrays = {each: array for each, (_, array) in inputs.items()}
    return Case(graph, arrays, frame, dict(zip(graph.results[name], expected, strict=True)))


@cache
def arrays(shared, name):
    """One file's arrays, as they are stored."""
    with np.load(shared / "golden" / "swin" / f"{name}.npz") as file:
        return dict(file)


def tokens(stored):
    """From FP8 codes, or from f16."""
    return (stored.view(ml_dtypes.float8_e4m3fn) if stored.dtype == np.uint8 else stored).astype(np.float32)


def _token_input(stored, grid):
    return Input(stored.shape[2], grid, "fp8"), tokens(stored)


_TOKEN_FRAME = FrameValues(Sizes((24, 16), (24, 16)))


def layer_case(shared, kind, shift_x, shift_y, *, exact=False):
    """On an even frame. With `exact`, the results of stepped arithmetic."""
    data = arrays(shared, kind)
    op = read_layer(data["raw"].tobytes(), kind, shift_x, shift_y)
    if op.embed is not None:
        # Only the padded grid comes with a border. No window that touches 24×16 reaches the added zeros.
        inputs = {"features": _token_input(np.pad(data["features"], ((0, 16), (0, 8), (0, 0))), "padded+2")}
    elif op.expand is not None:
        inputs = {
            "coarse": _token_input(data["input"], "render/2"),
            "skip": _token_input(data["skip"], "render"),
        }
    else:
        inputs = {"tokens": _token_input(data["input"], "render")}
    results = ["out" if op.storage == "fp8" else "out_f16", *([] if op.merge is None else ["merged"])]
    expected = [tokens(data[f"{'k32_' * exact}{name}_{shift_x}{shift_y}"]) for name in results]
    return _case(kind, op, inputs, _TOKEN_FRAME, expected)


def product_case(shared, name):
    data = arrays(shared, name)
    read, source, grid, result = {
        "enc0m": (read_merge, "features", "render", "k32_tokens"),
        "dec0m": (read_expand, "input", "render/2", "k32_values"),
    }[name]
    inputs = {"tokens": _token_input(data[source], grid)}
    return _case(name, read(data["raw"].tobytes()), inputs, _TOKEN_FRAME, [tokens(data[result])])


def _stage_op(data, preset, hdr, stage):
    constants = Constants(*data["constants"].tolist())
    return {
        "exposure": Exposure(),
        "features": InputFeatures(
            hdr=hdr,
            dither=data["dither"].astype(np.float32),
            change_scale=constants.change_scale,
            change_gain=constants.change_gain,
            border=2 if preset == "L" else 0,
        ),
        "heads": Heads(
            preset=preset,
            sharpness_limit=constants.sharpness_limit,
            correlation_gain=constants.correlation_gain,
        ),
        "reconstruction": Reconstruct(preset=preset, hdr=hdr, gate_gain=constants.gate_gain),
        "downsample": Downsample(hdr=hdr),
    }[stage]


def _stage_image(data, preset, number, role):
    if role.startswith("previous_"):
        first = _stage_image(data, preset, 0, role.removeprefix("previous_"))
        return first if number else np.zeros_like(first)
    stored = data[f"f{number}_{_STORED_AS.get(role, role)}"]
    if role == "features":
        return tokens(stored if preset == "L" else stored[2:-2, 2:-2])
    if role == "packed":
        stored = np.stack([stored & 2047, stored >> 11 & 2047, stored >> 22], axis=-1)
    if stored.dtype.kind in "iu":
        stored = stored / CODE_LIMITS[IMAGES[role].storage][: stored.shape[2]]
    return np.atleast_3d(stored).astype(np.float32)


def _stage_input(data, preset, number, role):
    image = _stage_image(data, preset, number, role)
    if role == "values":
        return Input(image.shape[2], "render", "fp8" if preset == "M" else "f16"), image
    return Input.like(IMAGES[role.removeprefix("previous_")]), image


def stage_case(shared, preset, light, number, stage):
    """State is a plain input here, under its role's name."""
    data = arrays(shared, f"stages-{preset.lower()}-{light}")

    def pair(name):
        return tuple(data[name].tolist())

    frame = FrameValues(
        Sizes(pair("render_size"), pair("output_size")),
        jitter=pair(f"f{number}_jitter"),
        motion_scale=pair("motion_scale"),
        motion_offset=pair("motion_offset"),
        depth_inverted=not data["depth_inverted"],  # These files were made with A and B exchanged.
    )
    if number:
        frame = replace(frame, number=number, reset=False, previous_jitter=pair("f0_jitter"))
    op = _stage_op(data, preset, light == "hdr", stage)
    inputs = {role: _stage_input(data, preset, number, role) for role in op.roles}
    expected = [_stage_image(data, preset, number, role) for role in _RESULT_ROLES[stage]]
    return _case(stage, op, inputs, frame, expected)
