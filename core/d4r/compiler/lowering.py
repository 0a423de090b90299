"""What turning any part of a graph into a stage takes: numbering its tensors, and picking its schedule."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, Protocol

from d4r.compiler.plan import Placed, Stage, Stored
from d4r.errors import InputError
from d4r.graph.shapes import Grid
from d4r_kernels.schedule import AnySchedule, Schedule
from d4r_kernels.tensors import Anchor, Extent, Tensor
from d4r_kernels.texels import Texels
from d4r_shaders import Target


class Picker(Protocol):
    """Takes one of the schedules that fit, which come fastest first."""

    def __call__(self, schedules: Iterable[AnySchedule], /) -> AnySchedule | None: ...


def first(schedules: Iterable[AnySchedule]) -> AnySchedule | None:
    return next(iter(schedules), None)


def picked(pick: Picker, schedules: Iterable[AnySchedule], name: str, target: Target) -> AnySchedule:
    chosen = pick(schedules)
    if chosen is None:
        raise InputError(
            f"layer {name!r} does not fit the device's {target.workgroup_memory} bytes of "
            "workgroup memory; use another device, or the cpu backend"
        )
    return chosen


class Slots:
    """The tensors of one stage, as its kernel sees them."""

    def __init__(self, results: Sequence[Stored]) -> None:
        self._results = tuple(results)
        self._bound: dict[Stored, Tensor] = {}
        self._entries: dict[Stored | Grid | Placed, int] = {}
        self.results = [self.bind(each) for each in results]

    def _slot(self, entry: Stored | Grid | Placed) -> int:
        return self._entries.setdefault(entry, len(self._entries) + 1)

    def extent(self, grid: Grid) -> Extent:
        return Extent(self._slot(grid))

    def anchor(self, grid: Grid, *, with_margin: bool = False) -> Anchor:
        return Anchor(self._slot(Placed(grid, with_margin)))

    def bind(self, stored: Stored) -> Any:
        tensor = replace(stored.tensor, slot=self._slot(stored))
        if isinstance(tensor, Texels):
            written_pools = {getattr(each.tensor, "pool", None) for each in self._results} - {None}
            tensor = replace(tensor, writable=stored in self._results or tensor.pool in written_pools)
        return self._bound.setdefault(stored, tensor)

    def stage(
        self,
        nodes: Iterable[str],
        schedule: Schedule,
        grid: Grid,
        data: dict[str, bytes],
        pixel_flops: int = 0,
    ) -> Stage:
        bindings = {tensor.binding: stored for stored, tensor in self._bound.items()}
        reads = tuple(each for each in self._bound if each not in self._results)
        entries = tuple(self._entries)
        return Stage(tuple(nodes), reads, self._results, grid, pixel_flops, schedule, entries, bindings, data)
