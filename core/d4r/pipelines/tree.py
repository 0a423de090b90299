"""Finds a folder's pictures and videos, and names their results."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from d4r.errors import InputError
from d4r.media import CONTAINERS, PICTURE_SUFFIXES, STAND_INS, VIDEO_SUFFIXES
from d4r.media.pictures import WRITABLE


class Entry(NamedTuple):
    source: Path
    output: Path

    @property
    def is_video(self) -> bool:
        return self.source.suffix.lower() in VIDEO_SUFFIXES


@dataclass
class Tree:
    entries: list[Entry] = field(default_factory=list)
    strays: int = 0
    failures: list[tuple[Path, str]] = field(default_factory=list)


def video_suffix(source: Path) -> str:
    return source.suffix if source.suffix.lower() in CONTAINERS else ".mp4"


def _suffix(source: Path, wanted: str | None) -> str:
    own = source.suffix.lower()
    if own in VIDEO_SUFFIXES:
        return wanted if wanted in CONTAINERS else video_suffix(source)
    return wanted if wanted in WRITABLE else source.suffix if own in WRITABLE else STAND_INS.get(own, ".png")


def mirror(source: Path, output: Path, suffix: str | None) -> Tree:
    """Links are followed, but not in circles, and not into the output."""
    if output.exists() and not output.is_dir():
        raise InputError(f"{output} is a file; give a folder's name")
    real_source, real_output = (Path(os.path.realpath(each)) for each in (source, output))
    if real_source == real_output:
        raise InputError(f"{output} is also the input; choose another folder for the output")
    tree = Tree()

    def visit(folder: Path, target: Path, above: frozenset[Path]) -> Iterator[Entry]:
        real = Path(os.path.realpath(folder))
        if real in above or real == real_output:
            return
        try:
            paths = sorted(path for path in folder.iterdir() if not path.name.startswith(("._", ".d4r-")))
        except OSError as error:
            tree.failures.append((folder, f"cannot read {folder}: {error.strerror}"))
            return
        folders = [path for path in paths if path.is_dir()]
        files = [
            path
            for path in paths
            if path.suffix.lower() in PICTURE_SUFFIXES | VIDEO_SUFFIXES and not path.is_dir()
        ]
        tree.strays += len(paths) - len(folders) - len(files)
        yield from (Entry(path, target / name) for path, name in _names(files, folders, suffix).items())
        for each in folders:
            yield from visit(each, target / each.name, above | {real})

    tree.entries = list(visit(source, output, frozenset()))
    return tree


def _names(files: list[Path], folders: list[Path], suffix: str | None) -> dict[Path, str]:
    """A file that keeps its suffix keeps its name. If a.png is taken, a.jpg becomes a.jpg.png."""
    names, taken = {}, {each.name.casefold() for each in folders}
    for path in sorted(files, key=lambda each: _suffix(each, suffix) != each.suffix):
        ending = _suffix(path, suffix)
        numbered = (f"{path.name}.{number}{ending}" for number in range(2, len(taken) + 3))
        candidates = chain((path.stem + ending, path.name + ending), numbered)
        names[path] = next(name for name in candidates if name.casefold() not in taken)
        taken.add(names[path].casefold())
    return dict(sorted(names.items()))
