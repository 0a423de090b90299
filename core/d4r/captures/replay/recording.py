"""The tensors that a recorded launch read and wrote, as the arrays that our stages take and give."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from d4r.captures import CapturedLaunch, NotRecordedError
from d4r.captures.dumps import RGB10A2, RGBA8, ImageDump, parse_dump, unpack_unorm
from d4r.errors import InputError
from d4r.formats.raw_weights import decode_fp8
from d4r.graph import FrameValues, Shape, Sizes
from d4r.graph.ops import Floats
from d4r.graph.shapes import Size, Storage
from d4r.reference import stored

_OUTPUT_STORAGE: dict[int, Storage] = {RGB10A2: "unorm10", RGBA8: "unorm8"}


class Recorded(NamedTuple):
    values: Floats
    storage: Storage

    def like(self, result: Floats) -> Floats:
        """A result as this one was stored: an application may take its output as integers."""
        return stored(result[..., : self.values.shape[2]], self.storage)


def _tokens(content: bytes, size: Size, storage: Storage) -> Floats:
    """FP8 tokens lie in planes of 32 channels, and f16 tokens whole."""
    width, height = size
    if storage == "f16":
        return np.frombuffer(content, "<f2").reshape(height, width, -1).astype(np.float32)
    planes = np.frombuffer(content, np.uint8).reshape(-1, height, width, 32)
    return decode_fp8(np.concatenate(list(planes), axis=2))


def _packed(content: bytes, size: Size) -> Floats:
    return unpack_unorm(np.frombuffer(content, "<u4").reshape(size[::-1]), 11, 11, 10)


def _part(path: Path, pixels: Floats, origin: Size, size: Size, channels: int) -> Floats:
    """An application's images may be larger than what it renders."""
    (left, top), (width, height) = origin, size
    part = pixels[top : top + height, left : left + width, :channels]
    if min(origin) < 0 or part.shape != (height, width, channels):
        held = "×".join(str(pixels.shape[axis]) for axis in (1, 0, 2))
        raise InputError(f"{path} is {held}, and its launch takes {width}×{height}×{channels} from {origin}")
    return np.ascontiguousarray(part)


def _read_half_history(path: Path, size: Size) -> Floats:
    if path.suffix.lower() == ".exr":
        from d4r.media.pictures import read_picture

        pixels = read_picture(path).colour.astype(np.float32)
    else:
        named = parse_dump(path)
        dump = named if isinstance(named, ImageDump) else ImageDump(path, 0, "", 0, *size, 4, RGB10A2)
        pixels = dump.read()
    return stored(_part(path, pixels, (0, 0), size, 3), "unorm10")


@dataclass(frozen=True)
class LaunchRecording:
    launch: CapturedLaunch
    note: Callable[[str], None]
    """This tells the user what was assumed."""
    half_history: Path | None = None
    successor: CapturedLaunch | None = None
    """A launch whose memory, as it found it, may stand in for this one's dump."""
    same_frame: Sequence[CapturedLaunch] = ()

    @property
    def token_storage(self) -> Storage:
        return "f16" if self.launch.preset == "K" else "fp8"

    def _token_bytes(self, size: Size, channels: int) -> int:
        return size[0] * size[1] * channels * (2 if self.token_storage == "f16" else 1)

    def tokens(self, argument: str, size: Size, channels: int) -> Floats:
        return _tokens(
            self.launch.before(argument, self._token_bytes(size, channels)), size, self.token_storage
        )

    def token_result(self, argument: str, size: Size, channels: int) -> Recorded:
        content = self._after(argument, self._token_bytes(size, channels))
        return Recorded(_tokens(content, size, self.token_storage), self.token_storage)

    def _after(self, argument: str, length: int) -> bytes:
        try:
            return self.launch.after(argument, length)
        except NotRecordedError:
            if self.successor and (pointer := self.successor.find(self.launch[argument])):
                return self.successor.read(pointer, length, f"the {argument} of launch {self.launch.number}")
            raise

    def image_size(self, *roles: str) -> Size | None:
        """Return the size of the first of these images that was dumped."""
        dumps = (self.launch.dumps.get(self.launch.offset(role)) for role in roles)
        return next(((each.width, each.height) for each in dumps if isinstance(each, ImageDump)), None)

    def _image(self, role: str, size: Size, channels: int) -> Floats:
        dump, origin = self.launch.image(role), f"{role}_origin"
        pixels = dump.read()
        if role.endswith("lumas"):  # K records its four sub-pixels as an image of twice the size.
            width, height = size
            fine = _part(dump.path, pixels, (0, 0), (2 * width, 2 * height), 1)
            return fine.reshape(height, 2, width, 2).transpose(0, 2, 1, 3).reshape(height, width, 4)
        if role == "color" and pixels.shape[2] == 3:
            pixels = np.dstack([pixels, np.ones_like(pixels[..., 0])])
        return _part(
            dump.path, pixels, self.launch[origin] if origin in self.launch.layout else (0, 0), size, channels
        )

    def result(self, role: str, shape: Shape, sizes: Sizes) -> Recorded:
        size, storage = shape.grid.size(sizes), shape.storage or "f16"
        if role == "packed":
            return Recorded(_packed(self._after(role, 4 * size[0] * size[1]), size), storage)
        if role == "output":
            storage = _OUTPUT_STORAGE.get(self.launch.image(role).format, storage)
        return Recorded(self._image(role, size, 3 if storage == "unorm10" else shape.channels), storage)

    def input(self, role: str, shape: Shape, frame: FrameValues) -> Floats:
        size = shape.grid.size(frame.sizes)
        if role == "packed":
            return _packed(self.launch.before(role, 4 * size[0] * size[1]), size)
        if role == "previous_half" and self.half_history:
            self.note(f"the previous half-size history is taken from {self.half_history}")
            return _read_half_history(self.half_history, size)
        try:
            if role.endswith("exposure"):
                return np.full((1, 1, 1), self.launch.exposure(role))
            return self._image(role, size, shape.channels)
        except NotRecordedError:
            if role == "previous_half":
                outcome = (
                    "a reset ignores it" if frame.reset else "results will differ without --half-history FILE"
                )
                self.note(f"the capture lacks the previous half-size history, so zeros are used; {outcome}")
            elif not (frame.reset and role.startswith("previous_")):
                raise
            return np.full((*size[::-1], shape.channels), role == "previous_exposure", np.float32)
