"""The built-in formats, told apart by their content rather than their names."""

from pathlib import Path

from d4r.formats import captures, cnn2, package, presets, pytorch, safetensors
from d4r.formats.archive import ZIP_MAGIC, Folder, Zip, read_file
from d4r.formats.checkpoint import model_from_weights
from d4r.model import Model
from d4r.runtime.hooks import hookimpl


@hookimpl(trylast=True)
def d4r_load_model(path: Path) -> Model | None:
    if path.is_dir():
        if presets.is_preset_folder(path):  # It may have a model.json too.
            return presets.read(path)
        if captures.is_capture(path):
            return captures.read_model(captures.Capture(path))
        return package.read(Folder(path)) if (path / package.MANIFEST).exists() else None
    if not path.is_file():
        return None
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
        return None
    return None if weights is None else model_from_weights(path.stem, weights)
