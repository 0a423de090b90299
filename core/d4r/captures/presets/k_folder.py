"""A folder of preset K as a whole."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from d4r.captures.kernels import k_layer_kernel
from d4r.captures.presets import k_weight_files
from d4r.captures.presets.hipnet import HIPNET, Hipnet, Payload, Slot
from d4r.captures.presets.k_weight_files import WEIGHTS
from d4r.captures.presets.weight_files import OFFSETS
from d4r.errors import InputError, error_context
from d4r.formats import raw_k_weights
from d4r.formats.archive import Folder, read_checked, sha256_of
from d4r.formats.package import MANIFEST, parse_json
from d4r.formats.raw_k_weights import folded, have_same_weights
from d4r.graph import WideLayer
from d4r.graph.wide_layer import SHIFT_CYCLE
from d4r.model import Model
from d4r.networks.preset_k import PresetK, preset_k_of, tables_of
from d4r.networks.preset_k_layers import K_LAYERS

FORMAT, LUT = "d4r-k", "lut.bin"

_FOLDED, _EXPLICIT = "folded-gains", "explicit-f16-gains"
_NAMES = [kind.name for kind in K_LAYERS]
_HIPNET = Hipnet("D4RKHIP1", [Slot(kind.name, k_layer_kernel(kind), 2**kind.level) for kind in K_LAYERS])


def _check_fits(layers: Sequence[WideLayer]) -> None:
    for kind, op in zip(K_LAYERS, layers, strict=True):
        shapes = {name: each.shape for name, each in raw_k_weights.k_layout(kind).positions.items()}
        if {name: each.shape for name, each in op.arrays.items()} != shapes or op.is_scored != kind.is_scored:
            raise InputError(f"its layer {kind.name} does not have the shape that preset folders hold")
        if op.shifts != kind.shifts:
            raise InputError(f"its layer {kind.name} has unusual shifts, which a preset folder cannot hold")


def _with_folded_gains(layers: Sequence[WideLayer]) -> list[WideLayer]:
    results = [folded(op) for op in layers]
    for kind, op in zip(K_LAYERS, results, strict=True):
        if not all(np.isfinite(each).all() for each in op.arrays.values()):
            raise InputError(f"folding the gains of layer {kind.name} overflows f16; pass --explicit-gains")
    return results


def write(model: Model, *, explicit_gains: bool) -> dict[str, bytes]:
    preset = preset_k_of(model)
    _check_fits(preset.layers)
    payloads = [
        Payload(op.shift(0), raw)
        for kind, op in zip(K_LAYERS, preset.layers, strict=True)
        if (raw := raw_k_weights.write_layer(op, kind, model.extras))
    ]
    is_whole = len(payloads) == len(K_LAYERS)
    if not explicit_gains:
        layers = _with_folded_gains(preset.layers)
    elif is_whole:
        layers = [
            raw_k_weights.read_layer(each.raw, kind) for each, kind in zip(payloads, K_LAYERS, strict=True)
        ]
    else:
        raise InputError(
            f"its gains are folded, and it came without the {HIPNET} that could undo that; "
            "leave out --explicit-gains"
        )
    files = k_weight_files.write(layers) | {LUT: preset.lut}
    if is_whole:
        files[HIPNET] = _HIPNET.write(payloads)
    manifest = {
        "format": FORMAT,
        "version": 2,
        "layers": _NAMES,
        "variant": "hdr" if preset.hdr else "ldr",
        "numerics": _EXPLICIT if explicit_gains else _FOLDED,
        "sha256": dict(sorted(sha256_of(files).items())),
    }
    return files | {MANIFEST: (json.dumps(manifest, indent=2) + "\n").encode()}


def _read_manifest(path: Path) -> Mapping[str, Any]:
    """Check the manifest and its hashes. A listed file that a model does not need may have been removed."""
    folder = Folder(path)
    manifest = parse_json(folder.read(MANIFEST))
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise InputError(f"its {MANIFEST} does not state the format {FORMAT!r}")
    allowed: dict[str, list[Any]] = {"version": [1, 2], "layers": [_NAMES]}
    for key, values in (allowed | {"variant": ["hdr", "ldr"], "numerics": [_FOLDED, _EXPLICIT]}).items():
        if key in manifest and manifest[key] not in values:
            choices = " or ".join(map(repr, values))
            raise InputError(f"`{key}` in its {MANIFEST} is {manifest[key]!r:.100}, and must be {choices}")
    if not isinstance(hashes := manifest.get("sha256"), dict):
        raise InputError(f"its {MANIFEST} has no `sha256` with the files' hashes")
    for name, expected in hashes.items():
        # Files in hip/ are listed without their folder. Unlike Path's, this test takes any name.
        present = [each for each in (name, f"hip/{name}") if os.path.isfile(path / each)]  # noqa: PTH113
        if present:
            read_checked(folder, present[0], expected)
    return manifest


def _read_hipnet(content: bytes) -> tuple[list[bytes], list[WideLayer]]:
    payloads, layers = _HIPNET.read(content), []
    for kind, (shift, raw) in zip(K_LAYERS, payloads, strict=True):
        with error_context(f"layer {kind.name}"):
            layers.append(raw_k_weights.read_layer(raw, kind))
            if shift not in map(layers[-1].shift, range(SHIFT_CYCLE)):
                raise InputError(f"it has the shift {shift[0]}, {shift[1]}, which none of its frames has")
    return [each.raw for each in payloads], layers


def _agreeing(packed: Sequence[WideLayer], raw: Sequence[WideLayer], stated: str | None) -> list[WideLayer]:
    """Return the layers that both files hold. Together they tell whether the gains are folded."""
    forms = {_FOLDED: [folded(op) for op in raw], _EXPLICIT: list(raw)}
    differing = {
        numerics: [
            name for name, *pair in zip(_NAMES, packed, ops, strict=True) if not have_same_weights(*pair)
        ]
        for numerics, ops in forms.items()
    }
    found = min(forms, key=lambda numerics: (len(differing[numerics]), numerics != (stated or _FOLDED)))
    if differing[found]:
        raise InputError(
            f"{HIPNET} holds other weights for layer {differing[found][0]} than {WEIGHTS}; "
            "export the model again"
        )
    if stated not in (None, found):
        raise InputError(f"its {MANIFEST} states {stated}, and {HIPNET} shows that {WEIGHTS} has {found}")
    return forms[found]


def read(path: Path) -> Model:
    folder = Folder(path)
    weights, offsets, lut = (folder.read(name) for name in (WEIGHTS, OFFSETS, LUT))
    manifest = _read_manifest(path) if (path / MANIFEST).exists() else {}
    layers = k_weight_files.read(weights, offsets, is_folded=manifest.get("numerics") != _EXPLICIT)
    with error_context(LUT):
        tables = tables_of(lut)
    extras: dict[str, bytes] = {}
    if (path / HIPNET).exists():
        content = folder.read(HIPNET)
        with error_context(HIPNET):
            allocations, raw = _read_hipnet(content)
        layers = _agreeing(layers, raw, manifest.get("numerics"))
        extras = raw_k_weights.leftovers(allocations, layers)
    preset = PresetK(hdr=manifest.get("variant") != "ldr", layers=layers, tables=tables)
    return replace(preset.model(path.resolve().name), extras=extras)
