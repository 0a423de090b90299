"""Everything in a capture as plain data, with whatever is wrong with it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from d4r.captures.capture import Capture
from d4r.captures.dumps import FORMATS, BufferDump, Dump, ImageDump
from d4r.captures.k_parameters import parameter_block
from d4r.captures.kernels import HANDLE
from d4r.captures.launch import CapturedLaunch, NotRecordedError
from d4r.captures.weights import read_model
from d4r.errors import InputError


class Survey:
    """Damage in one place does not keep the rest from being listed."""

    def __init__(self, capture: Capture) -> None:
        self.problems: list[str] = []
        """Messages about damage."""
        self.gaps: list[str] = []
        """Messages about what even a sound capture may lack."""
        preset = None
        with self._noting():
            preset = capture.preset()
        recorded = {dump for launch in capture.launches for dump in launch.dumps.values()}
        self.report: dict[str, Any] = {
            "name": capture.name,
            "preset": preset,
            "frames": capture.frames,
            "launches": [self._launch(launch) for launch in capture.launches],
            "other_dumps": [self._dump(dump) for dump in capture.dumps if dump not in recorded],
            "gaps": self.gaps,
            "problems": self.problems,
        }
        if preset == "K":
            self.problems[:] = [f"preset K: {each}" for each in self.problems]
        if preset == "K" and not self.problems:
            with self._noting(is_damage=False):  # A capture that gives no model may still be replayed.
                read_model(capture)

    @contextmanager
    def _noting(self, *, is_damage: bool = True) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            noted = self.problems if is_damage and not isinstance(error, NotRecordedError) else self.gaps
            if str(error) not in noted:
                noted.append(str(error))

    def _launch(self, launch: CapturedLaunch) -> dict[str, Any]:
        entry = {key: getattr(launch, key) for key in ("number", "frame", "stage", "kernel")}
        with self._noting():
            manifest = launch.manifest
            entry |= {key: getattr(manifest, key) for key in ("grid", "block", "shared_bytes")}
            entry["argument_bytes"] = len(launch.arguments)
            offsets = sorted({*manifest.pointers, *manifest.handles, *launch.dumps})
            entry["resources"] = [self._resource(launch, offset) for offset in offsets]
            entry["arguments"] = {
                name: launch[name] for name, (_, form) in launch.layout.items() if form != HANDLE
            }
            if block := parameter_block(launch):
                entry["parameters"] = {field.name: field.value for field in block}
                entry["parameter_block"] = b"".join(field.content for field in block).hex()
        return entry

    def _resource(self, launch: CapturedLaunch, offset: int) -> dict[str, Any]:
        manifest, dump = launch.manifest, launch.dumps.get(offset)
        entry: dict[str, Any] = {
            "offset": offset,
            "role": next((name for name, place in launch.layout.items() if place == (offset, HANDLE)), None),
            "kind": "pointer" if offset in manifest.pointers else manifest.handles.get(offset, "unlisted"),
            "dump": dump and self._dump(dump),
        }
        if pointer := manifest.pointers.get(offset):
            allocation = manifest.allocations.get(pointer.allocation)
            entry |= pointer._asdict() | {"allocation_bytes": allocation and allocation.size}
            with self._noting(is_damage=allocation is not None):
                launch.allocation_path(launch.pointer(offset).allocation)
        if isinstance(dump, BufferDump):
            with self._noting():
                launch.check_buffer(dump)
        return entry

    def _dump(self, dump: Dump) -> dict[str, Any]:
        entry: dict[str, Any] = {"file": dump.path.name}
        if isinstance(dump, ImageDump):
            form = FORMATS.get(dump.format)
            entry |= {key: getattr(dump, key) for key in ("width", "height", "channels", "format")}
            entry["format_name"] = form.name if form else "unknown"
            with self._noting(is_damage=form is not None):
                dump.check()
        return entry
