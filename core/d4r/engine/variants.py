"""Chooses the form of a model that suits a picture: how often it runs, and how it takes colour and light."""

import math
from dataclasses import replace
from functools import cache, cached_property

from d4r.graph import Graph, Sizes
from d4r.graph.ops import MAX_SCALE
from d4r.model import Model
from d4r.networks.adapters import for_colour, is_grey
from d4r.networks.light import Light, for_light
from d4r.networks.series import for_alpha, pass_scale, with_passes


class Variants:
    """It keeps each graph that it makes, so that each is planned only once."""

    def __init__(self, model: Model) -> None:
        self._model, self._graph = model, cache(self._make)

    @cached_property
    def _step(self) -> int:
        return pass_scale(self._model.graph)

    def choose(
        self,
        sizes: Sizes,
        channels: int,
        other_width: int | None,
        light: Light | None,
        is_alpha: bool = False,
    ) -> Graph:
        """A picture to blend with meets the network's result, so its width decides the passes if it can."""
        return self._graph(self._passes(sizes, other_width), channels == 3, light, is_alpha)

    def _passes(self, sizes: Sizes, other_width: int | None) -> int:
        model, step = self._model, self._step
        if step == 1:
            return 1
        counts = range(0 if model.is_on_demand else 1, MAX_SCALE.bit_length())
        scales = {count: model.scale * step**count // step for count in counts}
        for count, scale in scales.items():
            if other_width == sizes.input[0] * scale:
                return count
        growth = math.prod(sizes.output) / math.prod(sizes.input)
        if model.is_on_demand and growth <= 1:
            return 0
        # A pass is worth its cost once it comes at least as near to the size, as a ratio, as the one before.
        return max(
            (count for count, scale in scales.items() if count and scale**2 <= growth * step), default=1
        )

    def _make(self, passes: int, is_colour: bool, light: Light | None, is_alpha: bool) -> Graph:
        graph = with_passes(self._model.graph, passes)
        graph = for_alpha(graph) if is_alpha else graph
        if is_colour and is_grey(graph):
            graph = for_colour(replace(self._model, graph=graph)).graph
        return for_light(graph, light) if light else graph
