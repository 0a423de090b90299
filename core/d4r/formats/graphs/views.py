"""Files treat tensors as arrays of any rank. A view says how such an array is laid over one of the graph's.

Reshaping and transposing only change the view, until they amount to a pixel shuffle, an unshuffle or a new
order of channels. So those are found however an exporter spelt them.
"""

import functools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from d4r.errors import InputError
from d4r.formats.graphs.sizing import Sizing, Trial
from d4r.formats.graphs.spellings import Spellings
from d4r.graph import Canvas, Conv, GraphBuilder, Length, Pool
from d4r.graph.ops import MAX_CHANNELS

Array = NDArray[Any]
_MAX_RANK = 8


class Digit(NamedTuple):
    """A part of an array's index. The tensor's channel is the number that all the `c` digits spell."""

    axis: str
    """`c`, `y` or `x`."""
    count: int = 0  # type: ignore[assignment]
    """0 for the picture's own rows or columns. Otherwise a `y` or `x` digit counts within blocks of them."""


Y, X = Digit("y"), Digit("x")
Dimension = tuple[Digit, ...]
"""Empty if its size is 1."""


class View(NamedTuple):
    tensor: str
    dimensions: tuple[Dimension, ...]

    @property
    def rank(self) -> int:
        return len(self.dimensions)

    @property
    def digits(self) -> list[Digit]:
        return [digit for dimension in self.dimensions for digit in dimension]

    @property
    def channels(self) -> Array:
        """Its channels' numbers, in an array of its rank."""
        shape = [math.prod(digit.count for digit in each if digit.axis == "c") for each in self.dimensions]
        return np.arange(math.prod(shape)).reshape(shape)

    def axis(self, number: int) -> int:
        if not -self.rank <= number < self.rank:
            raise InputError(f"it names axis {number} of an array that has {self.rank}")
        return number % self.rank

    def without(self, axes: Sequence[int]) -> "View":
        dropped = set(map(self.axis, axes))
        if any(self.dimensions[axis] for axis in dropped):
            raise InputError("it removes an axis that is longer than 1")
        return self._replace(
            dimensions=tuple(each for at, each in enumerate(self.dimensions) if at not in dropped)
        )

    def with_new(self, axes: Sequence[int]) -> "View":
        if (rank := self.rank + len(axes)) > _MAX_RANK:
            raise InputError(f"it would have more than {_MAX_RANK} axes")
        dimensions = list(self.dimensions)
        for axis in sorted(axis % rank for axis in axes):
            dimensions.insert(axis, ())
        return self._replace(dimensions=tuple(dimensions))

    def is_spatial(self, axis: int) -> bool:
        return any(digit.axis != "c" for digit in self.dimensions[axis])

    def picture_axis(self, axis: int) -> int | None:
        """0 if this axis is the rows, and 1 if it is the columns."""
        return next((own for own, digit in enumerate((Y, X)) if self.dimensions[axis] == (digit,)), None)


Operand = View | Array


