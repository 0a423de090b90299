"""Reads a frames.json: rendered frames for a temporal model. docs/temporal.md lists its keys."""

import difflib
import json
import re
from collections import Counter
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
from d4r.media.raw import RawImage
from d4r.media.threads import overlapped

_MAX_JSON_BYTES = 64 << 20
_LARGEST_NUMBER = 1e9
_PIXEL_BYTES = 7 * 4

_ROLES = ("color", "motion", "depth")
_TOP_KEYS = ("output", "frames")
_FRAME_KEYS = (
    *_ROLES,
    *("render", "bits", "jitter", "motion_scale", "motion_offset", "depth_inverted", "reset"),
    *(*GIVEN_EXPOSURE, "sharpness"),
)
_JITTER = "[x, y] in render pixels, from -0.5 to 0.5"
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
        top = _parse(path)
        _check_keys(top, _TOP_KEYS, required=_TOP_KEYS)
        output = _size(top, "output", rules.smallest_output, rules.largest_output)
        if not rules.is_k and any(side % 2 for side in output):
            raise InputError(f"`output` must be even on both axes, not {_spelled(output)}")
        if not isinstance(top["frames"], list) or not top["frames"]:
            raise _wrong(top, "frames", "a list of at least one frame")
    frames = []
    for number, entry in enumerate(top["frames"]):
        with _reading(f"{path}, frame {number}"):
            frames.append(_frame(entry, path.parent, output, rules, is_first=number == 0))
            if not any_jitter:
                _check_jitter(entry)
    return Sequence(path, output, tuple(frames))


@contextmanager
def _reading(place: str) -> Iterator[None]:
    with error_context(place):
        try:
            yield
        except OSError as error:
            raise InputError(f"cannot read {error.filename or 'a file'}: {error.strerror}") from None


