"""What a kernel's name says about it, and where its arguments lie."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from d4r.networks.preset_k_layers import K_LAYERS, KLayer
from d4r.networks.temporal import KINDS, LAYERS

HANDLE = "Q"
"""A pointer, texture or surface."""

Arguments = Mapping[str, tuple[int, str]]
"""Each name maps to a byte offset and a type in the notation of `struct`. Pairs are x, then y."""

STAGES = ("input", *(layer.name for layer in LAYERS), "expansion", "reconstruction", "downsample")
"""The launches of one frame of M or L."""
K_STAGES = ("input", *(kind.name for kind in K_LAYERS), "output")


def _handles(**offsets: int) -> dict[str, tuple[int, str]]:
    return {name: (offset, HANDLE) for name, offset in offsets.items()}


def _areas(**offsets: int) -> dict[str, tuple[int, str]]:
    """An image's area is its origin and then its extent, which is its size less 1."""
    parts = (("origin", 0), ("extent", 8))
    return {
        f"{name}_{part}": (offset + step, "2i") for name, offset in offsets.items() for part, step in parts
    }


# Images are named by their roles in d4r.graph.temporal and d4r.graph.preset_k.
_BLOCK = _handles(weights=0) | {"shift": (8, "2i"), "grid": (16, "2i")}
_LAYER = _BLOCK | _handles(tokens=24, skip=32, output=40, merged=48)
_INPUT = {
    **_BLOCK,
    **_handles(output=40, merged=48, color=80, motion=96, exposure=112, previous_exposure=120),
    **_handles(previous_near=128, depth=136, previous_half=152, previous_feature=160),
    **_handles(near=280, far=288, own=296),
    "render_size": (56, "2i"),
    "color_origin": (88, "2i"),
    "depth_origin": (144, "2i"),
    "jitter": (168, "2f"),
    "previous_jitter": (176, "2f"),
    "motion_scale": (200, "2f"),  # This converts texels to reconstruction pixels.
    "motion_offset": (208, "2f"),
    "depth_inverted": (216, "?"),
    "reconstruction_size": (248, "2i"),
    "change_scale": (268, "f"),
    "change_gain": (272, "f"),
    "dither_page": (312, "i"),
    "reset": (316, "?"),
}
_EXPANSION_L = {
    **_BLOCK,
    **_handles(tokens=24, skip=32, feature=128, gates=136, mix=144, shape=152),
    "sharpness_limit": (160, "f"),
    "correlation_gain": (164, "f"),
}
_EXPANSION_M = {
    **{name: place for name, place in _EXPANSION_L.items() if name not in ("shift", "skip")},
    **_handles(near=56, previous_feature=64),
    "jitter": (72, "2f"),
    "previous_jitter": (80, "2f"),
    "reconstruction_size": (96, "2i"),
    "render_size": (112, "2i"),
    "reset": (120, "?"),
}
_RECONSTRUCTION = {
    **_handles(color=0, exposure=16, previous_exposure=24, gates=32, mix=40, shape=48, previous_history=56),
    **_handles(near=64, far=72, own=80, history=96, packed=104, half=112),
    "color_origin": (8, "2i"),
    "gate_gain": (120, "f"),
    "jitter": (132, "2f"),
    "reconstruction_size": (140, "2i"),
    "render_size": (148, "2i"),
    "reset": (168, "?"),
}
_DOWNSAMPLE = {
    **_handles(packed=24, output=32, exposure=48, color=56),
    "reconstruction_size": (0, "2i"),
    "output_size": (8, "2i"),
    "output_origin": (40, "2i"),
    "color_origin": (64, "2i"),
    "render_size": (72, "2i"),
    "jitter": (88, "2f"),
}
_K_INPUT = {
    **_handles(color=168, previous_history=176, motion=184, depth=192, exposure=200, previous_exposure=208),
    **_handles(network_exposure=216, previous_feature=224, tokens=240),
    "motion_scale": (8, "2f"),  # This converts texels to output pixels.
    "motion_offset": (16, "2f"),
    "jitter": (24, "2f"),
    "reset": (32, "?"),
    "grid_width": (64, "i"),
    **_areas(color=72, depth=88, motion=104),
    "inverse_output_size": (136, "2f"),
}
_K_LAYER = {"grid": (0, "2i"), "shift": (56, "2i")} | _handles(tokens=8, weights=64)
_K_ENCODER = _K_LAYER | _handles(merged=24, output=32)
_K_DECODER = _K_LAYER | _handles(skip=16, output=24)
_K_OUTPUT = {
    **_handles(color=200, previous_history=224, previous_lumas=232, motion=240, depth=248, exposure=256),
    **_handles(previous_exposure=264, values=272, filter_table=280),
    **_handles(history=288, lumas=296, feature=304, output=312),
    "motion_scale": (0, "2f"),
    "motion_offset": (8, "2f"),
    "jitter_less_half": (16, "2f"),
    "reset": (32, "?"),
    "grid": (80, "2i"),
    **_areas(color=208, depth=96, motion=112),
    "output_origin": (128, "2i"),
    "output_size": (136, "2i"),
    "sharpness": (172, "f"),
}


