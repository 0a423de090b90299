"""A capture's folder: its launches in order, their frames, and the preset that they belong to."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from d4r.captures.dumps import Dump, parse_dump
from d4r.captures.kernels import recognise
from d4r.captures.launch import CapturedLaunch, Finisher
from d4r.errors import InputError, error_context

_LAUNCH = re.compile(r"replay-([0-9]+)-(.+)")
_FINISHER = re.compile(r"(.+)_post([0-9]+)")


def _launch_folders(replay: Path) -> list[tuple[int, str, Path]]:
    names = (_LAUNCH.fullmatch(each.name) for each in replay.glob("replay-*") if each.is_dir())
    return sorted((int(name[1]), name[2], replay / name[0]) for name in names if name)


def is_capture(path: Path) -> bool:
    """Tell whether a path is a capture's folder, or the `replay` folder in one."""
    return path.is_dir() and ((path / "replay").is_dir() or bool(_launch_folders(path)))


class Capture:
    def __init__(self, path: Path) -> None:
        if not is_capture(path):
            cause = "a capture is a folder that holds replay/" if path.exists() else "there is no such folder"
            raise InputError(f"{path} is not a capture: {cause}")
        replay = path / "replay" if (path / "replay").is_dir() else path
        self.path = path
        self.root = path if replay != path else path.resolve().parent
        self.name = self.root.resolve().name
        found = (parse_dump(each) for each in sorted((self.root / "dump").glob("*.bin")) if each.is_file())
        self.dumps = [dump for dump in found if dump]
        """The list includes dumps whose launch is not in `replay/`."""
        by_launch: defaultdict[tuple[int, str], list[Dump]] = defaultdict(list)
        for dump in self.dumps:
            by_launch[dump.launch, dump.kernel].append(dump)
        turns: Counter[object] = Counter()
        self.launches: list[CapturedLaunch] = []
        for number, kernel, folder in _launch_folders(replay):
            role = recognise(kernel)[0] or kernel
            self.launches.append(
                CapturedLaunch(folder, number, kernel, turns[role], by_launch[number, kernel])
            )
            turns[role] += 1
        self._find_finishers(by_launch)
        if not self.launches:
            raise InputError(f"{replay} holds no launches; they are folders named replay-NUMBER-KERNEL")

    def _find_finishers(self, dumps: Mapping[tuple[int, str], list[Dump]]) -> None:
        """A finisher may be in either folder alone."""
        recorded = {(each.number, each.kernel): each for each in self.launches}
        owner, step = None, 0
        for number, kernel in sorted({*recorded, *dumps}):
            name = _FINISHER.fullmatch(kernel)
            if owner and name and name[1] == owner.kernel and int(name[2]) > step:
                owner.finishers.append(Finisher(number, dumps.get((number, kernel), ())))
                step = int(name[2])
            else:
                owner, step = recorded.get((number, kernel)), 0

    @property
    def frames(self) -> int:
        """Count the frames, whole or not."""
        return max((launch.frame + 1 for launch in self.launches if launch.role), default=0)

    def preset(self) -> str | None:
        """Return M, L or K, or None if there are only launches that M and L share, or unknown ones."""
        for launches in ([each for each in self.launches if each.stage == "input"], self.launches):
            first = {launch.preset: launch for launch in reversed(launches)}
            if "M" in first and "L" in first:
                raise InputError(
                    f"{self.path} holds both presets, M ({first['M'].folder.name}) and L "
                    f"({first['L'].folder.name}); record each into a folder of its own"
                )
            if letter := next((each for each in "MLK" if each in first), None):
                return letter
        return None

    def runnable(self) -> list[CapturedLaunch]:
        """Return the launches of its preset."""
        letter = self.preset()
        presets = ("K",) if letter == "K" else (letter, None)
        return [launch for launch in self.launches if launch.role and launch.preset in presets]

    def naming_preset(self) -> AbstractContextManager[None]:
        """Errors in the block say so if this is a capture of K, which its kernels' names do not."""
        return error_context("preset K") if self.preset() == "K" else nullcontext()

    def pick(self, stage: str, frame: int, *, ldr: bool) -> CapturedLaunch:
        """Launches of the other range serve where there are none of the one that is asked for."""
        launches = [launch for launch in self.runnable() if launch.stage == stage]
        for launch in [launch for launch in launches if launch.hdr != ldr] or launches:
            if launch.frame == frame:
                return launch
        raise InputError(
            f"{self.path} has no {stage} launch in frame {frame}; "
            "a model needs every launch of a frame, so record more of them"
        )

    def check_frame(self, frame: int) -> None:
        if not 0 <= frame < self.frames:
            held = f"its frames are 0 to {self.frames - 1}" if self.frames else "none of its kernels is known"
            raise InputError(f"{self.path} has no frame {frame}; {held}")
