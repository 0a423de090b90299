"""A preset folder as a whole."""

import hashlib
import json
from dataclasses import replace
from pathlib import Path

import numpy as np

from d4r.captures.presets import hipnet, weight_files
from d4r.captures.presets.weight_files import MATRICES, OFFSETS, TAGS, VECTORS
from d4r.errors import InputError, error_context
from d4r.formats import raw_weights
from d4r.formats.archive import Folder
from d4r.formats.package import MANIFEST, parse_json
from d4r.graph import WindowLayer
from d4r.model import Model
from d4r.networks.temporal import KINDS, L_INPUT, L_OUTPUT, LAYERS, Preset, plain_settings, preset_of

LDR = "ldr"
"""Only this file's existence counts."""
_HIPNET = "hipnet.bin"
_REQUIRED = (OFFSETS, MATRICES, VECTORS)


def is_preset_folder(path: Path) -> bool:
    return any((path / name).exists() for name in _REQUIRED)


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
        if plain_settings(op) != plain_settings(again):
            raise InputError(f"its layer {layer.name} has unusual shifts, which a preset folder cannot hold")


def write(model: Model) -> dict[str, bytes]:
    """The folder's files, by name."""
    preset = preset_of(model)
    _check_fits(preset)
    files = weight_files.write(preset) | {_HIPNET: hipnet.write(preset.layers, model.extras)}
    hashes = {name: hashlib.sha256(files[name]).hexdigest() for name in sorted(files)}
    manifest = {"format": TAGS[preset.letter], "preset": preset.letter, "files": hashes}
    files[MANIFEST] = json.dumps(manifest, indent=1).encode()
    return files if preset.hdr else files | {LDR: b"1\n"}


def _check_manifest(folder: Folder, tag: str) -> None:
    manifest = parse_json(folder.read(MANIFEST))
    if not isinstance(manifest, dict) or not isinstance(manifest.get("files"), dict):
        raise InputError(f"its {MANIFEST} has no `files`, so it is not a preset folder's")
    for name, expected in manifest["files"].items():
        if hashlib.sha256(folder.read(name)).hexdigest() != expected:
            raise InputError(f"{name!r:.80} fails its SHA-256 check; copy or export the model again")
    if (manifest.get("format"), manifest.get("preset")) != (tag, tag[3:4]):
        raise InputError(f"its {MANIFEST} states another format or preset than {OFFSETS}, which is {tag!r}")


def read(path: Path) -> Model:
    folder = Folder(path)
    files = {name: folder.read(name) for name in _REQUIRED}
    if (path / MANIFEST).exists():
        _check_manifest(folder, weight_files.read_tag(files[OFFSETS]))
    preset = weight_files.read(files, hdr=not (path / LDR).exists())
    extras: dict[str, bytes] = {}
    if (path / _HIPNET).exists():
        # Its layers are the ones to keep: they have the shifts, and their zeros have signs.
        content = folder.read(_HIPNET)
        with error_context(_HIPNET):
            layers, extras = hipnet.read(content)
        for layer, raw, packed in zip(LAYERS, layers, preset.layers, strict=True):
            if not all(np.array_equal(raw.arrays[name], each) for name, each in packed.arrays.items()):
                raise InputError(
                    f"{_HIPNET} holds other weights for layer {layer.name} than {MATRICES} and {VECTORS}; "
                    "export the model again"
                )
        preset = _in_phase(replace(preset, layers=layers))
    return replace(preset.model(path.resolve().name), extras=extras)
