"""Finds a frame's colour, motion or depth among the parts, layers and channels of an EXR file."""

from collections import Counter
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import OpenImageIO
from numpy.typing import NDArray

from d4r.errors import InputError, first_line
from d4r.graph.shapes import Size
from d4r.media import EXR_SIGNATURE
from d4r.media.pictures import Window
from d4r.media.pictures.openimageio import complaint, windows_of

_SAMPLES = {"half": np.float16, "float": np.float32}
_MAX_OVERSCAN = 2
_MAX_LISTED = 24


class _Role(NamedTuple):
    counts: tuple[int, ...]
    spellings: tuple[str, ...]
    """Channel names in lower case, the preferred set first."""
    needs: str


_ROLES = {
    "color": _Role((3, 4), ("r g b a", "r g b", "red green blue alpha", "red green blue"), "R, G and B"),
    "motion": _Role((2,), ("r g", "x y"), "two channels"),
    "depth": _Role((1,), ("z", "r", "y"), "Z, R, Y or a lone channel"),
}


class Channel(NamedTuple):
    name: str
    """The name includes the layer, as in `ViewLayer.Depth.Z`."""
    part: int
    place: int
    sample: str

    @property
    def layer(self) -> str:
        return self.name.rpartition(".")[0]


@dataclass(frozen=True)
class ExrImage:
    """Some channels of one part of a file."""

    path: Path
    channels: tuple[Channel, ...]
    data: Window
    display: Window

    @property
    def size(self) -> Size:
        return self.display.size

    def covers(self, size: Size) -> bool:
        return size in (self.data.size, self.display.size)

    def read(self, size: Size) -> NDArray[Any]:
        """Read H×W×C: the data window if it has that size, or else the display window, zero-filled."""
        places = [channel.place for channel in self.channels]
        sample = "half" if all(channel.sample == "half" for channel in self.channels) else "float"
        with closing(_open(self.path)) as file:
            pixels = file.read_image(self.channels[0].part, 0, min(places), max(places) + 1, sample)
            if pixels is None:
                raise _damaged(self.path, complaint(file))
        if pixels.shape != (self.data.height, self.data.width, max(places) + 1 - min(places)):
            raise InputError(f"{self.path} changed while the frames were running")
        stored: NDArray[Any] = pixels.take([place - min(places) for place in places], axis=2)
        if self.data.size == size:
            return stored
        shown = np.zeros((self.display.height, self.display.width, len(places)), _SAMPLES[sample])
        shown[self.display.shared(self.data)] = stored[self.data.shared(self.display)]
        return shown


def _damaged(path: Path, reason: str) -> InputError:
    return InputError(f"{path} is cut off or damaged ({first_line(reason)}); render or copy it again")


def _open(path: Path) -> Any:
    with path.open("rb") as start:
        if start.read(len(EXR_SIGNATURE)) != EXR_SIGNATURE:
            raise InputError(f"{path} is not an EXR file; a raw file's name must not end in .exr")
    file = OpenImageIO.ImageInput.open(str(path))
    if file is None:
        raise _damaged(path, complaint(OpenImageIO))
    return file


def _parts(file: Any) -> list[Any]:
    parts: list[Any] = []
    while file.seek_subimage(len(parts), 0):
        parts.append(file.spec(len(parts), 0))
    complaint(file)  # An error that nobody takes is printed.
    return parts


def _channels(parts: list[Any]) -> list[Channel]:
    """Among several parts, a channel whose own name does not tell it apart has its part's name in front."""
    uses = Counter(name for part in parts for name in part.channelnames)
    channels = []
    for number, part in enumerate(parts):
        for place, name in enumerate(part.channelnames):
            if len(parts) > 1 and ("." not in name or uses[name] > 1):
                name = f"{part.get_string_attribute('name')}.{name}"
            channels.append(Channel(name, number, place, str(part.channelformat(place))))
    return channels


def _listed(names: list[str]) -> str:
    return ", ".join(names[:_MAX_LISTED]) + (", ..." if len(names) > _MAX_LISTED else "")


def _choose(path: Path, channels: list[Channel], choice: str, role: str) -> list[Channel]:
    """`choice` is a layer, channels with commas between them, or empty for the only or the unnamed layer."""
    wanted = _ROLES[role]
    layers = list(dict.fromkeys(channel.layer for channel in channels))
    layer = layers[0] if not choice and len(layers) == 1 else choice
    if layer in layers:
        members = [channel for channel in channels if channel.layer == layer]
        by_ending = {channel.name.rpartition(".")[2].lower(): channel for channel in members}
        for spelling in map(str.split, wanted.spellings):
            if by_ending.keys() >= set(spelling):
                return [by_ending[ending] for ending in spelling]
        if (role == "motion" and len(members) >= 2) or (role == "depth" and len(members) == 1):
            return members[: wanted.counts[0]]
        found = _listed([channel.name for channel in members])
        raise InputError(
            f"`{role}` needs {wanted.needs}, but {path} has {found}; "
            f"choose a layer or channels, as in {path.name}#NAME"
        )
    if not choice:
        raise InputError(
            f"{path} has the layers {_listed(layers)}; say which is `{role}`, as in {path.name}#{layers[0]}"
        )
    by_name = {channel.name: channel for channel in channels}
    names = [name.strip() for name in choice.split(",")]
    for name in names:
        if name not in by_name:
            near = [each.name for each in channels if each.layer == name.rpartition(".")[0] != ""]
            known = near or list(dict.fromkeys(each.layer or each.name for each in channels))
            raise InputError(f"{path} has no layer or channel called {name!r:.80}; it has {_listed(known)}")
    if len(names) not in wanted.counts:
        counts = " or ".join(map(str, wanted.counts))
        raise InputError(f"`{role}` takes {counts} of the channels of {path}, not {len(names)}")
    return [by_name[name] for name in names]


def _check_ends(path: Path, file: Any, part: int, spec: Any) -> None:
    """A file that is cut off lacks its last rows or, if it was written upwards, its first."""
    for row in (spec.y, spec.y + spec.height - 1):
        if spec.tile_width:
            top = row - (row - spec.y) % spec.tile_height
            bottom = min(top + spec.tile_height, spec.y + spec.height)
            pixels = file.read_tiles(part, 0, spec.x, spec.x + spec.width, top, bottom, 0, 1, 0, 1, "half")
        else:
            pixels = file.read_scanlines(part, 0, row, row + 1, 0, 0, 1, "half")
        if pixels is None:
            raise _damaged(path, complaint(file))


def find_image(path: Path, choice: str, role: str, longest_side: int) -> ExrImage:
    """Read the header and two rows. `role` is `color`, `motion` or `depth`."""
    with closing(_open(path)) as file:
        try:
            parts = _parts(file)
            channels = _choose(path, _channels(parts), choice, role)
        except UnicodeDecodeError:
            raise _damaged(path, "a name in it is not UTF-8") from None
        part = channels[0].part
        spec = parts[part]
        if any(channel.part != part for channel in channels):
            raise InputError(f"the channels of `{role}` lie in different parts of {path}; choose from one")
        if spec.deep or any(channel.sample not in _SAMPLES for channel in channels):
            raise InputError(f"{path} holds deep or integer samples; `{role}` must be flat, half or float")
        data, display = windows_of(spec)
        for stored, shown in zip(data.size, display.size, strict=True):
            if stored > _MAX_OVERSCAN * min(shown, longest_side):
                raise InputError(
                    f"{path} stores {data.width}×{data.height} pixels, far more than the frame has; crop it"
                )
        _check_ends(path, file, part, spec)
    return ExrImage(path, tuple(channels), data, display)
