"""Turns a plan and a tiling into an executable: dispatches, the copies between layouts, and buffers."""

import struct
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from d4r.compiler.buffers import Need, View, assign
from d4r.compiler.plan import BINDING_ALIGNMENT, Placed, Plan, Stage, Stored, packed
from d4r.compiler.signature import ArraySpec, Signature
from d4r.compiler.tiling import Cut, Part, Tiling
from d4r.executable import Crop, Dispatch, Executable, Port, Range, Role, Segment, Shader, Tile
from d4r.graph.shapes import Grid, Size
from d4r_kernels.copy import Copy
from d4r_kernels.frame import frame_bytes, frame_fields
from d4r_kernels.index import round_up
from d4r_shaders import Kernel, Target


class _Launch(NamedTuple):
    """A dispatch whose buffers are not yet known."""

    label: str
    kernel: Kernel
    bindings: dict[str, Need | tuple[Need, int, int]]
    grid: tuple[int, int, int]
    sizes: list[bytes]
    """It has one block for all tiles, or one for each."""
    flops: int = 0


class _Draft(NamedTuple):
    """A segment whose buffers are not yet known."""

    launches: list[_Launch]
    tiles: list[Tile]
    uploads: dict[str, View]
    downloads: dict[str, View]


def link(
    plan: Plan,
    signature: Signature,
    tiling: Tiling,
    target: Target,
    shader: Callable[[Kernel], Shader],
    batch_flops: float,
) -> Executable:
    return _Linker(plan, signature, tiling, target).executable(shader, batch_flops)


def _block(entries: Iterable[Sequence[int]]) -> bytes:
    words = [word & 0xFFFFFFFF for entry in entries for word in entry]
    return struct.pack(f"<{len(words)}I", *words)


