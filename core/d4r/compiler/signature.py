"""All that an executable depends on, besides the device."""

from typing import NamedTuple

from d4r.compiler.plan import IoTypes
from d4r.graph import Graph, Op, Reconstruct, Sizes
from d4r.graph.temporal import least_ratio


class ArraySpec(NamedTuple):
    """How one of the user's arrays lies in memory. Its size follows from the graph."""

    element: str
    channels: int
    """An input with one channel stands for all of the graph's. Any others that it lacks are 1."""
    strides: tuple[int, ...] | None = None
    """These count elements along y, x and channels. None means C order."""
    is_on_device: bool = False
    """Such an array never waits on the host."""


class Signature(NamedTuple):
    graph: Graph
    sizes: Sizes
    arrays: tuple[tuple[str, ArraySpec], ...]
    """The inputs that are given come first, and then the outputs."""
    wraps: bool = False
    """If this is set, the picture repeats beyond its edges."""
    bands: int = 1
    """The rows fall into so many bands, for several devices to share."""
    wide: frozenset[Op] = frozenset()
    """The stages of these operations run in f32."""
    watches: bool = False
    """If this is set, each stage's inputs are searched for values that f16 could hardly hold."""

    @property
    def io(self) -> IoTypes:
        samples = tuple((name, spec.element) for name, spec in self.arrays)
        has_ratios = self.graph.is_temporal and any(
            isinstance(each.op, Reconstruct) for each in self.graph.nodes
        )
        return IoTypes(samples, least_ratio(self.sizes) if has_ratios else None)
