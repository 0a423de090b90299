"""`.d4r` packages: a zip or a folder with `model.json` and `weights.safetensors`. See docs/packages.md."""

import json
import math
import zipfile
from dataclasses import fields
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from d4r.errors import InputError
from d4r.files import replacing
from d4r.formats import safetensors
from d4r.formats.archive import Archive, read_checked, sha256_of
from d4r.formats.migration import from_format_1
from d4r.graph import OPS, Canvas, Graph, Length, Node, Resize, WideLayer
from d4r.graph.fitting import size_rules
from d4r.graph.ops import Floats, PictureOp
from d4r.model import KERNELS, Model

MANIFEST = "model.json"
FORMAT_VERSION = 2
_EXTRAS = "extras/"
_WEIGHTS = "weights.safetensors"
_LENGTH_TERMS = ("times", "plus", "over", "multiple", "minimum")
_MAX_MANIFEST_BYTES = 32 << 20


def write(model: Model, path: Path) -> None:
    """The same model always gives the same bytes."""
    weights: dict[str, Floats] = {}
    graph = [_describe_node(node, weights) for node in model.graph.nodes]
    files = {
        _WEIGHTS: safetensors.write({name: _narrowed(array) for name, array in weights.items()}),
        **{_EXTRAS + name: content for name, content in model.extras.items()},
        **model.kernels,
    }
    manifest = {
        "format": "d4r",
        "version": FORMAT_VERSION,
        "name": model.name,
        "architecture": model.architecture,
        "licence": model.licence,
        "scale": model.scale,
        "reach": model.reach,
        "size": size_rules(model.graph)._asdict(),
        "precision": {"safe": model.safe_precision, "f16_psnr": model.f16_psnr},
        "files": sha256_of(files),
        "graph": graph,
    }
    files = {MANIFEST: json.dumps(manifest, indent=1).encode(), **files}
    with replacing(path) as temporary, zipfile.ZipFile(temporary, "w") as archive:
        for name, content in files.items():
            entry = zipfile.ZipInfo(name)
            entry.external_attr = 0o644 << 16
            archive.writestr(entry, content, zipfile.ZIP_DEFLATED)


def _narrowed(array: Floats) -> NDArray[Any]:
    """Convert an array to f16, if that loses nothing."""
    with np.errstate(all="ignore"):
        halves = array.astype(np.float16)
    return halves if (halves == array).all() else array


def _describe_node(node: Node, weights: dict[str, Floats]) -> dict[str, Any]:
    """A node as JSON. Its arrays go into `weights`."""
    tensors = {name: f"{node.name}.{name}" for name in node.op.arrays}
    weights.update((tensors[name], array) for name, array in node.op.arrays.items())
    settings = {name: value for name, value in node.op.settings.items() if value is not None}
    if isinstance(node.op, Canvas | Resize) and node.op.size:
        settings["size"] = [_describe_length(each) for each in node.op.size]
    described = {
        "name": node.name,
        "op": node.op.kind,
        "inputs": node.inputs,
        "settings": settings,
        "tensors": tensors,
    }
    return {key: value for key, value in described.items() if value}


def _describe_length(length: Length) -> dict[str, int]:
    over = math.lcm(length.ratio.denominator, length.offset.denominator)
    terms = int(length.ratio * over), int(length.offset * over), over, length.multiple, length.minimum
    return dict(zip(_LENGTH_TERMS, terms, strict=True))


def _read_length(entry: Any) -> Length:
    times, plus, over, multiple, minimum = (_member(entry, term, int) for term in _LENGTH_TERMS)
    if over < 1:
        raise InputError(f"`over` in {MANIFEST} must be positive")
    return Length(Fraction(times, over), Fraction(plus, over), multiple, minimum)


