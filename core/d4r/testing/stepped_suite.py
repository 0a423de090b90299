"""Holds a backend's stepped arithmetic to the reference's, code for code."""

from typing import Any

import numpy as np
import pytest

from d4r import reference
from d4r.graph import FrameValues, Sizes
from d4r.graph.ops import Floats
from d4r.model import Model
from d4r.networks.preset_k_layers import K_LAYERS, KLayer
from d4r.networks.temporal import KINDS
from d4r.reference.rounding import stored
from d4r.testing.engines import Engines
from d4r.testing.random_k_layers import lone_k_layer, random_k_layer
from d4r.testing.temporal_suite import assert_all_agree, lone_layer, without_layers
from d4r.tools.probes import rendered_frame
from d4r.tools.stages import step_through
from d4r.tools.verify_temporal import judge_frames


def _tokens(model: Model, sizes: Sizes) -> dict[str, Floats]:
    """Among them are a token of zeros, one of subnormal values, and one whose squares overflow."""
    random, inputs = np.random.default_rng(0), dict[str, Any]()
    for name in model.graph.inputs:
        shape = model.graph.shapes[name]
        values = random.normal(0, 1.5, (*shape.grid.size(sizes)[::-1], shape.channels))
        values[1, 1:4] *= np.array([0, 2.0**-9 if shape.storage == "fp8" else 2.0**-17, 200])[:, None]
        inputs[name] = stored(values, shape.storage)
    return inputs


class SteppedSuite(Engines):
    def _assert_same_codes(self, model: Model, frame: FrameValues, inputs: dict[str, Floats]) -> None:
        with self.engine(model, exact=True) as engine:
            (step,) = step_through(engine, frame, inputs)
        expected = reference.run(model.graph, inputs, frame, exact=True)
        assert step.results.keys() == expected.keys()
        for name, values in expected.items():
            np.testing.assert_array_equal(step.results[name], values, name)

    @pytest.mark.parametrize("kind", KINDS)
    def test_stepped_4x4(self, kind: str) -> None:
        model, sizes = lone_layer(kind, 0, 2), Sizes((10, 6), (10, 6))
        self._assert_same_codes(model, FrameValues(sizes, 1), _tokens(model, sizes))

    @pytest.mark.parametrize("kind", K_LAYERS, ids=lambda kind: kind.name)
    def test_stepped_8x8(self, kind: KLayer) -> None:
        model = lone_k_layer(random_k_layer(kind, is_folded=bool(kind.coarse)))
        sizes = Sizes((10, 4), (10, 4))
        self._assert_same_codes(model, FrameValues(sizes, 4), _tokens(model, sizes))

    def test_stepped_overflow(self) -> None:
        model, sizes = lone_k_layer(random_k_layer(K_LAYERS[0])), Sizes((18, 4), (18, 4))
        inputs = _tokens(model, sizes)
        inputs["tokens"][2, 1], inputs["tokens"][2, 16, 3] = 65504, np.inf
        self._assert_same_codes(model, FrameValues(sizes), inputs)

    def test_stepped_frames(self) -> None:
        with self.engine(without_layers(), exact=True) as engine:
            assert_all_agree(list(judge_frames(engine, [rendered_frame(64, 64, 0)])))
