"""What changes from frame to frame, besides the pictures."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from d4r.graph.shapes import Size, Sizes

Pair = tuple[float, float]
"""x, then y, which runs down."""


@dataclass(frozen=True)
class FrameValues:
    sizes: Sizes
    number: int = 0
    """Counts from the engine's first frame. A reset does not restart it."""
    reset: bool = True
    """Whether the previous frame's state must be ignored. It may then hold anything."""
    jitter: Pair = (0.0, 0.0)
    """In render pixels, within ±½: texel p shows the scene at p + ½ − jitter."""
    previous_jitter: Pair = (0.0, 0.0)
    motion_scale: Pair = (1.0, 1.0)
    """A point's previous position is its present one + scale · (texel + offset), in render pixels."""
    motion_offset: Pair = (0.0, 0.0)
    depth_inverted: bool = True
    """Whether larger is nearer."""
    origin: Size = (0, 0)
    """Where the input lies in the whole picture, if it is a tile. Below 0 if the picture wraps round."""
    whole: Size | None = None
    """The whole picture's size, if it is a tile."""
    output_origin: Size = (0, 0)
    whole_output: Size | None = None
    """The same two for the result."""
    values: Mapping[str, float] = field(default_factory=dict)
    """The graph's named values, `t` and `frame_num` among them."""
