"""The operations. Each checks its settings and infers its result's shape; `reference` gives its meaning."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, fields, replace
from fractions import Fraction
from typing import ClassVar, get_args

import numpy as np
from numpy.typing import NDArray

from d4r.errors import InputError
from d4r.graph.checks import check_array, check_choice, check_count
from d4r.graph.shapes import GRIDS, Shape, Storage

Floats = NDArray[np.float32]

MAX_CHANNELS = 4096
MAX_KERNEL_SIZE = 15
MAX_SCALE = 16
MAX_CONCATENATED = 4
"""A kernel can read so many tensors."""

FUNCTION_ARITY = {"add": 2, "sub": 2, "mul": 2, "prelu": 2, "relu": 1, "sigmoid": 1, "silu": 1}


@dataclass(frozen=True, eq=False)
class Op(ABC):
    kind: ClassVar[str]
    """Its name in packages."""

    @property
    def arity(self) -> int:
        return 1

    @abstractmethod
    def results(self, *inputs: Shape) -> dict[str, Shape]:
        """Its results' shapes, the first unnamed. Raises InputError if settings or inputs make no sense."""

    @property
    def is_local(self) -> bool:
        """Whether each of its values depends only on the pixels within its reach."""
        return True

    @property
    def value_names(self) -> tuple[str, ...]:
        """The numbers that each frame must give it."""
        return ()

    @property
    def arrays(self) -> dict[str, Floats]:
        values = {each.name: getattr(self, each.name) for each in fields(self)}
        return {name: value for name, value in values.items() if isinstance(value, np.ndarray)}


def _check_per_channel(name: str, array: Floats, channels: int) -> None:
    check_array(name, array, 1)
    if len(array) != channels:
        raise InputError(f"its {name} has {len(array)} values for {channels} channels")


@dataclass(frozen=True, eq=False)
class Input(Op):
    kind = "input"
    channels: int
    grid: str | None = None
    """In a temporal graph: one of GRIDS."""
    storage: Storage | None = None
    scale: int | None = None
    """For a picture network's further input: its size over the first one's."""
    optional: bool | None = None
    """Whether the user may leave it out. It is then 1 everywhere."""

    @property
    def arity(self) -> int:
        return 0

    def results(self, *inputs: Shape) -> dict[str, Shape]:
        check_count("channels", self.channels, MAX_CHANNELS)
        if self.grid is None and self.storage is None:
            check_count("scale", 1 if self.scale is None else self.scale, MAX_SCALE)
            return {"": Shape(self.channels, self.scale or 1)}
        check_choice("grid", self.grid, GRIDS)
        if self.storage is not None:
            check_choice("storage", self.storage, get_args(Storage))
        return {"": Shape(self.channels, own_grid=GRIDS[str(self.grid)], storage=self.storage)}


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
        if any(each.own_grid for each in inputs):
            raise InputError("it cannot take a temporal graph's tensors")
        return {"": self.infer(*inputs)}


@dataclass(frozen=True, eq=False)
class Conv(PictureOp):
    """Stride 1, with zero padding that keeps the size."""

    kind = "conv"
    weight: Floats
    """[output][input][y][x]; both kernel sizes are odd."""
    bias: Floats | None = None

    def infer(self, *inputs: Shape) -> Shape:
        (source,) = inputs
        check_array("weight", self.weight, 4)
        outputs, channels, height, width = self.weight.shape
        check_count("channels", outputs, MAX_CHANNELS)
        if channels != source.channels:
            raise InputError(f"its weight takes {channels} channels, but it is given {source.channels}")
        if height % 2 == 0 or width % 2 == 0 or max(height, width) > MAX_KERNEL_SIZE:
            raise InputError(f"its kernel is {width}×{height}; sizes must be odd, up to {MAX_KERNEL_SIZE}")
        if self.bias is not None:
            _check_per_channel("bias", self.bias, outputs)
        return Shape(outputs, source.scale, source.reach + Fraction(max(height, width) // 2, source.scale))


@dataclass(frozen=True, eq=False)
class Elementwise(PictureOp):
    """A function of values at the same place. `constant`, one value a channel, is its last operand."""

    kind = "elementwise"
    function: str
    constant: Floats | None = None

    @property
    def arity(self) -> int:
        check_choice("function", self.function, FUNCTION_ARITY)
        return max(1, FUNCTION_ARITY[self.function] - (self.constant is not None))

    def infer(self, *inputs: Shape) -> Shape:
        first = inputs[0]
        if any((each.channels, each.scale) != (first.channels, first.scale) for each in inputs):
            shapes = " and ".join(f"{each.channels} channels at ×{each.scale}" for each in inputs)
            raise InputError(f"its inputs differ in shape: {shapes}")
        if self.constant is not None:
            if FUNCTION_ARITY[self.function] == 1:
                raise InputError(f"{self.function} takes no constant")
            _check_per_channel("constant", self.constant, first.channels)
        return replace(first, reach=max(each.reach for each in inputs))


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
        if any(each.scale != inputs[0].scale for each in inputs):
            raise InputError(f"its inputs differ in size: {', '.join(f'×{each.scale}' for each in inputs)}")
        channels = sum(each.channels for each in inputs)
        check_count("channels", channels, MAX_CHANNELS)
        return Shape(channels, inputs[0].scale, max(each.reach for each in inputs))


@dataclass(frozen=True, eq=False)
class PixelShuffle(PictureOp):
    """Channel (c · factor + y) · factor + x becomes channel c of pixel (x, y) in a block."""

    kind = "pixel_shuffle"
    factor: int

    def infer(self, *inputs: Shape) -> Shape:
        (source,) = inputs
        check_count("factor", self.factor, MAX_SCALE)
        if source.channels % self.factor**2:
            raise InputError(f"{source.channels} channels do not fill {self.factor}×{self.factor} blocks")
        return Shape(source.channels // self.factor**2, source.scale * self.factor, source.reach)


@dataclass(frozen=True, eq=False)
class Resize(PictureOp):
    """Enlargement: `nearest`, or `bicubic` with a = −0.5, half-pixel centres and a mirrored edge."""

    kind = "resize"
    factor: int
    mode: str

    def infer(self, *inputs: Shape) -> Shape:
        (source,) = inputs
        check_count("factor", self.factor, MAX_SCALE)
        check_choice("mode", self.mode, ("nearest", "bicubic"))
        spread = Fraction(2 if self.mode == "bicubic" else 0, source.scale)
        return Shape(source.channels, source.scale * self.factor, source.reach + spread)
