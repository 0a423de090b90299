"""Compiled kernels on disk. They only save time: if the cache is damaged or read-only, work goes on."""

import hashlib
from contextlib import suppress
from pathlib import Path

import platformdirs

from d4r.errors import Error
from d4r.files import replacing

_DIGEST_BYTES = 32
MAX_BYTES = 256 << 20
"""Past this, the entries that were used longest ago go."""


class CacheEntry:
    """The bytes kept under a key, which must name all that they depend on."""

    def __init__(self, *key: str | bytes) -> None:
        self._name = hashlib.sha256(repr(key).encode()).hexdigest()[:32]

    @property
    def _path(self) -> Path:
        return platformdirs.user_cache_path("d4r", appauthor=False) / "kernels" / self._name

    def read(self) -> bytes | None:
        with suppress(OSError):
            stored = self._path.read_bytes()
            # Drivers trust what they are handed, so damage must be caught here.
            if hashlib.sha256(stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
                with suppress(OSError):
                    self._path.touch()
                return stored[_DIGEST_BYTES:]
        return None

    def write(self, content: bytes) -> None:
        with suppress(OSError, Error):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(self._path, durable=False) as temporary:
                temporary.write_bytes(hashlib.sha256(content).digest() + content)
            _trim(self._path.parent)


def _trim(folder: Path) -> None:
    entries = []
    for path in folder.iterdir():
        with suppress(OSError):  # Another process may have removed it.
            status = path.stat()
            entries.append((status.st_mtime_ns, max(status.st_size, 4096), path))
    excess = sum(size for _, size, _ in entries) - MAX_BYTES
    for _, size, path in sorted(entries):
        if excess <= 0:
            break
        path.unlink(missing_ok=True)
        excess -= size
