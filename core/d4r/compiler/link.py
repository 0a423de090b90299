"""Turns a plan and a tiling into an executable: dispatches, the copies between layouts, and buffers."""

import struct
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import compress
from typing import NamedTuple

import numpy as np

from d4r.compiler.buffers import Need, View, assign, assign_like
from d4r.compiler.plan import BINDING_ALIGNMENT, Placed, Plan, Stage, Stored, packed
from d4r.compiler.signature import ArraySpec, Signature
from d4r.compiler.tiling import Cut, Part, Tiling
from d4r.executable import Crop, Dispatch, Executable, Port, Range, Role, Segment, Shader, Tile
from d4r.graph.shapes import Grid, Size
from d4r_kernels.copy import Copy
from d4r_kernels.frame import frame_bytes, frame_fields
from d4r_kernels.headroom import CheckHeadroom
from d4r_kernels.index import round_up
from d4r_kernels.tensors import Features, Picture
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

    @property
    def varies(self) -> bool:
        return len(self.sizes) > 1

    @property
    def ranges(self) -> list[tuple[Need, int, int]]:
        """Each of the kernel's buffers has a need, an offset and a size, which is 0 for all of it."""
        bound = (self.bindings[each.name] for each in self.kernel.buffers)
        return [(each, 0, 0) if isinstance(each, Need) else each for each in bound]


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
    like: Executable | None = None,
) -> Executable:
    """It has the buffers of `like`, if that does the same at another size."""
    return _Linker(plan, signature, tiling, target).executable(shader, batch_flops, like)


def _block(entries: Iterable[Sequence[int]]) -> bytes:
    words = [word & 0xFFFFFFFF for entry in entries for word in entry]
    return struct.pack(f"<{len(words)}I", *words)


