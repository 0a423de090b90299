"""A folder of preset M or L as a whole."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np

from d4r.captures.kernels import layer_kernel
from d4r.captures.presets import weight_files
from d4r.captures.presets.hipnet import HIPNET, Hipnet, Payload, Slot
from d4r.captures.presets.weight_files import MATRICES, OFFSETS, TAGS, VECTORS
from d4r.errors import InputError, error_context
from d4r.formats import raw_weights
from d4r.formats.archive import Folder, read_checked, sha256_of
from d4r.formats.package import MANIFEST, parse_json
from d4r.graph import WindowLayer
from d4r.model import Model
from d4r.networks.temporal import KINDS, L_INPUT, L_OUTPUT, LAYERS, Preset, preset_of

LDR = "ldr"
"""Only this file's existence counts."""
_REQUIRED = (OFFSETS, MATRICES, VECTORS)
_DIVISORS = {"enc1": 1, "enc2": 2, "tube": 4, "dec2": 2, "dec1": 1}
_HIPNET = Hipnet(
    "D4RMHIP1", [Slot(each.name, layer_kernel(each.kind), _DIVISORS[each.kind]) for each in LAYERS]
)


def _in_phase(preset: Preset) -> Preset:
    """The folder holds no shifts for L's outer layers. They are the usual ones, in enc1's phase."""
    if not (isinstance(preset.first, WindowLayer) and isinstance(preset.last, WindowLayer)):
        return preset
    flip = preset.layers[0].shift_x ^ LAYERS[0].shift
    first = replace(preset.first, shift_x=L_INPUT.shift ^ flip, shift_y=L_INPUT.shift)
    last = replace(preset.last, shift_x=L_OUTPUT.shift ^ flip, shift_y=L_OUTPUT.shift)
    return replace(preset, first=first, last=last)


def _check_fits(preset: Preset) -> None:
    ops, loaded = (preset.first, *preset.layers, preset.last), _in_phase(preset)
    products = {L_INPUT: raw_weights.merge_layout(), L_OUTPUT: raw_weights.expand_layout()}
    for layer, op, again in zip(
        (L_INPUT, *LAYERS, L_OUTPUT), ops, (loaded.first, *loaded.layers, loaded.last), strict=True
    ):
        is_product = preset.letter == "M" and layer in products
        layout = products[layer] if is_product else raw_weights.layer_layout(layer.kind)
        shapes = {name: each.shape for name, each in layout.positions.items()}
        if {name: each.shape for name, each in op.arrays.items()} != shapes or (
            isinstance(op, WindowLayer) and op.storage != KINDS[layer.kind].storage
        ):
            raise InputError(f"its layer {layer.name} does not have the shape that preset folders hold")
        if op.settings != again.settings:
            raise InputError(f"its layer {layer.name} has unusual shifts, which a preset folder cannot hold")


def write(model: Model) -> dict[str, bytes]:
    """The folder's files, by name."""
    preset = preset_of(model)
    _check_fits(preset)
    payloads = [
        Payload(
            (op.shift_x, op.shift_y),
            raw_weights.write_weights(op.arrays, raw_weights.layer_layout(layer.kind))
            + model.extras.get(raw_weights.spare_name(layer.name), b""),
        )
        for layer, op in zip(LAYERS, preset.layers, strict=True)
    ]
    files = weight_files.write(preset) | {HIPNET: _HIPNET.write(payloads)}
    manifest = {
        "format": TAGS[preset.letter],
        "preset": preset.letter,
        "files": dict(sorted(sha256_of(files).items())),
    }
    files[MANIFEST] = json.dumps(manifest, indent=1).encode()
    return files if preset.hdr else files | {LDR: b"1\n"}


def _check_manifest(folder: Folder, tag: str) -> None:
    manifest = parse_json(folder.read(MANIFEST))
    if not isinstance(manifest, dict) or not isinstance(manifest.get("files"), dict):
        raise InputError(f"its {MANIFEST} has no `files`, so it is not a preset folder's")
    for name, expected in manifest["files"].items():
        read_checked(folder, name, expected)
    if (manifest.get("format"), manifest.get("preset")) != (tag, tag[3:4]):
        raise InputError(f"its {MANIFEST} states another format or preset than {OFFSETS}, which is {tag!r}")


def _read_hipnet(content: bytes) -> tuple[list[WindowLayer], dict[str, bytes]]:
    """Return the layers, and their spare bytes."""
    payloads, layers = _HIPNET.read(content), []
    for layer, ((shift_x, shift_y), raw) in zip(LAYERS, payloads, strict=True):
        if not {shift_x, shift_y} <= {0, 2}:
            raise InputError(f"layer {layer.name} has the shift {shift_x}, {shift_y}; each must be 0 or 2")
        layers.append(raw_weights.read_layer(raw, layer.kind, shift_x, shift_y))
    return layers, raw_weights.spare_bytes([each.raw for each in payloads])


def read(path: Path) -> Model:
    folder = Folder(path)
    files = {name: folder.read(name) for name in _REQUIRED}
    if (path / MANIFEST).exists():
        _check_manifest(folder, weight_files.read_tag(files[OFFSETS]))
    preset = weight_files.read(files, hdr=not (path / LDR).exists())
    extras: dict[str, bytes] = {}
    if (path / HIPNET).exists():
        # Its layers are the ones to keep: they have the shifts, and their zeros have signs.
        content = folder.read(HIPNET)
        with error_context(HIPNET):
            layers, extras = _read_hipnet(content)
        for layer, raw, packed in zip(LAYERS, layers, preset.layers, strict=True):
            if not all(np.array_equal(raw.arrays[name], each) for name, each in packed.arrays.items()):
                raise InputError(
                    f"{HIPNET} holds other weights for layer {layer.name} than {MATRICES} and {VECTORS}; "
                    "export the model again"
                )
        preset = _in_phase(replace(preset, layers=layers))
    return replace(preset.model(path.resolve().name), extras=extras)