@contextmanager
def blaming_node(node: str) -> Iterator[None]:
    """Errors begin with the file's own name for the node. Its numbers may be anything at all."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{node}: {re.sub(r'^layer .*?.: ', '', str(error))}") from None
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
        raise InputError(f"{node} has inputs or settings that do not fit together") from None


def counted(channels: int) -> Dimension:
    return (Digit("c", channels),) if channels > 1 else ()


class Views:
    """Array operations on views, which add nodes to `net` as they need them."""

    def __init__(self, channels: int, declared: Trial | None) -> None:
        self.net = GraphBuilder(channels)
        self.sizing = Sizing(self.net, declared)
        self._spellings = Spellings(self.net)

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
        if _joined(view.dimensions) != wanted:
            raise InputError("its input is not laid out as channels, rows and columns of one picture")
        return view.tensor

    def shape(self, view: View, trial: Trial | None = None) -> tuple[int, ...]:
        return tuple(math.prod(self._count(view, digit, trial) for digit in each) for each in view.dimensions)

    def _count(self, view: View, digit: Digit, trial: Trial | None = None) -> int:
        length = digit.count or self.sizing.length(view.tensor, "yx".index(digit.axis), trial)
        return digit.count or length // _block(view.digits, digit.axis)

    # Layout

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
            wanted[0] = 1  # It was exported for a batch.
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
        if len(sizes) > _MAX_RANK or min(sizes, default=1) < 1 or math.prod(sizes) != total:
            raise InputError(f"it cannot reshape {list(self.shape(view))} to {sizes[: _MAX_RANK + 1]}")
        (digits,) = _joined([tuple(view.digits)])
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
        block = _block(inner, "y")
        if block == 1 or block != _block(inner, "x"):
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
        """Rows and columns that are each followed, within an axis, by the same count of channels."""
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
        """Along an axis of channels."""
        return self.rearranged(view, lambda channels: channels.take(np.array(indices, int), axis))

    def cut(self, view: View, axis: int, part: Callable[[Trial], slice]) -> View:
        """`part` gives the slice for a size of picture."""
        axis, sizing = view.axis(axis), self.sizing
        if not view.is_spatial(axis):
            return self.take(view, axis, range(view.channels.shape[axis])[part(sizing.typical)])
        own, step = view.picture_axis(axis), part(sizing.typical).step or 1
        if own is None or step < 1:
            raise InputError("d4r cuts rows and columns only one axis at a time, and does not mirror them")
        size, origin, stride = list(self.net.shapes[view.tensor].lengths), [0, 0], [1, 1]

        def bounds(trial: Trial) -> tuple[int, int, int]:
            return part(trial).indices(self.shape(view, trial)[axis])

        start, stop, _ = bounds(sizing.typical)
        if not (sizing.declared and sizing.is_constant(lambda trial: (part(trial).start, part(trial).stop))):
            start = sizing.constant("first row or column", lambda trial: bounds(trial)[0])
            size[own] = sizing.fit(own, lambda trial: bounds(trial)[1]) + -start
        elif start == 0 and stop == size[own].ratio * sizing.declared[own]:
            size[own] = Length(size[own].ratio)  # It takes off what was added to make a multiple.
        else:
            size[own] += stop - start - self.shape(view)[axis]
        tensor, origin[own], stride[own] = view.tensor, start, step
        if start or tuple(size) != self.net.shapes[tensor].lengths:
            tensor = self.net.add(Canvas(tuple(size), tuple(origin)), tensor)
        if step > 1:
            tensor = self.net.add(Pool("mean", (1, 1), stride=tuple(stride)), tensor)
        dimension = () if self.net.shapes[tensor].axes[own].is_point else view.dimensions[axis]
        return View(tensor, (*view.dimensions[:axis], dimension, *view.dimensions[axis + 1 :]))

    def replaced(self, view: View, places: tuple[Array | slice, ...], new: View) -> View:
        """As `view[places] = new`, where the places pick channels."""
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

    # Values

    def apply(self, function: str, view: View) -> View:
        return view._replace(tensor=self._spellings.simplest(self.net.apply(function, view.tensor)))

    def combine(self, function: str, first: Operand, second: Operand) -> View:
        """With NumPy's broadcasting. One operand may be a constant that is the same at every pixel."""
        rank = max(each.rank if isinstance(each, View) else each.ndim for each in (first, second))
        operands = [_ranked(each, rank) for each in (first, second)]
        views = [each for each in operands if isinstance(each, View)]
        grids = [each.channels if isinstance(each, View) else each for each in operands]
        dimensions = []
        for axis in range(rank):
            spatial = {_joined([each.dimensions[axis]])[0] for each in views if each.is_spatial(axis)}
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
        """[output][input], along the last axis."""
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


def _block(digits: Iterable[Digit], axis: str) -> int:
    return math.prod(digit.count for digit in digits if digit.axis == axis and digit.count)


def _spatial(view: View) -> tuple[Dimension, ...]:
    return tuple(each if view.is_spatial(axis) else () for axis, each in enumerate(view.dimensions))


def _joined(dimensions: Iterable[Dimension]) -> tuple[Dimension, ...]:
    """With neighbouring digits of one axis made one."""

    def join(digits: Dimension) -> Dimension:
        result: list[Digit] = []
        for digit in digits:
            if result and result[-1].axis == digit.axis and digit.count:
                result[-1] = Digit(digit.axis, result[-1].count * digit.count)
            else:
                result.append(digit)
        return tuple(result)

    return tuple(map(join, dimensions))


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
