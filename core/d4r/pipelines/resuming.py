"""The hidden folder, beside a video's result, where finished pieces wait until all are there."""

import hashlib
import shutil
from collections.abc import Iterator, Mapping, Set
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout

from d4r.errors import Error, InputError
from d4r.files import companion
from d4r.graph import Graph


def fingerprint(graph: Graph, files: list[Path], *settings: object) -> str:
    digest = hashlib.sha256(
        repr([settings, [(each.stat().st_size, each.stat().st_mtime_ns) for each in files]]).encode()
    )
    for node in graph.nodes:
        for part in _parts((node.op.kind, node.inputs, node.op)):
            digest.update(part)
    return digest.hexdigest()[:32]


def _parts(value: object) -> Iterator[bytes]:
    """`repr` would shorten and round an array, however deep it lies."""
    if isinstance(value, np.ndarray):
        yield from (repr(value.shape).encode(), value.tobytes())
    elif is_dataclass(value):
        yield from _parts([type(value).__name__, *(getattr(value, each.name) for each in fields(value))])
    elif isinstance(value, Mapping):
        yield from _parts(list(value.items()))
    elif isinstance(value, tuple | list | Set):
        yield f"{len(value)}:".encode()
        for each in sorted(value, key=repr) if isinstance(value, Set) else value:
            yield from _parts(each)
    else:
        yield f"{value!r},".encode()


@contextmanager
def resume_folder(output: Path, key: str) -> Iterator[Path]:
    """It outlives a failure if it holds any work. Work under another key is thrown away."""
    home = companion(output, ".pieces")
    folder = home / key
    try:
        home.mkdir(exist_ok=True)
        lock = FileLock(home / "lock", timeout=0).acquire()
    except Timeout:
        raise InputError(f"another run is writing {output}") from None
    except OSError as error:
        raise Error(f"cannot write {output}: {error.strerror}") from None
    is_done = False
    try:
        with lock:
            for other in home.iterdir():
                if other != folder and other.is_dir():
                    shutil.rmtree(other)
            folder.mkdir(exist_ok=True)
            yield folder
            is_done = True
    finally:
        if is_done or not any(folder.glob("[0-9]*")):
            shutil.rmtree(home, ignore_errors=True)
