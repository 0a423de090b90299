"""Attention across channels, in three steps, so that only the sums between them need a whole picture.

A region is a window of pixels, or all those that lie a period apart. A region's matrices lie in the channels
of one pixel, as [head][row][column].
"""

from dataclasses import dataclass, replace

from d4r.errors import InputError
from d4r.graph.attention import MAX_WINDOW, head_width
from d4r.graph.axes import Axis, Length
from d4r.graph.checks import check_array, check_count
from d4r.graph.ops import Floats, PictureOp
from d4r.graph.shapes import Shape, merged_axes

_MAX_WIDTH, _MAX_MATRIX_VALUES = 128, 1 << 16
SHORTEST_NORM = 1e-12
"""A channel that is 0 throughout its region is divided by this."""


@dataclass(frozen=True, eq=False, kw_only=True)
class _OverRegions(PictureOp):
    heads: int
    size: int
    is_windowed: bool
    """The regions are windows of this `size`. Otherwise that is their period, and 1 is the whole picture."""

    @property
    def arity(self) -> int:
        return 2

    @property
    def period(self) -> int:
        return self.size

    def _width(self, channels: int) -> int:
        check_count("size", self.size, MAX_WINDOW)
        width = head_width(channels, self.heads)
        check_count("a head's channels", width, _MAX_WIDTH)
        check_count("matrices' values", channels * (width + 2), _MAX_MATRIX_VALUES)
        return width


@dataclass(frozen=True, eq=False, kw_only=True)
class ChannelProducts(_OverRegions):
    """Sums each query channel times each key channel of its head. Two more rows hold the sums of squares.

    Regions with a period are summed along each row only, and a `Reduce` does the rest.
    """

    kind = "channel_products"

    def infer(self, *inputs: Shape) -> Shape:
        queries, keys = inputs
        if queries.channels != keys.channels:
            raise InputError("its inputs differ in channels")
        down, across = merged_axes(inputs)
        if self.is_windowed:
            blocks = (axis.sliding(self.size, self.size, 0, 0) for axis in (down, across))
            down, across = (axis.assuming(axis.length.even_at) for axis in blocks)
        else:
            across = across.reading(Length.fixed(self.size), 0, 0)
        return Shape(queries.channels * (self._width(queries.channels) + 2), (down, across))


@dataclass(frozen=True, eq=False)
class ChannelSoftmax(PictureOp):
    """Turns the sums of `ChannelProducts` into each query's softmax of temperature × cosine.

    The result has a row for each key. Only the first `used` channels of a head count, and the rest get 0.
    """

    kind = "channel_softmax"
    temperatures: Floats
    width: int
    used: int

    def infer(self, *inputs: Shape) -> Shape:
        check_array("temperatures", self.temperatures, 1)
        check_count("width", self.width, _MAX_WIDTH)
        check_count("used channels", self.used, self.width)
        channels = len(self.temperatures) * self.width
        if inputs[0].channels != channels * (head_width(channels, len(self.temperatures)) + 2):
            raise InputError("its input is not the products of so many heads")
        return replace(inputs[0], channels=channels * self.width)


@dataclass(frozen=True, eq=False, kw_only=True)
class MixChannels(_OverRegions):
    """Multiplies each head of its first input, as a row, by the matrix that its second has for the region."""

    kind = "mix_channels"

    def infer(self, *inputs: Shape) -> Shape:
        values, matrices = inputs
        if matrices.channels != values.channels * self._width(values.channels):
            raise InputError("its second input does not hold a matrix for each head")
        if self.is_windowed:
            return replace(
                values, axes=merged_axes((values, matrices.along(lambda axis: axis.enlarged(self.size))))
            )
        if matrices.grid != (Length.fixed(self.size),) * 2:
            raise InputError("its second input must have a pixel for each place in the period")
        return values.along(Axis.depending_on, matrices.axes)
