"""Reads files, zips and folders that nobody has vouched for."""

import hashlib
import json
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Self

from d4r.errors import InputError

MAX_BYTES = 2 << 30
ZIP_MAGIC = b"PK\x03\x04"
DAMAGED = "it is cut off or damaged; download or copy it again"


def check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(f"it holds {size} bytes; the limit for a model is {MAX_BYTES >> 30} GiB")


def read_file(path: Path) -> bytes:
    check_size(path.stat().st_size)
    return path.read_bytes()


def text_of(content: bytes) -> str:
    """Decode UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""
    return content.decode(json.detect_encoding(content), errors="replace")


def sha256_of(files: Mapping[str, bytes]) -> dict[str, str]:
    return {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}


class Folder:
    def __init__(self, path: Path) -> None:
        self._root = path.resolve()

    def read(self, name: str) -> bytes:
        path = self._root / name
        if "\0" in name or not path.is_file():
            raise InputError(f"{name!r:.80} is missing from it")
        if not path.resolve().is_relative_to(self._root):
            raise InputError(f"{name!r:.80} lies outside its folder")
        return read_file(path)


@contextmanager
def _unzipping() -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OverflowError) as error:
        raise InputError(f"{DAMAGED} ({error})") from None


class Zip:
    def __init__(self, path: Path) -> None:
        with _unzipping():
            self._zip = zipfile.ZipFile(path)
        self.names = set(self._zip.namelist())
        self._total = sum(entry.file_size for entry in self._zip.infolist())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._zip.close()

    def read(self, name: str) -> bytes:
        if name not in self.names:
            raise InputError(f"{name!r:.80} is missing from it")
        check_size(self._total)
        entry = self._zip.getinfo(name)
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise InputError(
                f"{name!r:.80} is neither stored nor deflated; zip it again with the usual method"
            )
        # Asking for the stated size keeps an entry that lies about it from being expanded in full.
        with _unzipping(), self._zip.open(entry) as file:
            return file.read(entry.file_size + 1)


Archive = Folder | Zip


def read_checked(archive: Archive, name: str, sha256: object) -> bytes:
    content = archive.read(name)
    if hashlib.sha256(content).hexdigest() != sha256:
        raise InputError(f"{name!r:.80} fails its SHA-256 check; download, copy or write the model again")
    return content
