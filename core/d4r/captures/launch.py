"""One recorded launch. Its files are read when they are needed, so damage elsewhere does not stop it."""

import struct
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from d4r.captures.dumps import BufferDump, Dump, ImageDump, check_length
from d4r.captures.kernels import HANDLE, recognise
from d4r.captures.manifest import MAX_MANIFEST_BYTES, Manifest, Pointer, parse_manifest
from d4r.errors import InputError, error_context
from d4r.formats.archive import check_size

_MAX_ARGUMENT_BYTES = 1 << 16


class NotRecordedError(InputError):
    """Something that `dump/` lacks, as that of a sound capture may."""


def _read_part(path: Path, start: int, size: int, what: str) -> bytes:
    length = path.stat().st_size
    if start + size > length:
        raise InputError(f"{path} has {length} bytes, too few for {what}: {size} bytes from byte {start}")
    with error_context(path):
        check_size(size)
    with path.open("rb") as file:
        file.seek(start)
        return file.read(size)


class Finisher(NamedTuple):
    """A launch that follows another under the same name plus `_post1`, `_post2` and so on."""

    number: int
    dumps: Sequence[Dump]


class CapturedLaunch:
    def __init__(self, folder: Path, number: int, kernel: str, turn: int, dumps: Sequence[Dump]) -> None:
        """`turn` counts the recorded launches of the same role before this one."""
        self.folder = folder
        self.number = number
        self.kernel = kernel
        self.role, self.layout = recognise(kernel)
        self.frame, place = divmod(turn, len(self.role.stages) if self.role else 1)
        self.stage = self.role.stages[place] if self.role else None
        self.dumps = {dump.offset: dump for dump in dumps}
        self.finishers: list[Finisher] = []
        """A replacement kernel may leave its result to these launches, which are in order."""
        self.manifest_path = folder / "manifest.txt"
        self.arguments_path = folder / "args.bin"

    @property
    def preset(self) -> str | None:
        return self.role.preset if self.role else None

    @property
    def hdr(self) -> bool:
        return not self.role or self.role.hdr is not False

    @property
    def last_number(self) -> int:
        return self.finishers[-1].number if self.finishers else self.number

    @cached_property
    def manifest(self) -> Manifest:
        path = self.manifest_path
        if not path.is_file():
            raise InputError(f"{path} is missing; copy the capture again")
        with error_context(path):
            if path.stat().st_size > MAX_MANIFEST_BYTES:
                raise InputError("it is too large for a manifest")
            manifest = parse_manifest(path.read_bytes())
            if manifest.kernel != self.kernel:
                raise InputError(f"it names the kernel {manifest.kernel!r:.80}, and its folder another")
            if manifest.argument_bytes > _MAX_ARGUMENT_BYTES:
                raise InputError(f"no kernel takes {manifest.argument_bytes} bytes of arguments")
        return manifest

    @cached_property
    def arguments(self) -> bytes:
        check_length(self.arguments_path, self.manifest.argument_bytes, "its manifest says")
        return self.arguments_path.read_bytes()

    def unpack(self, offset: int, form: str) -> Any:
        """A number, or a tuple of several. `form` is in the notation of `struct`."""
        end = offset + struct.calcsize(f"<{form}")
        if end > len(self.arguments):
            raise InputError(
                f"{self.arguments_path} has {len(self.arguments)} bytes, and its kernel takes at least {end}"
            )
        values = struct.unpack_from(f"<{form}", self.arguments, offset)
        return values if len(values) > 1 else values[0]

    def __getitem__(self, name: str) -> Any:
        return self.unpack(*self.layout[name])

    def offset(self, name: str) -> int:
        return self.layout[name][0]

    def describe(self, offset: int) -> str:
        names = [f" ({name})" for name, (place, _) in self.layout.items() if place == offset]
        return f"argument {offset}{''.join(names)}"

    def unusable(self, name: str, rule: str) -> InputError:
        what = self.describe(self.offset(name))
        return InputError(f"{self.arguments_path}: {what} is {self[name]}, and must be {rule}")

    def find(self, address: int) -> Pointer | None:
        held = self.manifest.allocations.items()
        return next((Pointer(key, address - each.base) for key, each in held if each.holds(address)), None)

    def pointer(self, offset: int) -> Pointer:
        address, what = self.unpack(offset, HANDLE), self.describe(offset)
        pointer = self.manifest.pointers.get(offset) or self.find(address)
        if pointer is None:
            raise InputError(f"{self.arguments_path}: {what} is {address:#x}, outside every allocation")
        if allocation := self.manifest.allocations.get(pointer.allocation):
            stated = allocation.base + pointer.delta
            for path, each in ((self.manifest_path, stated), (self.arguments_path, address)):
                if not allocation.holds(each):
                    raise InputError(
                        f"{path}: the pointer in {what} lies outside its allocation, at byte "
                        f"{each - allocation.base} of the {allocation.size} in alloc-{pointer.allocation}.bin"
                    )
            if stated != address:
                raise InputError(f"{self.manifest_path} and args.bin disagree on the pointer in {what}")
        return pointer

    def allocation_path(self, number: int) -> Path:
        """Return the allocation's file, after checking its length."""
        path = self.folder / f"alloc-{number}.bin"
        if number not in self.manifest.allocations:
            raise InputError(f"{path} is missing: the recorder could not read that allocation")
        check_length(path, self.manifest.allocations[number].size, "its manifest says")
        return path

    def allocation_of(self, name: str) -> Path:
        """Return the file of the allocation that an argument points into."""
        return self.allocation_path(self.pointer(self.offset(name)).allocation)

    def read(self, pointer: Pointer, size: int | None, what: str) -> bytes:
        """Read memory as the launch found it: `size` bytes, or all to the allocation's end."""
        path = self.allocation_path(pointer.allocation)
        return _read_part(path, pointer.delta, size or path.stat().st_size - pointer.delta, what)

    def before(self, name: str, size: int | None = None) -> bytes:
        offset = self.offset(name)
        return self.read(self.pointer(offset), size, self.describe(offset))

    def check_buffer(self, dump: BufferDump) -> None:
        for allocation in self.manifest.allocations.values():
            if allocation.base == dump.base:
                check_length(dump.path, allocation.size, "its allocation has")

    def after(self, name: str, size: int) -> bytes:
        """Read memory as the launch left it, or as the last of its finishers did."""
        offset, address = self.offset(name), self[name]
        if self.finishers and not self.finishers[-1].dumps:
            raise self._not_dumped(name)
        later = [dump for each in reversed(self.finishers) for dump in each.dumps]
        for dump in (*later, *self.dumps.values()):
            if isinstance(dump, BufferDump):
                self.check_buffer(dump)
                if 0 <= address - dump.base < dump.path.stat().st_size:
                    return _read_part(dump.path, address - dump.base, size, self.describe(offset))
        if self.dumps:
            self.pointer(offset)  # A stray pointer is damage, not a gap in the recording.
        raise self._not_dumped(name)

    def image(self, name: str) -> ImageDump:
        dump = self.dumps.get(self.offset(name))
        if not isinstance(dump, ImageDump):
            raise self._not_dumped(name)
        return dump

    def exposure(self, name: str) -> np.float32:
        """The first value of a texture, which may lie over linear memory. A stored 0 means 1."""
        dump = self.dumps.get(self.offset(name))
        if isinstance(dump, BufferDump):
            value = np.frombuffer(_read_part(dump.path, dump.delta, 2, "an exposure"), "<f2")[0]
        else:
            value = self.image(name).read().flat[0]
        return np.float32(value or 1)

    def _not_dumped(self, name: str) -> NotRecordedError:
        what = self.describe(self.offset(name))
        return NotRecordedError(f"dump/ has no file for {what} of launch {self.number}, {self.kernel}")