class _Linker:
    def __init__(self, plan: Plan, signature: Signature, tiling: Tiling, target: Target) -> None:
        self._plan, self._tiling, self._target = plan, tiling, target
        graph, arrays = plan.graph, dict(signature.arrays)
        self._arrays = {plan.stored[name]: spec for name, spec in arrays.items() if name in plan.stored}
        self._weights = Need("weights", len(plan.weights[0]), plan.weights[0])
        self._watched = {each: at for at, each in enumerate(plan.stages, 1) if signature.watches}
        self._common = {
            "frame": Need("values", frame_bytes(len(graph.value_names))),
            "overflow": Need("overflow", round_up(4 + 4 * len(self._watched), 16)),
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
        parts, draft = list(self._tiling.parts(cut)), _Draft([], [], {}, {})
        windows = self._windows = dict(self._state)
        copied = self._connect(cut, parts, draft)
        for stage in cut.steps:
            assert isinstance(stage, Stage)
            for stored in (each for each in (*stage.reads, *stage.results) if each not in windows):
                windows[stored] = self._in_layout(stored, stored.grid.size(cut.window))
                if stored in stage.reads:
                    outside, crops = copied[stored]
                    draft.launches.append(self._copy(stored, outside, windows[stored], crops))
            draft.launches.extend([*self._watches(stage), self._stage(stage, cut, parts)])
            for stored in (each for each in stage.results if each in copied):
                draft.launches.append(self._copy(stored, windows[stored], *copied[stored]))
        if parts[1:] or draft.uploads or draft.downloads:
            draft.tiles.extend(self._tiles(cut, parts, draft.launches))
        return draft

    def _connect(
        self, cut: Cut, parts: Sequence[Part], draft: _Draft
    ) -> dict[Stored, tuple[View, list[Crop]]]:
        """Find where each tensor that enters or leaves a segment lies outside it.

        Those that kernels can use in place become windows. The others are returned, with each tile's crop.
        """
        copied = {}
        for at, stored in enumerate((*cut.reads, *cut.writes)):
            size, is_read = stored.grid.size(cut.window), at < len(cut.reads)
            whole = Crop((0, 0), size, (0, 0))
            if stored in self._tiling.on_host:
                plain = ArraySpec(stored.tensor.element, stored.tensor.pixel_elements)
                view, crops = View.of_array(Need("scratch"), self._arrays.get(stored, plain), size), [whole]
                (draft.uploads if is_read else draft.downloads)[self._name(stored)] = view
            elif is_read:
                view, crops = self._homes[stored], [Crop(part.origins[at], size, (0, 0)) for part in parts]
            else:
                view, crops = self._homes[stored], [part.crops[at - len(cut.reads)] for part in parts]
            if crops == [whole] and view.can_hold(stored.tensor, size):
                self._windows[stored] = View.of_tensor(view.need, stored.tensor, size)
            else:
                copied[stored] = view, crops
        return copied

    def _tiles(self, cut: Cut, parts: Sequence[Part], launches: Sequence[_Launch]) -> Iterator[Tile]:
        uploaded, downloaded = (
            [each in self._tiling.on_host for each in side] for side in (cut.reads, cut.writes)
        )
        varying = [launch.sizes for launch in launches if launch.varies]
        for number, part in enumerate(parts):
            sizes = packed(blocks[number] for blocks in varying)[0]
            yield Tile(
                sizes,
                tuple(compress(part.origins, uploaded)),
                tuple(compress(part.crops, downloaded)),
                part.band,
            )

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
            **{
                name: (self._weights, offsets[stage, name], round_up(len(data), BINDING_ALIGNMENT))
                for name, data in stage.data.items()
            },
            **{name: self._windows[stored].need for name, stored in stage.bindings.items()},
        }
        return _Launch(stage.name, stage.schedule.kernel, bindings, grid, sizes, stage.flops(cut.window))

    def _watches(self, stage: Stage) -> Iterator[_Launch]:
        for stored in stage.reads if self._watched else ():
            if isinstance(stored.tensor, Features | Picture) and stored.tensor.element == "float32":
                view, schedule = (
                    self._windows[stored],
                    CheckHeadroom(self._target, replace(stored.tensor, slot=1)),
                )
                grid = schedule.grid(*view.size)
                sizes = _block([(*grid, 0), (*view.size, view.pitch, 0), (self._watched[stage], 0, 0, 0)])
                bindings = {"overflow": self._common["overflow"], schedule.tensor.binding: view.need}
                yield _Launch(f"watch {stage.name}", schedule.kernel, {**bindings}, grid, [sizes])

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

    def executable(
        self, shader: Callable[[Kernel], Shader], batch_flops: float, like: Executable | None
    ) -> Executable:
        plan, drafts = self._plan, self._drafts
        _bind_sizes(drafts)
        moments = list(self._moments())
        if like and (known := self._numbers_in(like)).keys() == {need for each in moments for need in each}:
            numbers, buffers = assign_like(known, like.buffers)
        else:
            numbers, buffers = assign(moments)
        kernels = plan.kernels | {each.kernel.key: each.kernel for draft in drafts for each in draft.launches}
        shaders = {key: number for number, key in enumerate(kernels)}

        def dispatch(launch: _Launch) -> Dispatch:
            bindings = tuple(
                Range(numbers[need], offset, size or buffers[numbers[need]].size)
                for need, offset, size in launch.ranges
            )
            return Dispatch(launch.label, shaders[launch.kernel.key], bindings, launch.grid, launch.flops)

        def ports(views: Mapping[str, View]) -> tuple[Port, ...]:
            return tuple(view.port(name, numbers[view.need]) for name, view in views.items())

        def segment(draft: _Draft) -> Segment:
            batches = _batches(map(dispatch, draft.launches), batch_flops)
            return Segment(batches, tuple(draft.tiles), ports(draft.uploads), ports(draft.downloads))

        state = {
            name: numbers[self._state[plan.stored[name]].need]
            for pair in plan.graph.state.items()
            for name in pair
        }
        is_whole = len(drafts) == 1 and not drafts[0].tiles
        tensors = {name: self._windows[each] for name, each in plan.stored.items() if each in self._windows}
        return Executable(
            shaders=tuple(map(shader, kernels.values())),
            buffers=buffers,
            setup=tuple(self._setup(shaders, numbers)),
            inputs=ports(self._ends("input")),
            segments=tuple(map(segment, drafts)),
            outputs=ports(self._ends("output")),
            boundaries=tuple(self._boundaries()),
            values=tuple(frame_fields(plan.graph.value_names)) if self._common["frame"] in numbers else (),
            twins=tuple(dict.fromkeys((state[a], state[b]) for a, b in plan.graph.state.items())),
            tensors=ports(tensors) if is_whole else (),
            watched=tuple(each.name for each in self._watched),
            can_resume=all(view.need.role == "input" for view in self._homes.values()),
        )

    def _numbers_in(self, other: Executable) -> dict[Need, int]:
        """Return the buffer that another executable has for each need, if it has the same launches."""
        launches = [each for draft in self._drafts for each in draft.launches]
        theirs = [each for segment in other.segments for batch in segment.batches for each in batch]
        outline = [(each.label, len(each.kernel.buffers)) for each in launches]
        if outline != [(each.label, len(each.bindings)) for each in theirs]:
            return {}
        return {
            need: bound.buffer
            for launch, dispatch in zip(launches, theirs, strict=True)
            for (need, _, _), bound in zip(launch.ranges, dispatch.bindings, strict=True)
        }

    def _moments(self) -> Iterator[list[Need]]:
        """Yield the needs of each moment in a frame.

        What a segment takes from outside, or leaves there, must last through all of its tiles.
        """
        homes = {view.need for view in self._homes.values()}
        for draft in self._drafts:
            own = [[need for need, _, _ in each.ranges] for each in draft.launches]
            lasting = [need for needs in own for need in needs if need in homes] if draft.tiles[1:] else []
            yield lasting + [view.need for view in draft.uploads.values()]
            yield from own
            yield lasting + [view.need for view in draft.downloads.values()]
        yield list(self._pools.values())

    def _ends(self, role: Role) -> dict[str, View]:
        homes = ((each.name, self._homes.get(each)) for each in self._arrays)
        return {name: view for name, view in homes if view and view.need.role == role}

    def _setup(self, shaders: Mapping[str, int], numbers: Mapping[Need, int]) -> Iterator[Dispatch]:
        for stage in self._plan.stages:
            for schedule, start, vectors in stage.schedule.preparations:
                offset = self._plan.weights[1][stage, "weights"] + 16 * start
                weights = Range(numbers[self._weights], offset, 16 * vectors)
                yield Dispatch(
                    stage.name, shaders[schedule.kernel.key], (weights,), schedule.grid(vectors, 1)
                )

    def _boundaries(self) -> Iterator[Port]:
        for each in (each for cut in self._tiling.cuts for each in cut.writes):
            if each in self._tiling.on_host and each not in self._arrays:
                shape = (*self._tiling.size(each)[::-1], each.tensor.pixel_elements)
                yield Port(self._name(each), each.tensor.element, shape, -1)


def _bind_sizes(drafts: Sequence[_Draft]) -> None:
    """Give each launch its `sizes`: from the tile's buffer if they vary, and else from the constants."""

    def bind(launches: Sequence[_Launch], need: Need) -> bytes:
        content, offsets = packed(each.sizes[0] for each in launches)
        need.size = max(need.size, len(content))
        for each, offset in zip(launches, offsets, strict=True):
            each.bindings["sizes"] = (need, offset, len(each.sizes[0]))
        return content

    constants, tile = Need("constants"), Need("tile")
    constants.content = bind(
        [each for draft in drafts for each in draft.launches if not each.varies], constants
    )
    for draft in drafts:
        bind([each for each in draft.launches if each.varies], tile)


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
