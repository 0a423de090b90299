"""What the engine puts round a network: video's planes, and a result of any size. Packages hold none of it.

Pairs are y, x.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from d4r.graph.axes import Axis, Length
from d4r.graph.ops import Input, PictureOp
from d4r.graph.shapes import Shape

LUMA = np.array([0.299, 0.587, 0.114], np.float32)
SHARES = {
    1: (0.2126, 0.0722),
    4: (0.30, 0.11),
    5: (0.299, 0.114),
    6: (0.299, 0.114),
    7: (0.212, 0.087),
    9: (0.2627, 0.0593),
}
"""Red and blue have these shares of the luma, by the matrix's code in H.273."""
COSITED = {"left": (False, True), "center": (False, False), "topleft": (True, True), "top": (True, False)}
"""Each siting of chroma is cosited on these axes. They come in the order of their codes in H.273."""


class Layout(NamedTuple):
    """Where a plane's samples lie among the picture's pixels."""

    steps: tuple[int, int] = (1, 1)
    """Each sample covers 1 or 2 pixels."""
    cosited: tuple[bool, bool] = (False, False)
    """A cosited sample lies on the first of its two pixels, rather than between them."""


EVERY_PIXEL = Layout()


class Yuv(NamedTuple):
    """How three planes hold colours."""

    shares: tuple[float, float] | None
    """Red and blue have these shares of the luma. None means that the planes are red, green and blue."""
    bits: int = 8
    full_range: bool = False
    chroma: Layout = EVERY_PIXEL
    is_float: bool = False
    """Floats have 16 or 32 bits and one range: white is 1, chroma is centred on 0, and nothing is clamped."""

    @property
    def dtype(self) -> str:
        return f"float{self.bits}" if self.is_float else "uint8" if self.bits == 8 else "uint16"

    @property
    def largest(self) -> float | None:
        """This is its largest code, on a scale where its type's is 1."""
        return None if self.is_float else float((2**self.bits - 1) / np.iinfo(self.dtype).max)

    def from_rgb(self) -> NDArray[np.float64]:
        """Return the matrix from (R, G, B, 1) to (Y, Cb, Cr, 1), on the scale of `largest`."""
        step, matrix = 2 ** (self.bits - 8), np.eye(4)
        spans = [2**self.bits - 1] * 3 if self.full_range else [219 * step, 224 * step, 224 * step]
        zeros = [0 if self.full_range else 16 * step, 128 * step, 128 * step]
        if self.shares:
            red, blue = self.shares
            luma = np.array([red, 1 - red - blue, blue, 0])
            matrix[:3] = luma, (matrix[2] - luma) / (2 - 2 * blue), (matrix[0] - luma) / (2 - 2 * red)
        else:
            spans, zeros = spans[:1] * 3, zeros[:1] * 3
        if self.is_float:
            return matrix
        matrix[:3] *= np.c_[spans]
        matrix[:3, 3] = zeros
        matrix[:3] /= np.iinfo(self.dtype).max
        return matrix


Weights = Sequence[float]
"""Three values each have a weight, and a term to add comes last."""


@dataclass(frozen=True, eq=False)
class ChromaInput(Input):
    """An extra input that may have fewer samples than the picture has pixels."""

    layout: Layout = EVERY_PIXEL

    def results(self, *inputs: Shape) -> dict[str, Shape]:
        return {"": Shape(1, tuple(Axis((Length() + (step - 1)) // step) for step in self.layout.steps))}


@dataclass(frozen=True, eq=False)
class FromPlanes(PictureOp):
    """Three channels from three planes, of which the last two are interpolated linearly."""

    kind = "from_planes"
    matrix: Sequence[Weights]
    layout: Layout

    @property
    def arity(self) -> int:
        return 3

    def infer(self, *inputs: Shape) -> Shape:
        shape = replace(inputs[0], channels=3)
        return shape.along(lambda axis, step: axis.widened(3 * (step - 1)), self.layout.steps)


@dataclass(frozen=True, eq=False)
class ToPlane(PictureOp):
    """One channel from three. A sample of two pixels is their mean, or 1:2:1 round the first if cosited."""

    kind = "to_plane"
    weights: Weights
    layout: Layout = EVERY_PIXEL
    largest: float | None = None

    def infer(self, *inputs: Shape) -> Shape:
        shape = Shape(1, inputs[0].axes)
        return shape.along(
            lambda axis, step: axis.sliding(3, 2, 1, 1) if step > 1 else axis, self.layout.steps
        )


@dataclass(frozen=True, eq=False)
class Rescale(PictureOp):
    """Brings one axis to the output's length with Keys' cubic (a = −0.5), which is widened where it reduces.

    Taps beyond the edge repeat it.
    """

    kind = "rescale"
    axis: int
    scale: int
    """Its input is so many times as large as the graph's."""

    def infer(self, *inputs: Shape) -> Shape:
        resampled = Axis(Length(of_output=True))
        return inputs[0].along(lambda axis, at: resampled if at == self.axis else axis, range(2))
