"""The keys of a frames.json, and what each may hold. docs/temporal.md explains them."""

import json
from collections import Counter
from pathlib import Path
from typing import Annotated, Any, TypeVar, get_args

import msgspec
from msgspec import Meta

from d4r.errors import InputError, did_you_mean

_MAX_BYTES = 64 << 20
JITTER = "[x, y] in render pixels, from -0.5 to 0.5"
SIZE = "[width, height], whole numbers"

_Number = Annotated[float, Meta(ge=-1e9, le=1e9)]
_Whole = Annotated[_Number, Meta(multiple_of=1)]
_Name = Annotated[str, Meta(min_length=1)]
_A_NAME, _A_FLAG = Meta(description="a file's name"), Meta(description="true or false")
_Pair = Annotated[tuple[_Number, _Number], Meta(description="[x, y], finite numbers within ±1e9")]
_Factor = Annotated[float, Meta(gt=0, le=1e9, description="a positive number")]


class Listing(msgspec.Struct, forbid_unknown_fields=True):
    output: Annotated[tuple[_Whole, _Whole], Meta(description=SIZE)]
    frames: Annotated[list[Any], Meta(min_length=1, description="a list of at least one frame")]


class ListedFrame(msgspec.Struct, forbid_unknown_fields=True):
    color: Annotated[_Name, _A_NAME]
    motion: Annotated[_Name, _A_NAME]
    depth: Annotated[_Name | None, _A_NAME] = None
    render: Annotated[tuple[_Whole, _Whole] | None, Meta(description=SIZE)] = None
    bits: Annotated[float, Meta(ge=16, le=32, multiple_of=16, description="16 or 32")] = 16
    jitter: Annotated[tuple[_Number, _Number], Meta(description=JITTER)] = (0.0, 0.0)
    motion_scale: _Pair = (0.0, 0.0)
    motion_offset: _Pair = (0.0, 0.0)
    depth_inverted: Annotated[bool, _A_FLAG] = True
    reset: Annotated[bool | None, _A_FLAG] = None
    color_exposure: _Factor = 1.0
    history_exposure_ratio: _Factor = 1.0
    network_exposure_scale: _Factor = 1.0
    sharpness: Annotated[_Number | None, Meta(description="a finite number")] = None


_Part = TypeVar("_Part", Listing, ListedFrame)


def read_listing(path: Path) -> Listing:
    if not path.exists():
        raise InputError("there is no such file")
    with path.open("rb") as file:
        content = file.read(_MAX_BYTES + 1)
    if len(content) > _MAX_BYTES:
        raise InputError(f"it is larger than {_MAX_BYTES >> 20} MiB")
    try:  # Given bytes, the parser tells UTF-8, UTF-16 and UTF-32 apart, and skips a byte-order mark.
        return checked(json.loads(content, object_pairs_hook=_without_repeats), Listing)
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


def checked(given: Any, kind: type[_Part]) -> _Part:
    try:
        return msgspec.convert(given, kind)
    except (msgspec.ValidationError, UnicodeEncodeError):
        raise _refusal(given, kind) from None


def wrong(key: str, expected: str, value: object) -> InputError:
    return InputError(f"`{key}` must be {expected}, not {json.dumps(value, ensure_ascii=False):.60}")


def _refusal(given: Any, kind: type[msgspec.Struct]) -> InputError:
    """Find the first key at fault, and say in the file's own terms what it needs."""
    fields = {each.name: each for each in msgspec.structs.fields(kind)}
    required = [name for name, each in fields.items() if each.required]
    if not isinstance(given, dict):
        return InputError(f"it must be an object with the keys {', '.join(required)}")
    for key, value in given.items():
        if key not in fields:
            return InputError(_unknown(key, list(fields)))
        try:
            msgspec.convert(value, fields[key].type)
        except msgspec.ValidationError:
            return wrong(key, get_args(fields[key].type)[-1].description, value)
    return InputError(f"the key `{next(key for key in required if key not in given)}` is missing")


def _unknown(key: str, known: list[str]) -> str:
    if key == "mvhi":
        return "there is no key `mvhi`: motion at output size is recognised from its file's size"
    for kind, place in ((Listing, "at the top level"), (ListedFrame, "in each frame")):
        if key in kind.__struct_fields__:
            return f"`{key}` belongs {place}"
    return f"unknown key `{key:.40}`" + did_you_mean(key, known, f"the keys are {', '.join(known)}")
