"""Reads a picture's file. Each kind of file has a decoder, and most a second for what the first refuses."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TypeVar

from d4r.errors import InputError, first_line
from d4r.media import SIGNATURE_BYTES
from d4r.media.pictures.bitmap import Bitmap, Header
from d4r.media.pictures.decoders.choice import Decoder, decoders_for
from d4r.media.pictures.errors import CutOffError, DecodeError, TooLargeError
from d4r.media.pictures.windows import displayed

Found = TypeVar("Found")


@contextmanager
def _named(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot read the picture {path}: {error.strerror or error}") from None
    except TooLargeError as error:
        raise InputError(f"cannot read the picture {path}: {error}") from None
    except DecodeError as error:
        cause = f"it is damaged or in an unknown format ({first_line(error)})"
        raise InputError(f"cannot read the picture {path}: {cause}") from None


def _decoded(path: Path, read: Callable[[Decoder], Found]) -> Found:
    if not path.is_file():
        raise InputError(f"cannot read the picture {path}: there is no such file")
    with _named(path):
        with path.open("rb") as file:
            head = file.read(SIGNATURE_BYTES)
        refusals = []
        for decoder in decoders_for(path, head):
            try:
                return read(decoder)
            except CutOffError:
                raise
            except DecodeError as error:
                refusals.append(str(error))
        raise DecodeError(min(refusals, key=lambda each: each.startswith("cannot identify")))


def read_header(path: Path) -> Header:
    return _decoded(path, lambda decoder: decoder.header())


def read_frames(path: Path) -> list[Bitmap]:
    """Read every frame or page. An EXR's pixels are those of its data window."""
    return _decoded(path, lambda decoder: list(decoder.frames()))


def _first(frames: Generator[Bitmap, None, None]) -> Bitmap:
    with closing(frames):
        return next(frames)


def read_picture(path: Path) -> Bitmap:
    """Read the first frame or page, as it is displayed."""
    return displayed(_decoded(path, lambda decoder: _first(decoder.frames())))
