"""Chooses the form of a model that suits a picture: how often it runs, and how it takes colour and light."""

import math
from dataclasses import replace
from functools import cache, cached_property
from itertools import combinations_with_replacement, pairwise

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
    def _ways(self) -> dict[int, tuple[int, ...]]:
        """For each scale that the model can reach, the scales of the fewest passes that reach it."""
        model, step = self._model, pass_scale(self._model.graph)
        steps, before = sorted({step, *model.other_scales}, reverse=True), model.scale // step
        ways: dict[int, tuple[int, ...]] = {}
        for count in range(0 if model.is_on_demand else 1, MAX_SCALE.bit_length()):
            for passes in combinations_with_replacement(steps, count):
                if (scale := before * math.prod(passes)) <= max(MAX_SCALE, model.scale):
                    ways.setdefault(scale, passes)
        return ways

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

    def _passes(self, sizes: Sizes, other_width: int | None) -> tuple[int, ...]:
        growth = math.prod(sizes.output) / math.prod(sizes.input)
        for scale, passes in self._ways.items():
            if other_width == sizes.input[0] * scale:
                return passes
        if self._model.is_on_demand and growth <= 1:
            return ()
        # A larger scale is worth its cost once it comes at least as near to the size, as a ratio.
        scales = sorted(scale for scale, passes in self._ways.items() if passes)
        worthwhile = (larger for smaller, larger in pairwise(scales) if smaller * larger <= growth)
        return self._ways[max(worthwhile, default=scales[0])]

    def _make(self, passes: tuple[int, ...], is_colour: bool, light: Light | None, is_alpha: bool) -> Graph:
        graph = with_passes(self._model.graph, passes, self._model.other_scales)
        graph = for_alpha(graph) if is_alpha else graph
        if is_colour and is_grey(graph):
            graph = for_colour(replace(self._model, graph=graph)).graph
        return for_light(graph, light) if light else graph
