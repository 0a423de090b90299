"""A network together with what is known about it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from d4r.errors import InputError
from d4r.graph import Graph
from d4r.graph.fitting import is_fitted

KERNELS = "kernels/"
"""The names of prebuilt kernels begin with this."""
_LOWEST_SAFE_PSNR = 50.0


class Conventions(NamedTuple):
    """What a network expects of the program that runs it."""

    takes: float = 1
    """This is the value of white in its input."""
    gives: float = 1
    """This is the value of white in its output."""
    residual: str = "none"
    """If it gives only a residual, this is how the input is enlarged to be added."""
    resembles: bool | None = None
    """This says whether its result resembled its input, if it was probed."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Model:
    """A loaded network, which `d4r.load` returns and `d4r.Engine` runs."""

    name: str
    architecture: str
    graph: Graph
    licence: str | None = None
    f16_psnr: float | None = None
    """This is the worst agreement of f16 with f32 on generated probes, in dB. Packages record it."""
    kernels: Mapping[str, bytes] = field(default_factory=dict, repr=False)
    """This holds prebuilt code, by its name in the package."""
    value_places: Mapping[str, str] = field(default_factory=dict, repr=False)
    """This says where each named value first stands in the text of its effects, for messages."""
    extras: Mapping[str, bytes] = field(default_factory=dict, repr=False)
    """An exact export needs these files besides the graph."""
    conventions: Conventions | None = None
    """These were found or given at load, and are part of the graph already."""
    is_on_demand: bool = False
    """If this is set, its network is left out for a result that is no larger than the picture."""
    other_scales: Mapping[int, Callable[[], "Model"]] = field(default_factory=dict, repr=False)
    """These load networks that stand in for its last upscaler at other scales. Packages do not keep them."""

    def __post_init__(self) -> None:
        if not is_fitted(self.graph):
            raise InputError("its graph does not give a whole multiple of the input's size for every picture")

    @property
    def is_temporal(self) -> bool:
        """A temporal model takes motion and depth, and carries a history from frame to frame."""
        return self.graph.is_temporal

    @property
    def scale(self) -> int:
        """The output is so many times as large as the input, unless another size is asked for."""
        return self.graph.scale

    @property
    def reach(self) -> int:
        """A change can still show so many input pixels away."""
        return self.graph.reach

    @property
    def input_channels(self) -> int:
        return self.graph.input_channels

    @property
    def output_channels(self) -> int:
        return self.graph.output_channels

    @property
    def safe_precision(self) -> str | None:
        """This is the lower precision that still gives the right picture, if probes have been run."""
        if self.f16_psnr is None:
            return None
        return "f16" if self.f16_psnr >= _LOWEST_SAFE_PSNR else "f32"
