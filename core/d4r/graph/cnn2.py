"""The operations of CNN2 networks. docs/cnn2.md gives the maths."""

from dataclasses import dataclass
from fractions import Fraction

from d4r.errors import InputError
from d4r.graph.axes import Length
from d4r.graph.checks import check_array, check_choice, check_shape
from d4r.graph.ops import Floats, PictureOp
from d4r.graph.shapes import Grid, Shape, merged_axes

MAX_KERNEL_SIZE = 15
MIP_LEVELS = (0, 1, 2, 3)
BORDERS = ("zero", "clamp")
WAVES = ("u", "v")
"""Static feature 6 is sin(10 u) or sin(20 v)."""


def _shape(channels: int, reach: int, inputs: tuple[Shape, ...], *wanted: int) -> Shape:
    grid = Grid.square(Length(Fraction(max(1, inputs[0].scale))))
    if [(each.channels, each.grid) for each in inputs] != [(count, grid) for count in wanted[: len(inputs)]]:
        raise InputError(
            f"it takes pictures of one whole multiple of the input's size, with {wanted} channels"
        )
    return Shape(channels, merged_axes(inputs)).along(lambda axis: axis.widened(reach))


@dataclass(frozen=True, eq=False)
class Cnn2Inputs(PictureOp):
    """Colour at a mip level, and depth, side by side."""

    kind = "cnn2_inputs"
    mip_level: int = 0

    @property
    def arity(self) -> int:
        return 2

    def infer(self, *inputs: Shape) -> Shape:
        check_choice("mip level", self.mip_level, MIP_LEVELS)
        return _shape(4, (3 << self.mip_level) // 2 * (self.mip_level > 0), inputs, 3, 1)


@dataclass(frozen=True, eq=False)
class Cnn2Layer(PictureOp):
    """Takes the layer before, and a Cnn2Inputs, to which it adds u, v, a wave and 1.

    With `blend` it also takes the picture, and its colour is (1 − blend) · picture + blend · its own.
    """

    kind = "cnn2_layer"
    weight: Floats
    """The shape is [4][12][k][k]."""
    activation: str
    wave: str
    border: str = "zero"
    channels: int = 4
    """With 3 channels, the layer leaves out its alpha."""
    blend: float | None = None

    @property
    def arity(self) -> int:
        return 2 if self.blend is None else 3

    @property
    def pixel_flops(self) -> int:
        return 2 * self.weight.size

    def infer(self, *inputs: Shape) -> Shape:
        check_array("weight", self.weight, 4)
        size = self.weight.shape[3]
        check_shape("weight", self.weight, 4, 12, size, size)
        if size % 2 == 0 or size > MAX_KERNEL_SIZE:
            raise InputError(f"its kernel is {size}×{size}; sizes must be odd, up to {MAX_KERNEL_SIZE}")
        check_choice("activation", self.activation, ("clamp", "sigmoid", "relu"))
        check_choice("wave", self.wave, WAVES)
        check_choice("border", self.border, BORDERS)
        check_choice("channels", self.channels, (3, 4))
        if self.blend is not None and not (type(self.blend) in (int, float) and 0 <= self.blend <= 1):
            raise InputError(f"blend must lie from 0 to 1, not {self.blend!r:.40}")
        return _shape(self.channels, size // 2, inputs, 4, 4, 3)
