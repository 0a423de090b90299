"""Element-wise functions, products and reductions of views."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from d4r.errors import InputError
from d4r.formats.graphs.infer_lengths import Trial
from d4r.formats.graphs.layouts import Layouts
from d4r.formats.graphs.recognise_activations import Spellings
from d4r.formats.graphs.views import (
    Array,
    Operand,
    View,
    counted,
    joined,
)
from d4r.graph import Conv
from d4r.graph.ops import MAX_CHANNELS


class Views(Layouts):
    """All the array operations that importers have."""

    def __init__(self, channels: int, declared: Trial | None) -> None:
        super().__init__(channels, declared)
        self._spellings = Spellings(self.net)

    def apply(self, function: str, view: View) -> View:
        return view._replace(tensor=self._spellings.simplest(self.net.apply(function, view.tensor)))

    def combine(self, function: str, first: Operand, second: Operand) -> View:
        """Apply a function with NumPy's broadcasting. One operand may be a constant, the same everywhere."""
        rank = max(each.rank if isinstance(each, View) else each.ndim for each in (first, second))
        operands = [_ranked(each, rank) for each in (first, second)]
        views = [each for each in operands if isinstance(each, View)]
        grids = [each.channels if isinstance(each, View) else each for each in operands]
        dimensions = []
        for axis in range(rank):
            spatial = {joined([each.dimensions[axis]])[0] for each in views if each.is_spatial(axis)}
            counts = {grid.shape[axis] for grid in grids}
            fits = len(spatial) <= 1 and len(counts - {1}) <= 1
            for each, grid in zip(operands, grids, strict=True):
                is_spatial = isinstance(each, View) and each.is_spatial(axis)
                fits &= is_spatial or not spatial or grid.shape[axis] == 1
            if not fits:
                raise InputError(
                    "its operands do not fit together, or one is a constant that varies over the picture"
                )
            dimensions.append(spatial.pop() if spatial else counted(max(counts)))
        digits = [digit for each in dimensions for digit in each if digit.axis != "c"]
        if len(set(digits)) < len(digits) or any(digit.count for digit in digits):
            raise InputError("its operands are laid out differently")
        result = View("", tuple(dimensions))
        if math.prod(np.broadcast_shapes(*(grid.shape for grid in grids))) > MAX_CHANNELS:
            raise InputError(f"it would have more than {MAX_CHANNELS} channels")

        def widened(operand: Operand, grid: Array) -> Any:
            values = grid.ravel() if grid.size == 1 else np.broadcast_to(grid, result.channels.shape).ravel()
            return self.net.pick(operand.tensor, values.tolist()) if isinstance(operand, View) else values

        tensor = self.net.combine(function, *map(widened, operands, grids))
        return result._replace(tensor=self._spellings.simplest(tensor))

    def dense(self, view: View, weight: Array, bias: Array | None = None) -> View:
        """Multiply along the last axis by an [output][input] matrix."""
        if not view.rank or view.is_spatial(-1):
            raise InputError("d4r multiplies only a pixel's channels by a matrix; this is not convolutional")
        rows = view.channels.size // view.channels.shape[-1]
        if rows * len(weight) > MAX_CHANNELS:
            raise InputError(f"it would have more than {MAX_CHANNELS} channels")
        kernel = np.tile(weight, (rows, 1))[:, :, None, None]
        tensor = self.net.add(Conv(kernel, None if bias is None else np.tile(bias, rows), rows), view.tensor)
        return View(tensor, (*view.dimensions[:-1], counted(len(weight))))

    def _named(self, view: View, axes: Iterable[int]) -> tuple[list[str], int]:
        """The graph's names for some axes, and how many groups of channels they leave apart."""
        chosen = {view.axis(axis) for axis in axes}
        names = sorted({digit.axis for axis in chosen for digit in view.dimensions[axis]} - {"c"})
        counts = [(axis in chosen, count) for axis, count in enumerate(view.channels.shape) if count > 1]
        if sorted(counts, key=lambda each: each[0]) != counts or any(
            d.count and d.axis != "c" for d in view.digits
        ):
            raise InputError("it works across a part of the channels or pixels that d4r cannot single out")
        groups = math.prod(count for is_chosen, count in counts if not is_chosen)
        return [*names, "channels"] if groups == 1 < view.channels.size else names, groups

    def reduce(self, view: View, function: str, axes: Sequence[int], *, keeps: bool = True) -> View:
        chosen = set(map(view.axis, axes))
        last = self.transpose(view, sorted(range(view.rank), key=chosen.__contains__))
        names, groups = self._named(last, range(view.rank - len(chosen), view.rank))
        tensor = self.net.reduce(last.tensor, function, *names)
        size = self.net.channels(tensor) // groups
        if size > 1 and function in ("mean", "sum"):
            share = 1 / size if function == "mean" else 1
            tensor = self.net.add(
                Conv(np.full((groups, size, 1, 1), share, np.float32), groups=groups), tensor
            )
        elif size > 1:
            members = [self.net.pick(tensor, range(member, groups * size, size)) for member in range(size)]
            tensor = functools.reduce(functools.partial(self.net.apply, function), members)
        kept = (
            () if at in chosen else each
            for at, each in enumerate(view.dimensions)
            if keeps or at not in chosen
        )
        return View(tensor, tuple(kept))

    def normalise(self, view: View, epsilon: float, axes: Sequence[int]) -> View:
        names, groups = self._named(view, axes)
        return view._replace(
            tensor=self.net.normalise(view.tensor, epsilon, *names, groups=groups if groups > 1 else None)
        )

    def softmax(self, view: View, axes: Sequence[int]) -> View:
        powers = self.apply("exp", self.combine("sub", view, self.reduce(view, "max", axes)))
        return self.combine("div", powers, self.reduce(powers, "sum", axes))


def _ranked(operand: Operand, rank: int) -> Operand:
    if isinstance(operand, View):
        return operand._replace(dimensions=((),) * (rank - operand.rank) + operand.dimensions)
    # Exporters sometimes write out what broadcasting would have done.
    for axis in range(operand.ndim):
        if (
            operand.size
            and (operand == (first := operand.take([0], axis))).all()
            and operand.ndim - axis <= 2 < operand.ndim
        ):
            operand = first
    return operand.reshape((1,) * (rank - operand.ndim) + operand.shape)
