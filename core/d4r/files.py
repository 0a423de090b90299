"""Files that appear whole or not at all."""

import secrets
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from d4r.errors import Error, InputError


def check_destination(path: Path, *, overwrite: bool, sources: tuple[Path, ...] = ()) -> None:
    """Refuse, before any work is done, a place that a result must not or cannot go to."""
    if path.is_dir():
        raise InputError(f"{path} is a folder; give a file name")
    if not path.parent.is_dir():
        raise InputError(f"cannot write {path}: the folder {path.parent} does not exist")
    if path.exists():
        if any(source.exists() and path.samefile(source) for source in sources):
            raise InputError(f"{path} is also an input; choose another name for the output")
        if not overwrite:
            raise InputError(f"{path} exists; choose another name, or pass --overwrite")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary name with the same suffix, which becomes `path` if the block ends well."""
    temporary = path.with_name(f".d4r-{secrets.token_hex(6)}{path.suffix}")
    try:
        yield temporary
        temporary.replace(path)
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        with suppress(OSError):
            temporary.unlink()


def check_folder(path: Path, *, overwrite: bool) -> None:
    """Refuse a folder that results cannot go into. It may be absent or empty, or else needs `overwrite`."""
    if path.exists() and not path.is_dir():
        raise InputError(f"{path} is a file; give a folder's name")
    if not path.absolute().parent.is_dir():
        raise InputError(f"cannot write {path}: the folder {path.parent} does not exist")
    if not overwrite and path.exists() and any(path.iterdir()):
        raise InputError(f"{path} is not empty; choose another folder, or pass --overwrite")


def write_folder(path: Path, files: Mapping[str, bytes]) -> None:
    """Nothing appears until all are written. Other files in the folder stay."""
    with ExitStack() as together:
        for name, content in files.items():
            temporary = together.enter_context(replacing(path / name))
            temporary.parent.mkdir(parents=True, exist_ok=True)
            temporary.write_bytes(content)
