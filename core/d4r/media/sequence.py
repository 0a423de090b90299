"""Rendered frames for a temporal model: finds the images that a frames.json lists, and reads them."""

import re
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unicodedata import normalize

from d4r.errors import InputError, error_context
from d4r.graph.frame import GIVEN_EXPOSURE, LARGEST_FACTOR, Pair
from d4r.graph.output_size import LARGEST_OUTPUT, M_RULES, FrameRules
from d4r.graph.shapes import Size
from d4r.graph.temporal import IMAGES
from d4r.media.exr import ExrImage, find_image
from d4r.media.frames_json import JITTER, SIZE, ListedFrame, checked, read_listing, wrong
from d4r.media.raw import RawImage
from d4r.media.threads import overlapped

_PIXEL_BYTES = 7 * 4
_ROLES = ("color", "motion", "depth")
_EXR_NAME = re.compile(r"(.*?\.exr)(?:#(.*))?", re.IGNORECASE | re.DOTALL)

_Image = RawImage | ExrImage


@dataclass(frozen=True)
class Entry:
    """A frame as it is listed. Sizes and images go by their keys, and settings are `Engine.run`'s."""

    sizes: dict[str, Size]
    images: dict[str, _Image]
    settings: dict[str, Any]


@dataclass(frozen=True)
class Sequence:
    path: Path
    output_size: Size
    entries: tuple[Entry, ...]

    def __len__(self) -> int:
        return len(self.entries)

    @property
    def files(self) -> set[Path]:
        """Every file that the sequence reads."""
        return {self.path, *(image.path for frame in self.entries for image in frame.images.values())}

    def frames(self) -> Generator[dict[str, Any], None, None]:
        """Yield each frame as the keywords of `Engine.run`. The next few are read in the background."""
        pixels = max(width * height for frame in self.entries for width, height in frame.sizes.values())
        return overlapped(self.read, range(len(self)), lambda _: pixels * _PIXEL_BYTES)

    def read(self, number: int) -> dict[str, Any]:
        frame = self.entries[number]
        with _reading(f"{self.path}, frame {number}"):
            arrays = {
                role: image.read(frame.sizes[role])
                for role, image in frame.images.items()
                if role in frame.sizes
            }
        if "depth" in arrays:
            arrays["depth"] = arrays["depth"][..., 0]
        return arrays | frame.settings


def read_sequence(path: Path, rules: FrameRules = M_RULES, *, any_jitter: bool = False) -> Sequence:
    """Check every key, and that every image is there and has the right size.

    With `any_jitter`, a jitter beyond half a pixel is let through, for the caller to explain.
    """
    with _reading(str(path)):
        listing = read_listing(path)
        output = _size("output", listing.output, rules.smallest_output, rules.largest_output)
        if not rules.is_k and any(side % 2 for side in output):
            raise InputError(f"`output` must be even on both axes, not {_spelled(output)}")
    frames = []
    for number, given in enumerate(listing.frames):
        with _reading(f"{path}, frame {number}"):
            listed = checked(given, ListedFrame)
            frames.append(_frame(listed, path.parent, output, rules, is_first=number == 0))
            if not any_jitter and max(map(abs, listed.jitter)) > 0.5:
                refusal = wrong("jitter", JITTER, given["jitter"])
                raise InputError(f"{refusal}; `d4r verify` on this file says what to change")
    return Sequence(path, output, tuple(frames))


@contextmanager
def _reading(place: str) -> Iterator[None]:
    with error_context(place):
        try:
            yield
        except OSError as error:
            raise InputError(f"cannot read {error.filename or 'a file'}: {error.strerror}") from None


def _spelled(size: Size) -> str:
    return f"{size[0]}×{size[1]}"


def _size(key: str, given: Pair, least: int, most: int) -> Size:
    size = int(given[0]), int(given[1])
    if not all(least <= side <= most for side in size):
        raise wrong(key, f"{SIZE} from {least} to {most}", size)
    return size