def _parse(path: Path) -> Any:
    if not path.exists():
        raise InputError("there is no such file")
    with path.open("rb") as file:
        content = file.read(_MAX_JSON_BYTES + 1)
    if len(content) > _MAX_JSON_BYTES:
        raise InputError(f"it is larger than {_MAX_JSON_BYTES >> 20} MiB")
    try:  # Given bytes, the parser tells UTF-8, UTF-16 and UTF-32 apart, and skips a byte-order mark.
        return json.loads(content, object_pairs_hook=_without_repeats)
    except UnicodeDecodeError:
        raise InputError("it is not Unicode text; save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        advice = "; write / in paths" if "escape" in str(error) else ""
        raise InputError(f"it is not valid JSON ({error}){advice}") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise InputError(f"the key `{key:.40}` is given twice in one object; keep one")
    return dict(pairs)


def _check_keys(entry: Any, known: tuple[str, ...], required: tuple[str, ...]) -> None:
    if not isinstance(entry, dict):
        raise InputError(f"it must be an object with the keys {', '.join(required)}")
    for key in entry:
        if key in known:
            continue
        if key == "mvhi":
            raise InputError(
                "there is no key `mvhi`: motion at output size is recognised from its file's size"
            )
        if key in _TOP_KEYS + _FRAME_KEYS:
            raise InputError(f"`{key}` belongs {'at the top level' if key in _TOP_KEYS else 'in each frame'}")
        nearest = difflib.get_close_matches(key[:40].lower(), known, 1, cutoff=0.5)
        advice = f"did you mean `{nearest[0]}`?" if nearest else f"the keys are {', '.join(known)}"
        raise InputError(f"unknown key `{key:.40}`; {advice}")
    for key in required:
        if key not in entry:
            raise InputError(f"the key `{key}` is missing")


def _wrong(entry: dict[str, Any], key: str, expected: str) -> InputError:
    return InputError(f"`{key}` must be {expected}, not {json.dumps(entry[key], ensure_ascii=False):.60}")


def _spelled(size: Size) -> str:
    return f"{size[0]}×{size[1]}"


def _is_number(value: Any, limit: float = _LARGEST_NUMBER) -> bool:
    return type(value) in (int, float) and abs(value) <= limit


def _pair(entry: dict[str, Any], key: str, expected: str, limit: float = _LARGEST_NUMBER) -> Pair:
    pair = entry.get(key, [0, 0])
    if not isinstance(pair, list) or len(pair) != 2 or not all(_is_number(each, limit) for each in pair):
        raise _wrong(entry, key, expected)
    return float(pair[0]), float(pair[1])


def _size(entry: dict[str, Any], key: str, least: int, most: int) -> Size:
    expected = f"[width, height], whole numbers from {least} to {most}"
    width, height = _pair(entry, key, expected, most)
    if min(width, height) < least or width % 1 or height % 1:
        raise _wrong(entry, key, expected)
    return int(width), int(height)


def _flag(entry: dict[str, Any], key: str, *, default: bool) -> bool:
    flag = entry.get(key, default)
    if not isinstance(flag, bool):
        raise _wrong(entry, key, "true or false")
    return flag


def _frame(entry: Any, folder: Path, output: Size, rules: FrameRules, *, is_first: bool) -> Entry:
    _check_keys(entry, _FRAME_KEYS, required=_ROLES[:2])
    if entry.get("bits", 16) not in (16, 32):
        raise _wrong(entry, "bits", "16 or 32")
    for key in GIVEN_EXPOSURE:
        if key in entry and not (_is_number(entry[key]) and entry[key] > 0):
            raise _wrong(entry, key, "a positive number")
        if rules.is_k and entry.get(key, 1) < 1 / LARGEST_FACTOR:
            raise _wrong(entry, key, f"at least {1 / LARGEST_FACTOR:g}")
    if not _is_number(entry.get("sharpness", 0)):
        raise _wrong(entry, "sharpness", "a finite number")

    images = {role: _image(entry, role, folder) for role in _ROLES if role in entry}
    _check_distinct(images)
    render = _render_size(entry, images, output, rules)
    sizes = dict.fromkeys(images, render)
    if images["motion"].covers(output) and not ("depth" in images and images["motion"].covers(render)):
        sizes = {"color": render, "motion": output}  # The depth is not read.
    for role, size in sizes.items():
        if not images[role].covers(size):
            raise InputError(_misfit(images[role], role, size, output))
    if sizes["motion"] != output and "depth" not in images:
        raise InputError("the key `depth` is missing; only motion at output size needs none")

    reset = _flag(entry, "reset", default=is_first)
    if is_first and not reset:
        raise InputError("the first frame has no history, so its `reset` must be true or left out")
    # The file's scale leads to output pixels, and the engine's to those of the motion's image.
    scale = _pair(entry, "motion_scale", "[x, y], finite numbers within ±1e9")
    to_own = tuple(
        each * own / whole for each, own, whole in zip(scale, sizes["motion"], output, strict=True)
    )
    settings = {
        "jitter": _pair(entry, "jitter", _JITTER),
        "reset": reset,
        "motion_scale": to_own if any(scale) else (1.0, 1.0),
        "motion_offset": _pair(entry, "motion_offset", "[x, y], finite numbers within ±1e9"),
        "depth_inverted": _flag(entry, "depth_inverted", default=True),
    }
    if rules.is_k:  # The file's exposure is always a given one.
        settings |= {key: entry.get(key, 1) for key in GIVEN_EXPOSURE} | {"sharpness": entry.get("sharpness")}
    return Entry(sizes, images, settings)


def _check_jitter(entry: dict[str, Any]) -> None:
    if max(map(abs, _pair(entry, "jitter", _JITTER))) > 0.5:
        raise InputError(f"{_wrong(entry, 'jitter', _JITTER)}; `d4r verify` on this file says what to change")


def _image(entry: dict[str, Any], role: str, folder: Path) -> _Image:
    text = entry[role]
    if not isinstance(text, str) or not text:
        raise _wrong(entry, role, "a file's name")
    exr = _EXR_NAME.fullmatch(text)
    name = (exr[1] if exr else text).replace("\\", "/")  # Windows writes backslashes.
    # macOS may list an accented name in another form than the one that its copy elsewhere has.
    paths = [folder / each for each in (name, normalize("NFC", name), normalize("NFD", name))]
    path = next(filter(Path.is_file, paths), None)
    if path is None:
        raise InputError(f"`{role}` names {paths[0]}, but there is no such file")
    if exr:
        return find_image(path, exr[2] or "", role, LARGEST_OUTPUT)
    return RawImage(path, IMAGES[role].channels, 32 if role == "depth" else int(entry.get("bits", 16)))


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


def _render_size(entry: dict[str, Any], images: dict[str, _Image], output: Size, rules: FrameRules) -> Size:
    least = rules.smallest_render
    exrs = {role: image for role, image in images.items() if isinstance(image, ExrImage)}
    # Motion may have the output's size, so it is the last to be asked.
    exr = exrs.get("color") or exrs.get("depth") or exrs.get("motion")
    if "render" in entry:
        render, origin = _size(entry, "render", least, rules.largest_output), "`render`"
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
