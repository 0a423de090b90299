"""The plain value between the compiler and the runtime: all that one frame of one size does on a device.

Buffers and shaders are referred to by their places in the executable's lists. Pairs are x and then y.
"""

import json
import math
import zipfile
from collections.abc import Hashable
from dataclasses import asdict, dataclass, is_dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from d4r.files import replacing
from d4r_shaders import MatrixUnits

Pair = tuple[int, int]

Role = Literal["weights", "constants", "state", "scratch", "tile", "input", "output", "values", "overflow"]
"""The host fills `tile` before each tile, and `values` before each frame. It zeroes `overflow` before each
frame, and a kernel sets it if a value leaves the range of f16. `state` lasts from one frame to the next."""

PER_FRAME: tuple[Role, ...] = ("input", "output")
"""Each frame in flight needs its own buffers of these roles."""


class Parameter(NamedTuple):
    """One of a shader's bindings."""

    name: str
    writable: bool
    uniform: bool


class Shader(NamedTuple):
    """A compiled kernel."""

    name: str
    key: str
    workgroup_size: int
    buffers: tuple[Parameter, ...]
    matrix: MatrixUnits | None
    code: bytes


class Allocation(NamedTuple):
    role: Role
    size: int
    content: bytes = b""


class Range(NamedTuple):
    """Some bytes of a buffer."""

    buffer: int
    offset: int
    size: int


class Dispatch(NamedTuple):
    label: str
    shader: int
    bindings: tuple[Range, ...]
    grid: tuple[int, int, int]
    flops: int = 0


@dataclass(frozen=True)
class Port:
    """An array that lies in a buffer, in C order."""

    name: str
    element: str
    """This is NumPy's name for its type."""
    shape: tuple[int, ...]
    buffer: int
    offset: int = 0

    @cached_property
    def size(self) -> int:
        return math.prod(self.shape) * np.dtype(self.element).itemsize


class Crop(NamedTuple):
    """The part of a downloaded window that is kept, and where it goes in the host's array."""

    start: Pair
    size: Pair
    destination: Pair


class Tile(NamedTuple):
    """One run of a segment's dispatches."""

    sizes: bytes
    """The `tile` buffer holds this meanwhile. It says which regions the dispatches cover."""
    origins: tuple[Pair, ...]
    """Each upload's window starts here in the host's array, which repeats beyond its edges."""
    crops: tuple[Crop, ...]
    band: int
    """Several devices may share a frame, each running the tiles of some bands."""


class Segment(NamedTuple):
    """Dispatches that run once for each tile, or just once if there are no tiles."""

    batches: tuple[tuple[Dispatch, ...], ...]
    """Each batch is short enough to be submitted at once."""
    tiles: tuple[Tile, ...] = ()
    uploads: tuple[Port, ...] = ()
    """These are windows on arrays that stay on the host, as the downloads are."""
    downloads: tuple[Port, ...] = ()


@dataclass(frozen=True, eq=False)
class Executable:
    shaders: tuple[Shader, ...]
    buffers: tuple[Allocation, ...]
    setup: tuple[Dispatch, ...]
    """These run once, on the weights."""
    inputs: tuple[Port, ...]
    """These are uploaded whole before the segments, and the outputs are downloaded whole after them."""
    segments: tuple[Segment, ...]
    outputs: tuple[Port, ...]
    boundaries: tuple[Port, ...]
    """These arrays wait on the host between segments. They have no buffer."""
    values: tuple[tuple[str, int, str], ...]
    """Each field of the `values` buffer has a name, an offset and a `struct` format."""
    twins: tuple[Pair, ...]
    """These buffers of state change places on odd frames."""
    tensors: tuple[Port, ...]
    """If there are no tiles, each stored tensor can be found here, with its padding."""
    watched: tuple[str, ...]
    """After its first word, `overflow` has one for each of these stages. A large input sets it."""
    can_resume: bool
    """This is true if nothing but the host's arrays carries over from one tile to the next."""

    @cached_property
    def device_bytes(self) -> int:
        """It takes so much memory with one frame in flight."""
        return sum(each.size for each in self.buffers)

    @cached_property
    def layout(self) -> Hashable:
        """Executables of one layout can take turns in the same buffers. Only those with state share one."""
        if not self.twins:
            return self
        return tuple(each[:2] if each.role == "constants" else each for each in self.buffers)

    @cached_property
    def twin_of(self) -> dict[int, int]:
        return {a: b for pair in self.twins for a, b in (pair, pair[::-1])}

    @cached_property
    def roles(self) -> dict[Role, int]:
        """This gives the last buffer of each role that there is."""
        return {each.role: number for number, each in enumerate(self.buffers)}

    def save(self, path: str | Path) -> None:
        """Write a zip file. Its `executable.json` names another of its files wherever there are bytes."""
        files: dict[bytes, str] = {}

        def plain(value: Any) -> Any:
            if isinstance(value, bytes):
                return files.setdefault(value, f"{len(files)}.bin") if value else None
            if isinstance(value, tuple):
                names = getattr(value, "_fields", None)
                return dict(zip(names, map(plain, value), strict=True)) if names else [*map(plain, value)]
            return asdict(value) if is_dataclass(value) and not isinstance(value, type) else value

        described = {name: plain(getattr(self, name)) for name in self.__dataclass_fields__}
        with replacing(Path(path)) as temporary, zipfile.ZipFile(temporary, "w") as archive:
            archive.writestr("executable.json", json.dumps(described))
            for content, name in files.items():
                archive.writestr(name, content)
