"""What changes from frame to frame, and from tile to tile, besides the pictures."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from d4r.graph.shapes import Grid, Size, Sizes

Pair = tuple[float, float]
"""A pair is x and then y, which runs down."""


class Region(NamedTuple):
    """Where the part of a tensor that a tile holds lies in the whole tensor."""

    origin: Size
    whole: Size


class TilePlace(NamedTuple):
    """Where a tile's input and output lie in the whole picture's."""

    origins: Sizes
    """The input's is below 0 where the picture wraps round."""
    wholes: Sizes
    margin: int = 0
    """A picture that wraps round is run with so many more pixels on each side."""

    @staticmethod
    def whole(sizes: Sizes) -> "TilePlace":
        return TilePlace(Sizes((0, 0), (0, 0)), sizes)

    def region(self, grid: Grid, *, with_margin: bool = False) -> Region:
        """Return the region of a tensor on this grid. The margin may count as a part of the whole."""
        (x, width), (y, height) = (
            (
                int((self.origins[length.of_output][side] + margin) * length.ratio),
                length.at(self.wholes[length.of_output][side] + 2 * margin),
            )
            for side, length in enumerate(reversed(grid))
            for margin in [self.margin if with_margin and not length.of_output else 0]
        )
        return Region((x, y), (width, height))


GIVEN_EXPOSURE = ("color_exposure", "history_exposure_ratio", "network_exposure_scale")
"""The engine's keywords and frames.json call the three numbers of a given exposure so."""
LARGEST_FACTOR = 1e9
"""The factors of an exposure lie between this and its inverse, so that f32 holds their products."""


class Exposing(NamedTuple):
    """How preset K finds a frame's exposure. With neither `given` nor `own`, it is measured."""

    given: tuple[float, float, float] | None = None
    """These are the colour's factor, the history's ratio and the network's gain."""
    own: float | None = None
    """This is the application's own value. 0 stands for 1."""
    pre_exposure: float = 1.0
    scale: float = 1.0

    @property
    def factor(self) -> float:
        """This turns a measured or an own value into the colour's factor."""
        return self.scale / self.pre_exposure


@dataclass(frozen=True)
class FrameValues:
    sizes: Sizes
    number: int = 0
    """The number counts from the engine's first frame. A reset does not restart it."""
    reset: bool = True
    """After a reset, the previous frame's state must be ignored. It may hold anything."""
    jitter: Pair = (0.0, 0.0)
    """Texel p shows the scene at p + ½ − jitter. It is in render pixels, within ±½."""
    previous_jitter: Pair = (0.0, 0.0)
    motion_scale: Pair = (1.0, 1.0)
    """A point's previous position is its present one + scale · (texel + offset), in the motion's pixels."""
    motion_offset: Pair = (0.0, 0.0)
    depth_inverted: bool = True
    """If depth is inverted, larger is nearer."""
    sharpness: float = 1.37
    """Preset K resamples its luma history with this."""
    exposing: Exposing = field(default_factory=Exposing)
    values: Mapping[str, float] = field(default_factory=dict)
    """These are the graph's named values, `t` and `frame_num` among them."""
    tile: TilePlace | None = None
    """If this is given, `sizes` are those of one tile."""

    @property
    def place(self) -> TilePlace:
        return self.tile or TilePlace.whole(self.sizes)
