"""Numbered pictures, which are named as in `frames/%05d.png`."""

import re
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

from d4r.errors import InputError

_NUMBER = re.compile(r"%(\d{0,2})d")


def is_pattern(path: Path) -> bool:
    """A file that really has such a name is itself."""
    return len(_NUMBER.findall(path.name)) == 1 and not path.exists()


def numbered(pattern: Path, number: int) -> Path:
    return pattern.with_name(_NUMBER.sub(lambda found: f"{number:0{int(found[1] or 1)}}", pattern.name))


def matching(pattern: Path) -> dict[int, Path]:
    """Return the files by their numbers, in order, whatever the first is and however they are padded."""
    before, _, after = _NUMBER.split(pattern.name)
    form = re.compile(rf"{re.escape(before)}(\d+){re.escape(after)}", re.IGNORECASE)
    files: dict[int, Path] = {}
    for path in sorted(pattern.parent.iterdir()) if pattern.parent.is_dir() else ():
        found = form.fullmatch(path.name)
        if found and (other := files.setdefault(int(found[1]), path)) != path:
            raise InputError(f"{other} and {path} have the same number; move one of them")
    return dict(sorted(files.items()))


def natural_key(path: Path) -> list[str | int]:
    """This sorts 2.png before 10.png."""
    return [int(each) if at % 2 else each for at, each in enumerate(re.split(r"(\d+)", path.stem.casefold()))]


def before_gaps(files: Sequence[Path]) -> list[Path]:
    """Return those whose last number is followed by a longer step than the shortest."""
    keys = [natural_key(each) for each in files]
    steps = [
        (file, int(later[-2]) - int(earlier[-2]))
        for file, (earlier, later) in zip(files, pairwise(keys), strict=False)
        if len(earlier) == len(later) > 1 and earlier[:-2] == later[:-2] and earlier[-2] != later[-2]
    ]
    shortest = min((step for _, step in steps), default=1)
    return [file for file, step in steps if step > shortest]