class _Linker:
    def __init__(self, plan: Plan, signature: Signature, tiling: Tiling, target: Target) -> None:
        self._plan, self._tiling, self._target = plan, tiling, target
        graph, arrays = plan.graph, dict(signature.arrays)
        self._arrays = {plan.stored[name]: spec for name, spec in arrays.items() if name in plan.stored}
        self._weights = Need("weights", len(plan.weights[0]), plan.weights[0])
        self._common = {
            "frame": Need("values", frame_bytes(len(graph.value_names))),
            "overflow": Need("overflow", 16),
        }
        self._pools: dict[str, Need] = {}
        self._homes: dict[Stored, View] = {}
        """Inputs, outputs and the tensors between segments lie here whole, if they are on the device."""
        self._windows: dict[Stored, View] = {}
        """The kernels of the latest segment find each tensor here."""
        for cut in tiling.cuts:
            for each in (*cut.reads, *cut.writes):
                if each not in tiling.on_host and each not in self._homes:
                    self._homes[each] = self._home(each, is_written=each in cut.writes)
        # Both frames' state comes in one order, so that twin pools have one layout.
        self._state = {
            plan.stored[name]: self._in_layout(plan.stored[name], tiling.size(plan.stored[name]), "state")
            for name in (*graph.state, *graph.state.values())
        }
        self._drafts = [self._draft(cut) for cut in tiling.cuts]

    def _home(self, stored: Stored, is_written: bool) -> View:
        size = self._tiling.size(stored)
        if spec := self._arrays.get(stored):
            return View.of_array(Need("output" if is_written else "input"), spec, size)
        return View.of_tensor(Need("scratch"), stored.tensor, size)

    def _in_layout(self, stored: Stored, size: Size, role: Role = "scratch") -> View:
        """Make room for a tensor as kernels want it. Small images may share a pool, and so a binding."""
        need = Need(role)
        if pool := getattr(stored.tensor, "pool", None):
            need = self._pools.setdefault(pool, need)
        return View.of_tensor(need, stored.tensor, size, round_up(need.size, BINDING_ALIGNMENT))

    def _draft(self, cut: Cut) -> _Draft:
        tiling, parts = self._tiling, list(self._tiling.parts(cut))
        draft = _Draft([], [], {}, {})
        windows = self._windows = dict(self._state)
        outside: dict[Stored, View] = {}
        """These are the ends of the copies that the segment needs."""
        moves: dict[Stored, list[Crop]] = {}
        for at, stored in enumerate((*cut.reads, *cut.writes)):
            size, is_read = stored.grid.size(cut.window), at < len(cut.reads)
            whole = Crop((0, 0), size, (0, 0))
            if stored in tiling.on_host:
                spec = self._arrays.get(stored) or ArraySpec(
                    stored.tensor.element, stored.tensor.pixel_elements
                )
                view, crops = View.of_array(Need("scratch"), spec, size), [whole]
                (draft.uploads if is_read else draft.downloads)[self._name(stored)] = view
            elif is_read:
                view, crops = self._homes[stored], [Crop(part.origins[at], size, (0, 0)) for part in parts]
            else:
                view, crops = self._homes[stored], [part.crops[at - len(cut.reads)] for part in parts]
            if crops == [whole] and view.can_hold(stored.tensor, size):
                windows[stored] = View.of_tensor(view.need, stored.tensor, size)
            else:
                outside[stored], moves[stored] = view, crops

        for stage in cut.steps:
            assert isinstance(stage, Stage)
            for stored in (*stage.reads, *stage.results):
                if stored not in windows:
                    windows[stored] = self._in_layout(stored, stored.grid.size(cut.window))
                    if stored in stage.reads:
                        draft.launches.append(
                            self._copy(stored, outside[stored], windows[stored], moves[stored])
                        )
            draft.launches.append(self._stage(stage, cut, parts))
            for stored in (each for each in stage.results if each in outside):
                draft.launches.append(self._copy(stored, windows[stored], outside[stored], moves[stored]))

        if parts[1:] or draft.uploads or draft.downloads:
            varying = [launch.sizes for launch in draft.launches if launch.sizes[1:]]
            for number, part in enumerate(parts):
                origins = (
                    at for at, each in zip(part.origins, cut.reads, strict=True) if each in tiling.on_host
                )
                kept = (
                    crop for crop, each in zip(part.crops, cut.writes, strict=True) if each in tiling.on_host
                )
                sizes = packed(blocks[number] for blocks in varying)[0]
                draft.tiles.append(Tile(sizes, tuple(origins), tuple(kept), part.band))
        return draft

    def _name(self, stored: Stored) -> str:
        """An output may be stored twice: for the steps that read it, and for the user."""
        return stored.name if stored in self._arrays else f"<between> {stored.name}"

    def _stage(self, stage: Stage, cut: Cut, parts: Sequence[Part]) -> _Launch:
        grid = stage.schedule.grid(*stage.grid.size(cut.window))

        def entry(each: Stored | Grid | Placed, part: Part) -> tuple[int, ...]:
            if isinstance(each, Placed):
                origin, whole = part.place.region(each.grid, with_margin=each.with_margin)
                return *origin, *whole
            if isinstance(each, Grid):
                return *each.size(cut.window), 0, 0
            view = self._windows[each]
            return *view.size, view.pitch, view.offset // 4

        is_placed = any(isinstance(each, Placed) for each in stage.entries)
        sizes = [
            _block([(*grid, 0), *(entry(each, part) for each in stage.entries)])
            for part in (parts if is_placed else parts[:1])
        ]
        offsets = self._plan.weights[1]
        bindings: dict[str, Need | tuple[Need, int, int]] = {
            **self._common,
            **{name: (self._weights, offsets[stage, name], len(data)) for name, data in stage.data.items()},
            **{name: self._windows[stored].need for name, stored in stage.bindings.items()},
        }
        return _Launch(stage.name, stage.schedule.kernel, bindings, grid, sizes, stage.flops(cut.window))

    def _copy(self, stored: Stored, source: View, result: View, crops: Sequence[Crop]) -> _Launch:
        is_read = result is self._windows[stored]
        source, result = source.for_copy_to(result)
        wraps = any(
            start < 0 or start + length > whole
            for crop in crops
            for start, length, whole in zip(crop.start, crop.size, source.size, strict=True)
        )
        schedule = Copy(self._target, source.element, result.element, wraps)
        width, height = (max(1, *(crop.size[side] for crop in crops)) for side in range(2))
        grid = schedule.grid(width * result.channels, height)
        y_stride, x_stride, channel_stride = source.strides
        first = source.offset // np.dtype(source.element).itemsize
        sizes = [
            _block(
                [
                    (*grid, 0),
                    (crop.start[0] % source.size[0], crop.start[1] % source.size[1], *source.size),
                    (first, x_stride, y_stride, channel_stride),
                    (*crop.destination, *crop.size),
                    (result.offset // 4, result.pitch, result.channels, source.channels),
                ]
            )
            for crop in crops
        ]
        label = f"copy {'in' if is_read else 'out'} {stored.name}"
        return _Launch(label, schedule.kernel, {"source": source.need, "result": result.need}, grid, sizes)

    def executable(self, shader: Callable[[Kernel], Shader], batch_flops: float) -> Executable:
        plan, drafts = self._plan, self._drafts
        content, offsets = packed(
            each.sizes[0] for draft in drafts for each in draft.launches if not each.sizes[1:]
        )
        constants, fixed = Need("constants", len(content), content), iter(offsets)
        tile = Need("tile", max((len(each.sizes) for draft in drafts for each in draft.tiles[:1]), default=0))
        for draft in drafts:
            varying = iter(packed(each.sizes[0] for each in draft.launches if each.sizes[1:])[1])
            for each in draft.launches:
                need, offset = (tile, next(varying)) if each.sizes[1:] else (constants, next(fixed))
                each.bindings["sizes"] = (need, offset, len(each.sizes[0]))

        def ranges(launch: _Launch) -> list[tuple[Need, int, int]]:
            bound = (launch.bindings[each.name] for each in launch.kernel.buffers)
            return [(each, 0, 0) if isinstance(each, Need) else each for each in bound]

        # What a segment takes from outside, or leaves there, must last through all of its tiles.
        uses: list[list[Need]] = []
        homes = {view.need for view in self._homes.values()}
        for draft in drafts:
            own = [[need for need, _, _ in ranges(each)] for each in draft.launches]
            lasting = [need for needs in own for need in needs if need in homes and draft.tiles[1:]]
            uses.append(lasting + [view.need for view in draft.uploads.values()])
            uses += [*own, lasting + [view.need for view in draft.downloads.values()]]
        uses.append(list(self._pools.values()))
        numbers, buffers = assign(uses)
        kernels = {
            **plan.kernels,
            **{each.kernel.key: each.kernel for draft in drafts for each in draft.launches},
        }
        shaders = {key: number for number, key in enumerate(kernels)}

        def dispatch(launch: _Launch) -> Dispatch:
            bindings = tuple(
                Range(numbers[need], offset, size or buffers[numbers[need]].size)
                for need, offset, size in ranges(launch)
            )
            return Dispatch(launch.label, shaders[launch.kernel.key], bindings, launch.grid, launch.flops)

        def ports(views: Iterable[tuple[str, View]]) -> tuple[Port, ...]:
            return tuple(view.port(name, numbers[view.need]) for name, view in views)

        def ends(role: str) -> tuple[Port, ...]:
            homes = ((each.name, self._homes.get(each)) for each in self._arrays)
            return ports((name, view) for name, view in homes if view and view.need.role == role)

        segments = tuple(
            Segment(
                _batches(map(dispatch, draft.launches), batch_flops),
                tuple(draft.tiles),
                ports(draft.uploads.items()),
                ports(draft.downloads.items()),
            )
            for draft in drafts
        )
        setup = tuple(
            Dispatch(
                stage.name,
                shaders[schedule.kernel.key],
                (
                    Range(
                        numbers[self._weights], plan.weights[1][stage, "weights"] + 16 * start, 16 * vectors
                    ),
                ),
                schedule.grid(vectors, 1),
            )
            for stage in plan.stages
            for schedule, start, vectors in stage.schedule.preparations
        )
        boundaries = tuple(
            Port(
                self._name(each),
                each.tensor.element,
                (*self._tiling.size(each)[::-1], each.tensor.pixel_elements),
                -1,
            )
            for cut in self._tiling.cuts
            for each in cut.writes
            if each in self._tiling.on_host and each not in self._arrays
        )
        twins = dict.fromkeys(
            (numbers[self._state[plan.stored[a]].need], numbers[self._state[plan.stored[b]].need])
            for a, b in plan.graph.state.items()
        )
        is_whole = len(segments) == 1 and not segments[0].tiles
        return Executable(
            shaders=tuple(map(shader, kernels.values())),
            buffers=buffers,
            setup=setup,
            inputs=ends("input"),
            segments=segments,
            outputs=ends("output"),
            boundaries=boundaries,
            values=tuple(frame_fields(plan.graph.value_names)) if self._common["frame"] in numbers else (),
            twins=tuple(twins),
            tensors=ports(
                (name, self._windows[each])
                for name, each in plan.stored.items()
                if is_whole and each in self._windows
            ),
            can_resume=all(view.need.role == "input" for view in self._homes.values()),
        )


def _batches(dispatches: Iterable[Dispatch], most_flops: float) -> tuple[tuple[Dispatch, ...], ...]:
    batches: list[list[Dispatch]] = [[]]
    flops = 0
    for each in dispatches:
        if flops and flops + each.flops > most_flops:
            batches.append([])
            flops = 0
        batches[-1].append(each)
        flops += each.flops
    return tuple(map(tuple, batches))