def read(archive: Archive) -> Model:
    manifest = _parse(archive.read(MANIFEST))
    hashes = _member(manifest, "files", dict)
    if _WEIGHTS not in hashes:
        raise InputError(f"{MANIFEST} lists no hash for {_WEIGHTS}")
    weights: dict[str, Floats] = {}
    kernels, extras = {}, {}
    for name, expected in hashes.items():
        content = read_checked(archive, name, expected)
        if name == _WEIGHTS:
            weights = safetensors.read(content)
        elif name.startswith(KERNELS):
            kernels[name] = content
        elif name.startswith(_EXTRAS):
            extras[name.removeprefix(_EXTRAS)] = content
    f16_psnr = _member(_member(manifest, "precision", dict), "f16_psnr", float | int | None)
    if f16_psnr is not None and not -math.inf < f16_psnr < 1000:
        raise InputError(f"`f16_psnr` in {MANIFEST} is no figure in dB")
    nodes = [_read_node(entry, weights) for entry in _member(manifest, "graph", list)]
    model = Model(
        name=_member(manifest, "name", str),
        architecture=_member(manifest, "architecture", str),
        graph=Graph(from_format_1(nodes) if manifest["version"] == 1 else nodes),
        licence=_member(manifest, "licence", str | None),
        f16_psnr=f16_psnr,
        kernels=kernels,
        extras=extras,
    )
    for name, inferred in (("scale", model.scale), ("reach", model.reach)):
        if _member(manifest, name, int) != inferred:
            raise InputError(f"{MANIFEST} states a {name} that is not its graph's, which is {inferred}")
    return model


def parse_json(content: bytes) -> Any:
    if len(content) > _MAX_MANIFEST_BYTES:
        raise InputError(f"{MANIFEST} is larger than {_MAX_MANIFEST_BYTES >> 20} MiB")
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{MANIFEST} is not valid JSON ({error})") from None


def _parse(content: bytes) -> Any:
    manifest = parse_json(content)
    if not isinstance(manifest, dict) or manifest.get("format") != "d4r":
        raise InputError(f"its {MANIFEST} is not a d4r package's")
    version = _member(manifest, "version", int)
    if not 1 <= version <= FORMAT_VERSION:
        raise InputError(
            f"it has format version {version}, and this d4r reads 1 to {FORMAT_VERSION}; upgrade d4r"
        )
    return manifest


def _member(parent: Any, key: str, kind: Any, default: Any = None) -> Any:
    value = parent.get(key, default) if isinstance(parent, dict) else default
    if not isinstance(value, kind):
        raise InputError(f"`{key}` in {MANIFEST} is missing or has the wrong type")
    return value


def _read_node(entry: Any, weights: dict[str, Floats]) -> Node:
    name, kind = _member(entry, "name", str), _member(entry, "op", str)
    inputs = _member(entry, "inputs", list, [])
    if kind not in OPS:
        raise InputError(f"layer {name!r:.80} uses the unknown operation {kind!r:.40}; upgrade d4r")
    settings = dict(_member(entry, "settings", dict, {}))
    if issubclass(OPS[kind], PictureOp | WideLayer):
        if issubclass(OPS[kind], Canvas | Resize) and "size" in settings:
            settings["size"] = [_read_length(each) for each in _member(settings, "size", list)]
        settings = {
            key: tuple(value) if isinstance(value, list) else value for key, value in settings.items()
        }
    for setting, tensor in _member(entry, "tensors", dict, {}).items():
        if not isinstance(tensor, str) or tensor not in weights:
            raise InputError(f"layer {name!r:.80} needs a tensor that {_WEIGHTS} does not hold")
        settings[setting] = weights[tensor]
    if not all(isinstance(each, str) for each in inputs):
        raise InputError(f"layer {name!r:.80} has inputs that are not names")
    try:
        return Node(name, OPS[kind](**settings), tuple(inputs))
    except TypeError:
        expected = ", ".join(each.name for each in fields(OPS[kind]))
        raise InputError(f"layer {name!r:.80} has the wrong settings; {kind} takes {expected}") from None
