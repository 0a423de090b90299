"""`manifest.txt`: what the recorder found in one launch's arguments."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from d4r.errors import InputError

MAX_MANIFEST_BYTES = 1 << 20

_NUMBER = " ([0-9]{1,20})"
_HEADER = {"kernel": r" (\S+)", "launch": _NUMBER * 7, "args": _NUMBER}
_RECORDS = {
    "alloc": f"{_NUMBER} (0x[0-9a-fA-F]{{1,16}}){_NUMBER}",
    "pointer": _NUMBER * 3,
    "texture": _NUMBER,
    "surface": _NUMBER,
}


class Allocation(NamedTuple):
    base: int
    """The allocation's device address."""
    size: int

    def holds(self, address: int) -> bool:
        return self.base <= address < self.base + self.size


class Pointer(NamedTuple):
    allocation: int
    delta: int
    """The offset from the allocation's start, in bytes."""


@dataclass(frozen=True)
class Manifest:
    kernel: str
    grid: tuple[int, ...]
    block: tuple[int, ...]
    shared_bytes: int
    argument_bytes: int
    allocations: dict[int, Allocation] = field(default_factory=dict)
    """The keys are numbers. One that the recorder failed to read is absent, though pointers name it."""
    pointers: dict[int, Pointer] = field(default_factory=dict)
    """The keys of pointers and handles are the arguments' byte offsets."""
    handles: dict[int, str] = field(default_factory=dict)
    """Each value is `texture` or `surface`."""


def _fields(lines: list[str], place: int, kind: str, pattern: str) -> tuple[str, ...]:
    line = lines[place].strip() if place < len(lines) else ""
    if not (match := re.fullmatch(kind + pattern, line)):
        raise InputError(f"line {place + 1} is not a valid `{kind}` record: {line!r:.60}")
    return match.groups()


def parse_manifest(content: bytes) -> Manifest:
    """Records of unknown kinds are skipped."""
    lines = content.decode("ascii", "replace").splitlines()
    (kernel,), shape, (length,) = (_fields(lines, place, *each) for place, each in enumerate(_HEADER.items()))
    counts = tuple(map(int, shape))
    manifest = Manifest(kernel, counts[:3], counts[3:6], counts[6], int(length))
    for place in range(len(_HEADER), len(lines)):
        kind = lines[place].partition(" ")[0]
        if kind not in _RECORDS:
            continue
        key, *rest = (
            int(each, 16 if "x" in each else 10) for each in _fields(lines, place, kind, _RECORDS[kind])
        )
        if kind == "alloc":
            manifest.allocations[key] = Allocation(*rest)
        elif key + 8 > manifest.argument_bytes:
            raise InputError(f"line {place + 1} names byte {key}, beyond the {length} bytes of arguments")
        elif kind == "pointer":
            manifest.pointers[key] = Pointer(*rest)
        else:
            manifest.handles[key] = kind
    return manifest