def _frame(listed: ListedFrame, folder: Path, output: Size, rules: FrameRules, *, is_first: bool) -> Entry:
    names = {role: name for role in _ROLES if (name := getattr(listed, role))}
    images = {role: _image(role, name, int(listed.bits), folder) for role, name in names.items()}
    _check_distinct(images)
    render = _render_size(listed, images, output, rules)
    sizes = dict.fromkeys(images, render)
    if images["motion"].covers(output) and not ("depth" in images and images["motion"].covers(render)):
        sizes = {"color": render, "motion": output}  # The depth is not read.
    for role, size in sizes.items():
        if not images[role].covers(size):
            raise InputError(_misfit(images[role], role, size, output))
    if sizes["motion"] != output and "depth" not in images:
        raise InputError("the key `depth` is missing; only motion at output size needs none")

    if is_first and listed.reset is False:
        raise InputError("the first frame has no history, so its `reset` must be true or left out")
    # The file's scale leads to output pixels, and the engine's to those of the motion's image.
    scale = listed.motion_scale
    to_own = tuple(
        each * own / whole for each, own, whole in zip(scale, sizes["motion"], output, strict=True)
    )
    settings = {
        "jitter": listed.jitter,
        "reset": is_first or bool(listed.reset),
        "motion_scale": to_own if any(scale) else (1.0, 1.0),
        "motion_offset": listed.motion_offset,
        "depth_inverted": listed.depth_inverted,
    }
    return Entry(sizes, images, (settings | _k_settings(listed)) if rules.is_k else settings)


def _k_settings(listed: ListedFrame) -> dict[str, Any]:
    """The file's exposure is always a given one."""
    exposure = {key: getattr(listed, key) for key in GIVEN_EXPOSURE}
    for key, factor in exposure.items():
        if factor < 1 / LARGEST_FACTOR:
            raise wrong(key, f"at least {1 / LARGEST_FACTOR:g}", factor)
    return exposure | {"sharpness": listed.sharpness}


def _image(role: str, text: str, bits: int, folder: Path) -> _Image:
    exr = _EXR_NAME.fullmatch(text)
    name = (exr[1] if exr else text).replace("\\", "/")  # Windows writes backslashes.
    # macOS may list an accented name in another form than the one that its copy elsewhere has.
    paths = [folder / each for each in (name, normalize("NFC", name), normalize("NFD", name))]
    path = next(filter(Path.is_file, paths), None)
    if path is None:
        raise InputError(f"`{role}` names {paths[0]}, but there is no such file")
    if exr:
        return find_image(path, exr[2] or "", role, LARGEST_OUTPUT)
    return RawImage(path, IMAGES[role].channels, 32 if role == "depth" else bits)


def _check_distinct(images: dict[str, _Image]) -> None:
    """One file named for all three, with no layers chosen, would give the colour as motion and depth."""
    users: dict[tuple[Path, str], str] = {}
    for role, image in images.items():
        for channel in image.channels if isinstance(image, ExrImage) else ():
            if (other := users.setdefault((image.path, channel.name), role)) != role:
                raise InputError(
                    f"`{other}` and `{role}` would both read the channel {channel.name} of {image.path}; "
                    f"choose a layer or channels, as in {image.path.name}#NAME"
                )


def _render_size(listed: ListedFrame, images: dict[str, _Image], output: Size, rules: FrameRules) -> Size:
    least = rules.smallest_render
    exrs = {role: image for role, image in images.items() if isinstance(image, ExrImage)}
    # Motion may have the output's size, so it is the last to be asked.
    exr = exrs.get("color") or exrs.get("depth") or exrs.get("motion")
    if listed.render:
        render, origin = _size("render", listed.render, least, rules.largest_output), "`render`"
    elif exr:
        render, origin = exr.size, str(exr.path)
    else:
        raise InputError("the key `render` is missing; raw files do not tell their size")
    if not all(least <= side <= limit for side, limit in zip(render, output, strict=True)):
        raise InputError(
            f"{origin} is {_spelled(render)}, but the render size must be from "
            f"{least}×{least} up to `output`, {_spelled(output)}"
        )
    return render


def _misfit(image: _Image, role: str, render: Size, output: Size) -> str:
    if isinstance(image, ExrImage):
        message = f"{image.path} is {_spelled(image.size)}, but `{role}` needs {_spelled(render)}"
    else:
        message = (
            f"{image.path} has {image.path.stat().st_size} bytes, but raw `{role}` needs "
            f"{image.length(render)} ({_spelled(render)}×{image.channels} floats of {image.bits} bits)"
        )
    sizes = [render]
    if role == "motion" and render != output:
        large = _spelled(output) if isinstance(image, ExrImage) else image.length(output)
        message, sizes = f"{message}, or {large} at output size", [render, output]
    if isinstance(image, RawImage) and role != "depth":
        other = replace(image, bits=16 if image.bits == 32 else 32)
        if any(map(other.covers, sizes)):
            return f'{message}; it would fit with "bits": {other.bits}'
    return message
