"""Tells a folder or a model of preset K from one of M or L, which have other files."""

from contextlib import suppress
from pathlib import Path

from d4r.captures.presets import folder, k_folder
from d4r.captures.presets.hipnet import HIPNET
from d4r.captures.presets.k_weight_files import WEIGHTS
from d4r.captures.presets.weight_files import MATRICES, OFFSETS, VECTORS
from d4r.errors import InputError, error_context
from d4r.formats.archive import Folder
from d4r.formats.package import MANIFEST, parse_json
from d4r.graph.preset_k import is_preset_k
from d4r.model import Model

OPTIONAL = (folder.LDR, HIPNET)
"""One of these that is left from an earlier export would be taken for a part of the model."""


def _start(path: Path) -> bytes:
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(4)


def _stated_format(path: Path) -> object:
    with suppress(InputError):
        if isinstance(manifest := parse_json(Folder(path).read(MANIFEST)), dict):
            return manifest.get("format")
    return None


def _is_k_folder(path: Path) -> bool:
    """K's tag in offsets.bin decides. Without it the other files do, so that damage is told as K's."""
    if (tag := _start(path / OFFSETS)) in (b"D4RK", b"D4RM", b"D4RL"):
        return tag == b"D4RK" or (not _has(path, MATRICES, VECTORS) and _has(path, WEIGHTS, k_folder.LUT))
    if _has(path, MATRICES, VECTORS) or (stated := _stated_format(path)) == "d4r":
        return False
    return stated == k_folder.FORMAT or _has(path, WEIGHTS, k_folder.LUT) or _start(path / HIPNET) == b"D4RK"


def _has(path: Path, *names: str) -> bool:
    return any((path / name).exists() for name in names)


def is_preset_folder(path: Path) -> bool:
    return _has(path, OFFSETS, MATRICES, VECTORS) or _is_k_folder(path)


def read(path: Path) -> Model:
    if not _is_k_folder(path):
        return folder.read(path)
    with error_context("preset K"):
        return k_folder.read(path)


def write(model: Model, *, explicit_gains: bool = False) -> dict[str, bytes]:
    """Return the folder's files, by name. K's gains are folded into its matrices unless `explicit_gains`."""
    if not model.is_temporal:
        raise InputError("it is not a temporal upscaler")
    if is_preset_k(model.graph):
        return k_folder.write(model, explicit_gains=explicit_gains)
    if explicit_gains:
        raise InputError("--explicit-gains is for preset K; the gains of M and L are never folded")
    return folder.write(model)
