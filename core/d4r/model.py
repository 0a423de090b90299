"""A network together with what is known about it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from d4r.errors import InputError
from d4r.graph import Graph
from d4r.graph.fitting import is_fitted

_LOWEST_SAFE_PSNR = 50.0


@dataclass(frozen=True, eq=False, kw_only=True)
class Model:
    """A loaded network, which `d4r.load` returns and `d4r.Engine` runs."""

    name: str
    architecture: str
    graph: Graph
    licence: str | None = None
    f16_psnr: float | None = None
    """The worst agreement of f16 with f32 on generated probes, in dB. Packages record it."""
    kernels: Mapping[str, bytes] = field(default_factory=dict, repr=False)
    """Prebuilt code, by its name in the package."""
    value_places: Mapping[str, str] = field(default_factory=dict, repr=False)
    """The place where each named value first stands in the text of its effects, for messages."""
    extras: Mapping[str, bytes] = field(default_factory=dict, repr=False)
    """The files that an exact export needs besides the graph, by name."""

    def __post_init__(self) -> None:
        if not is_fitted(self.graph):
            raise InputError("its graph does not give a whole multiple of the input's size for every picture")

    @property
    def is_temporal(self) -> bool:
        """True if the model takes motion and depth, and carries a history from frame to frame."""
        return self.graph.is_temporal

    @property
    def scale(self) -> int:
        """The output's size over the input's. A temporal model uses it where no other size is asked for."""
        return self.graph.scale

    @property
    def reach(self) -> int:
        """The distance in input pixels at which a change can still show."""
        return self.graph.reach

    @property
    def input_channels(self) -> int:
        return self.graph.input_channels

    @property
    def output_channels(self) -> int:
        return self.graph.output_channels

    @property
    def safe_precision(self) -> str | None:
        """The lower precision that still gives the right picture, if probes have been run."""
        if self.f16_psnr is None:
            return None
        return "f16" if self.f16_psnr >= _LOWEST_SAFE_PSNR else "f32"
