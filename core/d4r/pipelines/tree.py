"""Finds a folder's pictures and videos, and names their results."""

import os
import stat
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from d4r.errors import InputError
from d4r.media import CONTAINERS, PICTURE_SUFFIXES, STAND_INS, VIDEO_SUFFIXES
from d4r.media.pictures import WRITABLE, read_header


class Entry(NamedTuple):
    source: Path
    output: Path

    @property
    def is_video(self) -> bool:
        return self.source.suffix.lower() in VIDEO_SUFFIXES


@dataclass
class Tree:
    entries: list[Entry] = field(default_factory=list)
    strays: list[Path] = field(default_factory=list)
    """These files are neither pictures nor videos."""
    left_out: list[tuple[Path, str]] = field(default_factory=list)
    folders: set[Path] = field(default_factory=set)
    """These are the real paths of the input's folders, with the output if it is one of them."""
    failures: list[tuple[Path, str]] = field(default_factory=list)


def video_suffix(source: Path) -> str:
    """Y4M is not compressed, so it is written only on request."""
    return source.suffix if source.suffix.lower() in CONTAINERS.keys() - {".y4m"} else ".mp4"


def _suffix(source: Path, wanted: str | None) -> str:
    own = source.suffix.lower()
    if own in VIDEO_SUFFIXES:
        return wanted if wanted in CONTAINERS else video_suffix(source)
    if wanted in WRITABLE:
        return wanted
    if STAND_INS.get(own, own) == ".avif":
        with suppress(Exception):  # A broken file fails when its turn comes.
            if (header := read_header(source)).has_pages and header.frames > 1:
                return ".tif"
    return source.suffix if own in WRITABLE else STAND_INS.get(own, ".png")


def mirror(source: Path, output: Path, suffix: str | None) -> Tree:
    """Links are followed, but not in circles, and not into the output."""
    if output.exists() and not output.is_dir():
        raise InputError(f"{output} is a file; give a folder's name")
    real_source, real_output = (Path(os.path.realpath(each)) for each in (source, output))
    if real_source == real_output:
        raise InputError(f"{output} is also the input; choose another folder for the output")
    tree = Tree()
    waiting = [(source, output, frozenset[Path]())]
    while waiting:
        folder, target, above = waiting.pop()
        real = Path(os.path.realpath(folder))
        tree.folders.add(real)
        if real in above:
            tree.left_out.append((folder, "it leads back to a folder above it"))
        elif real == real_output:
            tree.left_out.append((folder, "it is the output"))
        else:
            files, folders = _listed(folder, tree)
            names = _names(files, folders, suffix)
            tree.entries += (Entry(path, target / name) for path, name in names.items())
            waiting += ((each, target / each.name, above | {real}) for each in reversed(folders))
    return tree


def _listed(folder: Path, tree: Tree) -> tuple[list[Path], list[Path]]:
    """Return a folder's pictures and videos, and its folders. All else is noted in the tree."""
    files, folders = [], []
    try:
        paths = sorted(path for path in folder.iterdir() if not path.name.startswith(".d4r-"))
    except OSError as error:
        tree.failures.append((folder, f"cannot read {folder}: {error.strerror}"))
        return [], []
    for path in paths:
        is_wanted = path.suffix.lower() in PICTURE_SUFFIXES | VIDEO_SUFFIXES
        try:
            mode = path.stat().st_mode
        except OSError as error:
            if is_wanted or isinstance(error, PermissionError):
                tree.failures.append((path, f"cannot read {path}: {error.strerror}"))
            else:
                tree.strays.append(path)
            continue
        if stat.S_ISDIR(mode):
            folders.append(path)
        elif path.name.startswith("._"):
            tree.left_out.append((path, "macOS keeps another file's attributes under such a name"))
        elif is_wanted and stat.S_ISREG(mode):
            files.append(path)
        else:
            tree.strays.append(path)
    return files, folders


def _names(files: list[Path], folders: list[Path], suffix: str | None) -> dict[Path, str]:
    """A file that keeps its suffix keeps its name. If a.png is taken, a.jpg becomes a.jpg.png."""
    names, taken = {}, {each.name.casefold() for each in folders}
    endings = {path: _suffix(path, suffix) for path in files}
    for path, ending in sorted(endings.items(), key=lambda each: each[1] != each[0].suffix):
        numbered = (f"{path.name}.{number}{ending}" for number in range(2, len(taken) + 3))
        candidates = chain((path.stem + ending, path.name + ending), numbered)
        names[path] = next(name for name in candidates if name.casefold() not in taken)
        taken.add(names[path].casefold())
    return dict(sorted(names.items()))
