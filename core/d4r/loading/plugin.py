"""The built-in formats, told apart by their content rather than their names, and the built-in architectures.

Readers are imported when they are needed, since loading them all would delay every start.
"""

from collections.abc import Mapping
from pathlib import Path

from d4r.formats import cnn2, graphs, package, pytorch, safetensors
from d4r.formats.archive import ZIP_MAGIC, Folder, Zip, read_file
from d4r.formats.placeholders import refuse_placeholder
from d4r.graph.ops import Floats
from d4r.hooks import hookimpl
from d4r.loading.checkpoint import ARCHITECTURES, model_from_weights
from d4r.model import Model


@hookimpl(trylast=True)
def d4r_load_model(path: Path) -> Model | None:
    if path.is_dir():
        return _from_folder(path)
    if not path.is_file():
        return None
    # An ncnn network without weights has an empty .bin.
    refuse_placeholder(path, may_be_empty=graphs.is_ncnn_weights(path))
    with path.open("rb") as file:
        start = file.read(32)
    if start.startswith(cnn2.MAGIC):
        return cnn2.read(path.stem, read_file(path))
    if start.startswith(ZIP_MAGIC):
        with Zip(path) as archive:
            if package.MANIFEST in archive.names:
                return package.read(archive)
            weights = pytorch.read_zip(archive)
    elif pytorch.is_legacy(start):
        weights = pytorch.read_legacy(read_file(path))
    elif safetensors.is_safetensors(start):
        weights = safetensors.read(read_file(path))
    else:
        return graphs.read(path, start)
    return None if weights is None else model_from_weights(path.stem, weights)


def _from_folder(path: Path) -> Model | None:
    from d4r import captures
    from d4r.captures import presets

    if presets.is_preset_folder(path):  # A preset folder may have a model.json too.
        return presets.read(path)
    if captures.is_capture(path):
        return captures.read_model(captures.Capture(path))
    return package.read(Folder(path)) if (path / package.MANIFEST).exists() else None


@hookimpl(trylast=True)
def d4r_recognise_weights(weights: Mapping[str, Floats]) -> Model | None:
    return next(filter(None, (architecture.build(weights) for architecture in ARCHITECTURES)), None)
