"""Reshapes, transposes, slices and joins of views.

The first two only change the view, until they amount to a pixel shuffle, an unshuffle or a new order of
channels. So those are found however an exporter spelt them.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from d4r.errors import InputError
from d4r.formats.graphs.infer_lengths import SizeInference, Trial
from d4r.formats.graphs.overhangs import Overhangs
from d4r.formats.graphs.views import (
    MAX_RANK,
    Array,
    Digit,
    Dimension,
    Operand,
    View,
    X,
    Y,
    block_size,
    counted,
    joined,
)
from d4r.graph import Canvas, Graph, GraphBuilder, Length, Pool
from d4r.graph.axes import MAX_LENGTH_TERM
from d4r.graph.ops import MAX_CHANNELS


class Layouts:
    """Adds nodes to `net` as it needs them."""

    def __init__(self, channels: int, declared: Trial | None) -> None:
        self.net = GraphBuilder(channels)
        self.sizing = SizeInference(self.net, declared)
        self.overhangs = Overhangs()

    def build(self, output: str) -> Graph:
        return self.overhangs.build(self.net, output)

    def view(self, tensor: str, layout: str) -> View:
        """`layout` has a letter for each axis, such as `1cyx`."""
        shape = self.net.shapes[tensor]
        y, x = (() if axis.is_point else (digit,) for axis, digit in zip(shape.axes, (Y, X), strict=True))
        dimensions = {"1": (), "c": counted(shape.channels), "y": y, "x": x}
        return View(tensor, tuple(dimensions[letter] for letter in layout))

    def tensor(self, view: Operand, layout: str) -> str:
        """The tensor behind a view that must have this layout."""
        if not isinstance(view, View):
            raise InputError("it is given a constant where d4r needs a picture")
        wanted = self.view(view.tensor, layout).dimensions
        if joined(view.dimensions) != wanted:
            raise InputError("its input is not laid out as channels, rows and columns of one picture")
        return view.tensor

    def shape(self, view: View, trial: Trial | None = None) -> tuple[int, ...]:
        return tuple(math.prod(self._count(view, digit, trial) for digit in each) for each in view.dimensions)

    def _count(self, view: View, digit: Digit, trial: Trial | None = None) -> int:
        length = digit.count or self.sizing.length(view.tensor, "yx".index(digit.axis), trial)
        return digit.count or length // block_size(view.digits, digit.axis)

    def transpose(self, view: View, order: Sequence[int]) -> View:
        if sorted(map(view.axis, order)) != list(range(view.rank)):
            raise InputError(f"{list(order)} is no order of {view.rank} axes")
        tensor = self.net.pick(view.tensor, view.channels.transpose(order).ravel().tolist())
        return View(tensor, tuple(view.dimensions[axis] for axis in order))

    def reshape_for_all(self, view: View, sizes: Callable[[Trial], list[int]]) -> View:
        """`sizes` gives the new shape for a size of picture."""
        sizing, wanted = self.sizing, sizes(self.sizing.typical)
        if (
            sizing.declared
            and wanted
            and wanted[0] > 1
            and math.prod(wanted[1:]) == math.prod(self.shape(view))
        ):
            wanted[0] = 1  # The model was exported for a batch.
        result = self.reshape(view, wanted)
        # Rows that are split into blocks before the columns are need not fill them yet.
        is_halfway = any(digit.count and digit.axis != "c" for digit in result.digits)
        for trial in () if sizing.declared or is_halfway else sizing.trials():
            if any(
                size not in (-1, found)
                for size, found in zip(sizes(trial), self.shape(result, trial), strict=True)
            ):
                raise InputError(
                    "its new shape holds only for one size of picture, which the file does not state"
                )
        return result

    def reshape(self, view: View, sizes: Sequence[int]) -> View:
        """`sizes` are for the typical picture, and one may be −1."""
        total, known = math.prod(self.shape(view)), math.prod(size for size in sizes if size != -1)
        sizes = [total // max(known, 1) if size == -1 else size for size in sizes]
        if len(sizes) > MAX_RANK or min(sizes, default=1) < 1 or math.prod(sizes) != total:
            raise InputError(f"it cannot reshape {list(self.shape(view))} to {sizes[: MAX_RANK + 1]}")
        (digits,) = joined([tuple(view.digits)])
        waiting = [(digit, self._count(View(view.tensor, (digits,)), digit)) for digit in digits]
        dimensions = []
        for size in sizes:
            taken: list[Digit] = []
            while size > 1 or (waiting and waiting[0][1] == 1 and not taken):
                digit, count = waiting.pop(0)
                if size % count:
                    if count % size:
                        raise InputError("its new shape mixes up channels, rows and columns")
                    waiting.insert(0, (Digit(digit.axis, count // size), count // size))
                    digit, count = digit._replace(count=digit.count and size), size
                taken.append(digit)
                size //= count
            dimensions.append(tuple(taken))
        return self._shuffled(self._unshuffled(View(view.tensor, tuple(dimensions))))

    def _unshuffled(self, view: View) -> View:
        inner = [digit for digit in view.digits if digit.count]
        block = block_size(inner, "y")
        if block == 1 or block != block_size(inner, "x"):
            return view
        order = sorted(range(len(inner)), key=lambda at: "cyx".index(inner[at].axis))
        tensor = self.net.unshuffle(view.tensor, block)
        channels = np.arange(self.net.channels(tensor)).reshape([inner[at].count for at in order])
        dimensions = (
            tuple(Digit("c", digit.count) if digit.count else digit for digit in each)
            for each in view.dimensions
        )
        return View(
            self.net.pick(tensor, channels.transpose(np.argsort(order)).ravel().tolist()), tuple(dimensions)
        )

    def _shuffled(self, view: View) -> View:
        """Add a pixel shuffle if the same count of channels follows both rows and columns in their axes."""
        axes = [at for digit in (Y, X) for at, each in enumerate(view.dimensions) if each[:1] == (digit,)]
        channels = view.channels
        if len(axes) != 2 or not 1 < channels.shape[axes[0]] == channels.shape[axes[1]]:
            return view
        tensor = self.net.pick(view.tensor, np.moveaxis(channels, axes, (-2, -1)).ravel().tolist())
        dimensions = tuple(each[:1] if at in axes else each for at, each in enumerate(view.dimensions))
        return View(self.net.shuffle(tensor, channels.shape[axes[0]]), dimensions)

    def rearranged(self, view: View, change: Callable[[Array], Array], tensor: str | None = None) -> View:
        """`change` does to the channels' numbers what is to be done to the array, along axes of channels."""
        channels = change(view.channels)
        if not 1 <= channels.size <= MAX_CHANNELS:
            raise InputError(f"it would have {channels.size} channels; d4r takes 1 to {MAX_CHANNELS}")
        dimensions = []
        for axis, count in enumerate(channels.shape):
            if view.is_spatial(axis) and count != view.channels.shape[axis]:
                raise InputError("it repeats or joins pictures along their rows or columns")
            dimensions.append(view.dimensions[axis] if view.is_spatial(axis) else counted(count))
        return View(self.net.pick(tensor or view.tensor, channels.ravel().tolist()), tuple(dimensions))

    def take(self, view: View, axis: int, indices: Sequence[int]) -> View:
        """Pick indices along an axis of channels."""
        return self.rearranged(view, lambda channels: channels.take(np.array(indices, int), axis))

    def cut(self, view: View, axis: int, part: Callable[[Trial], slice]) -> View:
        """`part` gives the slice for a size of picture."""
        axis, sizing = view.axis(axis), self.sizing
        if not view.is_spatial(axis):
            return self.take(view, axis, range(view.channels.shape[axis])[part(sizing.typical)])
        own, step = view.picture_axis(axis), part(sizing.typical).step or 1
        if own is None or step < 1:
            raise InputError("d4r cuts rows and columns only one axis at a time, and does not mirror them")
        size, origin, stride = list(self.net.shapes[view.tensor].grid), [0, 0], [1, 1]

        typical = part(sizing.typical)
        has_fixed_end = sizing.is_constant(lambda trial: part(trial).stop)
        is_free = bool(size[own].ratio) and not sizing.declared
        is_far = (
            is_free and -(typical.start or 0) > MAX_LENGTH_TERM,
            is_free and has_fixed_end and (typical.stop or 0) > MAX_LENGTH_TERM,
        )

        def bounds(trial: Trial) -> tuple[int, int, int]:
            first, last, length = part(trial).start, part(trial).stop, self.shape(view, trial)[axis]
            # Such numbers as 9999 are meant as the picture's edge.
            return slice(None if is_far[0] else first, None if is_far[1] else last).indices(length)

        start, stop, _ = bounds(sizing.typical)
        if not (sizing.declared and sizing.is_constant(lambda trial: (part(trial).start, part(trial).stop))):
            start = sizing.constant("first row or column", lambda trial: bounds(trial)[0])
            size[own] = sizing.fit(own, lambda trial: bounds(trial)[1]) + -start
        elif start == 0 and stop == size[own].ratio * sizing.declared[own]:
            size[own] = Length(size[own].ratio)  # This takes off what was added to make a multiple.
        else:
            size[own] += stop - start - self.shape(view)[axis]
        tensor, origin[own], stride[own] = view.tensor, start, step
        if start or tuple(size) != self.net.shapes[tensor].grid:
            tensor = self.net.add(Canvas(tuple(size), tuple(origin)), tensor)
            if has_fixed_end and (typical.stop or 0) > 0 and not (size[own].ratio or sizing.declared):
                self.overhangs.fixed_ends[tensor] = own
        if (typical.start or 0) < 0 < start or not has_fixed_end:
            self.overhangs.measured.add(view.tensor)
        if step > 1:
            tensor = self.net.add(Pool("mean", (1, 1), stride=tuple(stride)), tensor)
        dimension = () if self.net.shapes[tensor].axes[own].is_point else view.dimensions[axis]
        return View(tensor, (*view.dimensions[:axis], dimension, *view.dimensions[axis + 1 :]))

    def replaced(self, view: View, places: tuple[Array | slice, ...], new: View) -> View:
        """Do `view[places] = new`, where the places pick channels."""
        if [d for d in view.digits if d.axis != "c"] != [d for d in new.digits if d.axis != "c"]:
            raise InputError("d4r replaces only whole channels")
        channels = view.channels
        channels[places] = new.channels + channels.size
        return self.rearranged(view, lambda _: channels, self.net.concat(view.tensor, new.tensor))

    def concat(self, parts: Sequence[Operand], axis: int) -> View:
        views = [each for each in parts if isinstance(each, View)]
        axis = views[0].axis(axis)
        if len(views) < len(parts) or any(
            each.rank != views[0].rank or each.is_spatial(axis) for each in views
        ):
            raise InputError("d4r joins only pictures, and only along their channels")
        if len({_spatial(each) for each in views}) > 1:
            raise InputError("its inputs are laid out differently")
        starts = np.cumsum([0, *(each.channels.size for each in views)])
        tensor = self.net.concat(*(each.tensor for each in views))
        channels = np.concatenate(
            [each.channels + start for each, start in zip(views, starts, strict=False)], axis
        )
        return self.rearranged(views[0], lambda _: channels, tensor)


def _spatial(view: View) -> tuple[Dimension, ...]:
    return tuple(each if view.is_spatial(axis) else () for axis, each in enumerate(view.dimensions))
