"""The operations. Each checks its settings and infers its result's shape; `reference` gives its meaning."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass, fields, replace
from fractions import Fraction
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from d4r.errors import InputError

Floats = NDArray[np.float32]

MAX_CHANNELS = 4096
MAX_KERNEL_SIZE = 15
MAX_SCALE = 16

FUNCTION_ARITY = {"add": 2, "sub": 2, "mul": 2, "prelu": 2, "relu": 1, "sigmoid": 1, "silu": 1}


@dataclass(frozen=True)
class Shape:
    """A tensor's form relative to the graph's input, whose size is left open."""

    channels: int
    scale: int = 1
    reach: Fraction = Fraction(0)
    """How far in from a cut edge its values differ from the whole picture's, in input pixels."""


@dataclass(frozen=True, eq=False)
class Op(ABC):
    kind: ClassVar[str]
    """Its name in packages."""

    @property
    def arity(self) -> int:
        return 1

    @abstractmethod
    def infer(self, *inputs: Shape) -> Shape:
        """The result's shape. Raises InputError if the settings or the inputs make no sense."""

    @property
    def arrays(self) -> dict[str, Floats]:
        values = {each.name: getattr(self, each.name) for each in fields(self)}
        return {name: value for name, value in values.items() if isinstance(value, np.ndarray)}


def _check_count(name: str, count: object, most: int) -> None:
    if type(count) is not int or not 1 <= count <= most:
        raise InputError(f"{name} must be a whole number from 1 to {most}, not {count!r:.40}")


def _check_choice(name: str, choice: object, choices: Collection[str]) -> None:
    if not isinstance(choice, str) or choice not in choices:
        raise InputError(f"unknown {name} {choice!r:.40}; known are {', '.join(choices)}")


def _check_array(name: str, array: object, axes: int) -> None:
    if not isinstance(array, np.ndarray) or array.dtype != np.float32 or array.ndim != axes:
        raise InputError(f"its {name} must be a {axes}-dimensional array of floats")
    if not np.isfinite(array).all():
        raise InputError(
            f"its {name} holds values that are not finite; the file is damaged or training diverged"
        )


def _check_per_channel(name: str, array: Floats, channels: int) -> None:
    _check_array(name, array, 1)
    if len(array) != channels:
        raise InputError(f"its {name} has {len(array)} values for {channels} channels")


@dataclass(frozen=True, eq=False)
class Input(Op):
    kind = "input"
    channels: int

    @property
    def arity(self) -> int:
        return 0

    def infer(self, *inputs: Shape) -> Shape:
        _check_count("channels", self.channels, MAX_CHANNELS)
        return Shape(self.channels)


@dataclass(frozen=True, eq=False)
class Conv(Op):
    """Stride 1, with zero padding that keeps the size."""

    kind = "conv"
    weight: Floats
    """[output][input][y][x]; both kernel sizes are odd."""
    bias: Floats | None = None

    def infer(self, *inputs: Shape) -> Shape:
        (source,) = inputs
        _check_array("weight", self.weight, 4)
        outputs, channels, height, width = self.weight.shape
        _check_count("channels", outputs, MAX_CHANNELS)
        if channels != source.channels:
            raise InputError(f"its weight takes {channels} channels, but it is given {source.channels}")
        if height % 2 == 0 or width % 2 == 0 or max(height, width) > MAX_KERNEL_SIZE:
            raise InputError(f"its kernel is {width}×{height}; sizes must be odd, up to {MAX_KERNEL_SIZE}")
        if self.bias is not None:
            _check_per_channel("bias", self.bias, outputs)
        return Shape(outputs, source.scale, source.reach + Fraction(max(height, width) // 2, source.scale))


@dataclass(frozen=True, eq=False)
class Elementwise(Op):
    """A function of values at the same place. `constant`, one value a channel, is its last operand."""

    kind = "elementwise"
    function: str
    constant: Floats | None = None

    @property
    def arity(self) -> int:
        _check_choice("function", self.function, FUNCTION_ARITY)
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
class PixelShuffle(Op):
    """Channel (c · factor + y) · factor + x becomes channel c of pixel (x, y) in a block."""

    kind = "pixel_shuffle"
    factor: int

    def infer(self, *inputs: Shape) -> Shape:
        (source,) = inputs
        _check_count("factor", self.factor, MAX_SCALE)
        if source.channels % self.factor**2:
            raise InputError(f"{source.channels} channels do not fill {self.factor}×{self.factor} blocks")
        return Shape(source.channels // self.factor**2, source.scale * self.factor, source.reach)


@dataclass(frozen=True, eq=False)
class Resize(Op):
    """Enlargement: `nearest`, or `bicubic` with a = −0.5, half-pixel centres and a mirrored edge."""

    kind = "resize"
    factor: int
    mode: str

    def infer(self, *inputs: Shape) -> Shape:
        (source,) = inputs
        _check_count("factor", self.factor, MAX_SCALE)
        _check_choice("mode", self.mode, ("nearest", "bicubic"))
        spread = Fraction(2 if self.mode == "bicubic" else 0, source.scale)
        return Shape(source.channels, source.scale * self.factor, source.reach + spread)


OPS: dict[str, type[Op]] = {op.kind: op for op in (Input, Conv, Elementwise, PixelShuffle, Resize)}
