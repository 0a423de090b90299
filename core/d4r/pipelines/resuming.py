"""The hidden folder, beside a video's result, where finished pieces wait until all are there."""

import hashlib
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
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
        for value in (node.op.kind, node.inputs, *(getattr(node.op, each.name) for each in fields(node.op))):
            digest.update(value.tobytes() if isinstance(value, np.ndarray) else repr(value).encode())
    return digest.hexdigest()[:32]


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
