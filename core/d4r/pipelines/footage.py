"""Where a video's frames come from: a file, a pipe, or pictures."""

from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

from d4r.media.video.clip import DEFAULT_RATE
from d4r.media.video.source import Source

if TYPE_CHECKING:
    from d4r.media.video.stills import Stills

    Opened = Source | Stills


class Footage(NamedTuple):
    name: Path
    content: BinaryIO | None = None
    """A pipe's bytes come as this."""
    pictures: tuple[Path, ...] = ()
    """If there are any, these files are the frames."""

    def open(self, rate: Fraction | None, tracks_within: float = 0) -> "Opened":
        if not self.pictures:
            return Source(self.name, self.content, rate=rate, tracks_within=tracks_within)
        from d4r.media.video.stills import Stills

        return Stills(self.name, self.pictures, rate or DEFAULT_RATE)

    def absolute(self) -> "Footage":
        return Footage(self.name.absolute(), self.content, tuple(map(Path.absolute, self.pictures)))
