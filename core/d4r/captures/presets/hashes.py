"""The SHA-256 digests in a preset folder's `model.json`."""

import hashlib
from collections.abc import Mapping

from d4r.errors import InputError
from d4r.formats.archive import Folder


def hashes_of(files: Mapping[str, bytes]) -> dict[str, str]:
    return {name: hashlib.sha256(files[name]).hexdigest() for name in sorted(files)}


def check_hashes(folder: Folder, hashes: Mapping[str, object]) -> None:
    for name, expected in hashes.items():
        if hashlib.sha256(folder.read(name)).hexdigest() != expected:
            raise InputError(f"{name!r:.80} fails its SHA-256 check; copy or export the model again")
