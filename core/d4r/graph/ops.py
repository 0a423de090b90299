"""What all operations share, and those that work on each pixel alone.

Each checks its settings and infers its result's shape; `reference` gives its meaning.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar, Self, get_args

import numpy as np
from numpy.typing import NDArray

from d4r.errors import InputError
from d4r.graph.axes import Length
from d4r.graph.checks import check_array, check_choice, check_count, check_numbers
from d4r.graph.shapes import GRIDS, Shape, Storage, merged_axes

Floats = NDArray[np.float32]

MAX_CHANNELS = 4096
MAX_SCALE = 16
MAX_CONCATENATED = 4
"""A kernel can read so many tensors."""

FUNCTION_ARITY = {
    **dict.fromkeys(("add", "sub", "mul", "div", "min", "max", "pow", "prelu", "elu"), 2),
    **dict.fromkeys(("relu", "sigmoid", "silu", "tanh", "gelu", "gelu_tanh", "softplus", "mish"), 1),
    **dict.fromkeys(("abs", "reciprocal", "sqrt", "exp", "log", "erf", "sin", "cos"), 1),
}
REDUCTIONS = ("mean", "sum", "max", "min")


@dataclass(frozen=True, eq=False)
class Op(ABC):
    kind: ClassVar[str]
    """Packages call it by this name."""

    @property
    def arity(self) -> int:
        return 1

    @abstractmethod
    def results(self, *inputs: Shape) -> dict[str, Shape]:
        """Return its results' shapes, the first unnamed. Bad settings or inputs raise InputError."""

    @property
    def is_local(self) -> bool:
        """This is False if it may move any pixel anywhere, and so must see the whole picture."""
        return True

    @property
    def period(self) -> int:
        """It treats a tile as the whole picture only if that starts at a multiple of so many pixels."""
        return 1

    @property
    def value_names(self) -> tuple[str, ...]:
        """Each frame must give it numbers of these names."""
        return ()

    @property
    def pixel_flops(self) -> int:
        """Its convolution takes so many floating-point operations for each pixel of its result."""
        return 0

    @property
    def arrays(self) -> dict[str, Floats]:
        values = {each.name: getattr(self, each.name) for each in fields(self)}
        return {name: value for name, value in values.items() if isinstance(value, np.ndarray)}

    @property
    def settings(self) -> dict[str, Any]:
        """These are all its fields but the arrays."""
        arrays = self.arrays
        return {each.name: getattr(self, each.name) for each in fields(self) if each.name not in arrays}


def check_per_channel(name: str, array: Floats, channels: int) -> None:
    check_array(name, array, 1)
    if len(array) != channels:
        raise InputError(f"its {name} has {len(array)} values for {channels} channels")


@dataclass(frozen=True, eq=False)
class Input(Op):
    kind = "input"
    channels: int
    grid: str | None = None
    """In a temporal graph this names one of GRIDS."""
    storage: Storage | None = None
    scale: int | None = None
    """A picture network's extra input is so many times as large as the first."""
    optional: bool | None = None
    """The user may leave an optional input out. It is then 1 everywhere."""

    @classmethod
    def like(cls, shape: Shape, **others: Any) -> Self:
        """Make a temporal graph's input, or its state, of this shape."""
        (grid,) = (name for name, each in GRIDS.items() if each == shape.grid)
        return cls(shape.channels, grid, shape.storage, **others)

    @property
    def arity(self) -> int:
        return 0

    def results(self, *inputs: Shape) -> dict[str, Shape]:
        check_count("channels", self.channels, MAX_CHANNELS)
        if self.grid is None and self.storage is None:
            check_count("scale", 1 if self.scale is None else self.scale, MAX_SCALE)
            return {"": Shape(self.channels).along(lambda axis: axis.enlarged(self.scale or 1))}
        check_choice("grid", self.grid, GRIDS)
        if self.storage is not None:
            check_choice("storage", self.storage, get_args(Storage))
        return {"": Shape.temporal(self.channels, GRIDS[str(self.grid)], self.storage)}


@dataclass(frozen=True, eq=False)
class Previous(Input):
    """State: the tensor `source` as the frame before left it."""

    kind = "previous"
    source: str = field(kw_only=True)


@dataclass(frozen=True, eq=False)
class PictureOp(Op):
    """An operation of a picture network. It has one result, and works on any part of a picture."""

    @abstractmethod
    def infer(self, *inputs: Shape) -> Shape: ...

    def results(self, *inputs: Shape) -> dict[str, Shape]:
        if any(each.is_temporal for each in inputs):
            raise InputError("it cannot take a temporal graph's tensors")
        return {"": self.infer(*inputs)}


@dataclass(frozen=True, eq=False)
class Elementwise(PictureOp):
    """A function of values at the same place. `constant`, one value a channel, is its last operand.

    An input with one channel, one row or one column is repeated to fit the other.
    """

    kind = "elementwise"
    function: str
    constant: Floats | None = None

    @property
    def arity(self) -> int:
        check_choice("function", self.function, FUNCTION_ARITY)
        return max(1, FUNCTION_ARITY[self.function] - (self.constant is not None))

    def infer(self, *inputs: Shape) -> Shape:
        channels = max(each.channels for each in inputs)
        if any(each.channels not in (1, channels) for each in inputs):
            raise InputError(f"its inputs differ in channels: {inputs[0].channels} and {inputs[1].channels}")
        if self.constant is not None:
            if FUNCTION_ARITY[self.function] == 1:
                raise InputError(f"{self.function} takes no constant")
            check_per_channel("constant", self.constant, channels)
        return Shape(channels, merged_axes(inputs, spreads=True))


@dataclass(frozen=True, eq=False)
class Concat(PictureOp):
    """The channels of `count` tensors, one after another."""

    kind = "concat"
    count: int

    @property
    def arity(self) -> int:
        check_count("count", self.count, MAX_CONCATENATED)
        return self.count

    def infer(self, *inputs: Shape) -> Shape:
        channels = sum(each.channels for each in inputs)
        check_count("channels", channels, MAX_CHANNELS)
        return Shape(channels, merged_axes(inputs))


@dataclass(frozen=True, eq=False)
class Channels(PictureOp):
    """These channels of its input, in this order."""

    kind = "channels"
    indices: tuple[int, ...]

    def infer(self, *inputs: Shape) -> Shape:
        (source,) = inputs
        count = len(self.indices) if isinstance(self.indices, tuple) else 1
        check_count("channels", count, MAX_CHANNELS)
        check_numbers("indices", self.indices, count, 0, source.channels - 1)
        return replace(source, channels=count)


@dataclass(frozen=True, eq=False)
class Reduce(PictureOp):
    """One value for all those `over` an axis: `y`, `x` or `channels`."""

    kind = "reduce"
    function: str
    over: str
    every: int | None = None
    """A sum over `y` may keep apart the rows that lie so many apart, each at its place in that period."""

    def infer(self, *inputs: Shape) -> Shape:
        (source,) = inputs
        check_choice("reduction", self.function, REDUCTIONS)
        check_choice("axis", self.over, ("y", "x", "channels"))
        if self.every is not None:
            check_count("period", self.every, MAX_CHANNELS)
            if (self.function, self.over) != ("sum", "y"):
                raise InputError("only a sum over y has a period")
        if self.over == "channels":
            return replace(source, channels=1)
        length = Length.fixed(self.every or 1)
        return source.along(
            lambda axis, name: axis.reading(length, 0, 0) if name == self.over else axis, "yx"
        )
