"""A transformer's own operations, on pictures whose pixels are its tokens. Pairs are y, x."""

import math
from dataclasses import dataclass, replace

from d4r.errors import InputError
from d4r.graph.axes import Axis, Length
from d4r.graph.checks import check_array, check_count, check_numbers, check_real, check_shape
from d4r.graph.ops import MAX_CHANNELS, Floats, PictureOp, check_per_channel
from d4r.graph.shapes import Shape, merged_axes

HEAD_MULTIPLE = 16
"""A head's channels are a multiple of this. Padding them with zeros changes no result."""
MAX_HEAD_WIDTH, MAX_WINDOW = 256, 64
CONDENSED_SIDE, CONDENSING_STEP = 64, 4
"""`Condense` shrinks a picture by the step for as long as a side has so many pixels."""


def head_width(channels: int, heads: int) -> int:
    check_count("heads", heads, MAX_CHANNELS)
    width, rest = divmod(channels, heads)
    if rest or width % HEAD_MULTIPLE or width > MAX_HEAD_WIDTH:
        raise InputError(
            f"its heads must be equal, with a multiple of {HEAD_MULTIPLE} channels up to {MAX_HEAD_WIDTH}"
        )
    return width


def _check_heads(heads: int, queries: Shape, keys: Shape, values: Shape) -> None:
    if head_width(queries.channels, heads) != head_width(keys.channels, heads):
        raise InputError("its queries and keys differ in channels")
    head_width(values.channels, heads)


@dataclass(frozen=True, eq=False)
class LayerNorm(PictureOp):
    """Brings each pixel's channels to mean 0 and variance 1, with `epsilon` added to the variance."""

    kind = "layer_norm"
    epsilon: float

    def infer(self, *inputs: Shape) -> Shape:
        check_real("epsilon", self.epsilon)
        return inputs[0]


@dataclass(frozen=True, eq=False, kw_only=True)
class WindowAttention(PictureOp):
    """softmax(queries · keysᵀ + bias) · values, within windows, for heads that lie side by side.

    Its inputs are the queries, which are scaled already, the keys and the values. A window that hangs over
    the picture's edge has only the keys that exist.
    """

    kind = "window_attention"
    window: tuple[int, ...]
    bias: Floats
    """The shape is [head][query][key], each in reading order."""
    shift: tuple[int, ...] = (0, 0)
    """Windows start so many pixels after each multiple of their size."""
    margin: int = 0
    """The keys reach so far beyond the window, and beyond the picture they and the values are zeros."""
    key_step: int = 1
    """There is one key for so many pixels each way. A window has those that start in it."""
    multiple: int = 1
    """The keys and the values are first padded with zeros, up to a multiple of this."""

    @property
    def arity(self) -> int:
        return 3

    @property
    def heads(self) -> int:
        return len(self.bias)

    @property
    def key_window(self) -> tuple[int, ...]:
        return tuple(each // self.key_step + 2 * self.margin for each in self.window)

    @property
    def period(self) -> int:
        return math.lcm(*self.window, self.multiple * self.key_step)

    @property
    def pixel_flops(self) -> int:
        """Heads are counted at their least width."""
        return 4 * self.heads * HEAD_MULTIPLE * math.prod(self.key_window)

    def infer(self, *inputs: Shape) -> Shape:
        queries, keys, values = inputs
        self._check()
        _check_heads(self.heads, *inputs)
        pairs = replace(keys, axes=merged_axes((keys, values))).along(
            lambda axis: axis.enlarged(self.key_step)
        )
        reaches = (each + (self.margin + 1) * self.key_step - 2 for each in self.window)
        return replace(values, axes=merged_axes((queries, pairs.along(Axis.widened, reaches))))

    def _check(self) -> None:
        check_numbers("window", self.window, 2, 1, MAX_WINDOW)
        check_numbers("shift", self.shift, 2, 0, MAX_WINDOW)
        check_count("key step", self.key_step, MAX_WINDOW)
        check_count("multiple", self.multiple, MAX_WINDOW)
        check_numbers("margin", (self.margin,), 1, 0, MAX_WINDOW // 2)
        if any(each % self.key_step for each in self.window):
            raise InputError("its window must be a multiple of its key step")
        if any(map(int.__ge__, self.shift, self.window)) or (self.margin and any(self.shift)):
            raise InputError("its shift must be less than its window, and 0 if it has a margin")
        check_array("bias", self.bias, 3)
        check_shape("bias", self.bias, self.heads, math.prod(self.window), math.prod(self.key_window))


@dataclass(frozen=True, eq=False)
class Condense(PictureOp):
    """Filters each channel and keeps every fourth pixel, again and again, until the picture is small.

    What is left lies at the top left of a picture of the input's size, with zeros beyond it. A side never
    shrinks below one pixel, for which it is padded with zeros.
    """

    kind = "condense"
    weight: Floats
    """The shape is [channel][y][x]."""
    bias: Floats

    def infer(self, *inputs: Shape) -> Shape:
        (source,) = inputs
        check_array("weight", self.weight, 3)
        check_shape("weight", self.weight, source.channels, CONDENSING_STEP, CONDENSING_STEP)
        check_per_channel("bias", self.bias, source.channels)
        return source.along(Axis.everywhere)


@dataclass(frozen=True, eq=False)
class GlobalAttention(PictureOp):
    """Attention of every pixel to the same keys and values, which lie in pictures of `CONDENSED_SIDE`.

    Those count that `Condense` leaves of a picture with one pixel for each `key_step` of the queries'.
    """

    kind = "global_attention"
    heads: int
    key_step: int

    @property
    def arity(self) -> int:
        return 3

    @property
    def pixel_flops(self) -> int:
        """This is for heads of the least width, and a quarter of the most keys."""
        return self.heads * HEAD_MULTIPLE * CONDENSED_SIDE**2

    def infer(self, *inputs: Shape) -> Shape:
        queries, keys, values = inputs
        _check_heads(self.heads, *inputs)
        check_count("key step", self.key_step, MAX_WINDOW)
        if {*keys.grid, *values.grid} != {Length.fixed(CONDENSED_SIDE)}:
            raise InputError(f"its keys and values must be {CONDENSED_SIDE} pixels wide and high")
        return replace(queries, channels=values.channels).along(
            Axis.depending_on, merged_axes((keys, values))
        )
