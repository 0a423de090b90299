"""Files of floats hold linear light, which has no upper end, while networks know only 0..1."""

import math
from functools import lru_cache
from typing import Any

from numpy.typing import NDArray

from d4r.graph import Cnn2Layer, Graph, GraphBuilder
from d4r.model import Model
from d4r.networks.light import Light, is_linear
from d4r.networks.series import sections
from d4r.tools.conventions import find_conventions

_STEP = 4.0
"""Peaks are rounded up to a power of this, so that a folder's pictures share a few graphs."""
_LOWEST_PEAK, _HIGHEST_PEAK = _STEP**-8, _STEP**40


def light_of(model: Model, colour: NDArray[Any]) -> Light | None:
    """Describe a file's finite colours for `Engine.prepare`, unless they are to run as they are stored."""
    if colour.dtype.kind != "f" or not _keeps_light(model.graph):
        return None
    peak = min(max(float(colour.max()), _LOWEST_PEAK), _HIGHEST_PEAK)
    if peak <= 1 and all(part.is_effects or is_linear(part) for part in sections(model.graph)):
        return None
    return Light(_STEP ** math.ceil(math.log(peak, _STEP)), bool(colour.min() < 0))


@lru_cache(maxsize=1)
def _keeps_light(graph: Graph) -> bool:
    """Tell whether its networks give back their picture, rather than a style or a depth map."""
    if any(isinstance(node.op, Cnn2Layer) for node in graph.nodes):
        return False
    net = GraphBuilder(graph.input_channels)
    picture = net.input
    for part in sections(graph):
        if not part.is_effects:
            if net.channels(picture) != graph.shapes[part.source].channels:
                return False
            picture = part.add_to(net, picture)
    return bool(find_conventions(net.build(picture), 1, "none").resembles)