class Role(NamedTuple):
    """A kernel's part in a frame. Kernels of the same role take turns."""

    stages: tuple[str, ...]
    """The role has one stage for each of its launches in a frame."""
    preset: str | None = None
    """This is None where M and L share the kernel."""
    hdr: bool | None = None
    """This is None where one kernel serves both ranges."""
    motion_at_output_size: bool = False
    depth_inverted: bool = True
    """Only K's kernels have this in their names."""


def layer_kernel(kind: str) -> str:
    return f"rrlite_{'enc3_tube' if kind == 'tube' else kind}_4x4"


def k_layer_kernel(kind: KLayer) -> str:
    return f"dltss_pwin_{kind.name}_layer"


_VARIANT = "_(?P<motion>mvlo|mvhi)_(?P<range>hdr|ldr)"
_K_VARIANT = "(?:_depth(?P<depth>[a-z]+))?" + _VARIANT + r"_\w+"
_KERNELS: list[tuple[str, tuple[str, ...], str | None, Arguments]] = [
    (f"rrlite_enc0_4x4{_VARIANT}_folded", ("input",), "M", _INPUT),
    (f"rrlite_enc0_4x4{_VARIANT}", ("input",), "L", _INPUT),
    *(
        (layer_kernel(kind), stages, None, _LAYER)
        for kind in KINDS
        if (stages := tuple(layer.name for layer in LAYERS if layer.kind == kind))
    ),
    ("rrlite_dec0_4x4_folded", ("expansion",), "M", _EXPANSION_M),
    ("rrlite_dec0_4x4", ("expansion",), "L", _EXPANSION_L),
    (f"rrlite_post_3_[12]{_VARIANT}_folded", ("reconstruction",), "M", _RECONSTRUCTION),
    (f"rrlite_post_3_[12]{_VARIANT}", ("reconstruction",), "L", _RECONSTRUCTION),
    ("rrlite_downsample_kernel_static_(?P<range>hdr|ldr)", ("downsample",), None, _DOWNSAMPLE),
    (f"hiluma_engine_input{_K_VARIANT}", ("input",), "K", _K_INPUT),
    *(
        (k_layer_kernel(kind), (kind.name,), "K", _K_ENCODER if kind.merged else _K_DECODER)
        for kind in K_LAYERS
    ),
    (f"hiluma_engine_output{_K_VARIANT}", ("output",), "K", _K_OUTPUT),
]


def recognise(kernel: str) -> tuple[Role | None, Arguments]:
    for pattern, stages, preset, arguments in _KERNELS:
        if match := re.fullmatch(pattern, kernel):
            parts = match.groupdict()
            hdr = parts["range"] == "hdr" if "range" in parts else None
            is_inverted = parts.get("depth") in (None, "inv")
            return Role(stages, preset, hdr, parts.get("motion") == "mvhi", is_inverted), arguments
    return None, {}
