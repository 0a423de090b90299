"""Sampling at places that the network computes. Places are x and then y, as channels."""

from dataclasses import dataclass, replace

from d4r.errors import InputError
from d4r.graph.axes import Axis
from d4r.graph.checks import check_choice, check_count
from d4r.graph.ops import PictureOp
from d4r.graph.shapes import Shape, merged_axes

_MAX_REACH = 1024


@dataclass(frozen=True, eq=False)
class Coordinates(PictureOp):
    """Each pixel of its input's grid gets its x and y, and that grid's width and height."""

    kind = "coordinates"

    def infer(self, *inputs: Shape) -> Shape:
        return replace(inputs[0], channels=4)


@dataclass(frozen=True, eq=False)
class Warp(PictureOp):
    """Samples its first input at the places in its second, whose size the result has."""

    kind = "warp"
    places: str = "offsets"
    """`offsets` count the source's pixels from a pixel's own centre, on a grid that may be a whole number of
    times finer. `pixels` count from the source's first. `centres` have −1 and 1 on the middles of its
    outermost pixels, and `edges` on their outer edges."""
    reach: int = 32
    """Offsets are held within so many pixels, so that tiles can be exact."""
    mode: str = "bilinear"
    border: str = "edge"
    """Beyond the picture lie zeros (`constant`), the `edge`, or a picture that is mirrored at ±1."""

    @property
    def arity(self) -> int:
        return 2

    def factor(self, source: Shape, places: Shape) -> int:
        old, new = (each.axes[0].length.ratio for each in (source, places))
        return max(1, new // old) if old else 1

    def infer(self, *inputs: Shape) -> Shape:
        source, places = inputs
        check_choice("places", self.places, ("offsets", "pixels", "centres", "edges"))
        check_choice("mode", self.mode, ("nearest", "bilinear", "bicubic"))
        check_choice("border", self.border, ("constant", "edge", "mirror"))
        check_count("reach", self.reach, _MAX_REACH)
        if places.channels != 2:
            raise InputError(f"its places have {places.channels} channels, and need x and y")
        if self.places != "offsets":
            axes = places.along(Axis.depending_on, source.axes).along(Axis.everywhere).axes
            return Shape(source.channels, axes)
        factor = self.factor(source, places)
        reached = source.along(lambda axis: axis.widened(self.reach + 3).enlarged(factor))
        return Shape(source.channels, merged_axes((places, reached)))
