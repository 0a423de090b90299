"""Holds a backend to the reference for temporal models."""

from dataclasses import replace
from typing import Any

import numpy as np
import pytest

from d4r.graph import FrameValues, Graph, Input, Node, Sizes
from d4r.model import Model
from d4r.networks.preset_k_layers import K_LAYERS, KLayer
from d4r.networks.temporal import KINDS, LAYERS
from d4r.testing.engines import Engines
from d4r.testing.random_k_layers import lone_k_layer, random_k_layer
from d4r.testing.random_presets import random_fp8, random_layer, random_preset
from d4r.tools.probes import rendered_frame
from d4r.tools.verify_temporal import Judged, judge_frame, judge_frames


def lone_layer(kind: str, shift_x: int, shift_y: int) -> Model:
    shape = KINDS[kind]
    inputs = [Node("coarse", Input(shape.coarse, "render/2", "fp8"))] if shape.coarse else []
    inputs.append(Node("tokens", Input(shape.channels, "padded+2" if shape.embeds else "render", "fp8")))
    layer = Node(kind, random_layer(kind, shift_x, shift_y), tuple(node.name for node in inputs))
    return Model(name=kind, architecture="test", graph=Graph([*inputs, layer]))


def without_layers() -> Model:
    """Preset M less its ten layers, which carry nothing from frame to frame and take most of the time."""
    layers = {layer.name for layer in LAYERS}
    nodes = [node for node in random_preset("M").model("M").graph.nodes if node.name not in layers]
    joined = [replace(node, inputs=("enc0",)) if node.name == "dec0" else node for node in nodes]
    return Model(name="short", architecture="test", graph=Graph(joined))


def assert_all_agree(judged: list[Judged]) -> None:
    assert judged and [(each.tensor, each.found) for each in judged if not each.found.is_same] == []


def _awkward_frames() -> list[dict[str, Any]]:
    """History with another motion convention, a change of render size, and values that are not numbers."""
    frames = [rendered_frame(*size, number) for number, size in enumerate([(64, 64), (67, 65), (67, 65)])]
    frames[2] |= {"motion_scale": (-1.5, 2.0), "motion_offset": (0.25, -0.5), "depth_inverted": False}
    frames[2]["color"][30, 20:23, 0] = np.inf, 60000, -5
    frames[2]["motion"][40, 40:43] = (np.nan, 1), (-np.inf, np.inf), (900, -900)
    return frames


def with_large_motion(frame: dict[str, Any], output: tuple[int, int]) -> dict[str, Any]:
    """Give it motion of the output's size, with no two neighbours alike, and no depth."""
    motion = np.random.default_rng(0).normal(0, 2, (*output[::-1], 2)).astype(np.float16)
    return {name: each for name, each in frame.items() if name != "depth"} | {"motion": motion}


class TemporalSuite(Engines):
    @pytest.mark.parametrize("kind", KINDS)
    def test_window_layer(self, kind: str) -> None:
        """Every shift, for odd frames flip the one across, on a grid that ends inside a window."""
        random, sizes = np.random.default_rng(0), Sizes((22, 10), (22, 10))
        for shift_y in (0, 2):
            model = lone_layer(kind, 2, shift_y)
            shapes = {name: model.graph.shapes[name] for name in model.graph.inputs}
            inputs = {
                name: random_fp8(random, 1.5, *shape.grid.size(sizes)[::-1], shape.channels)
                for name, shape in shapes.items()
            }
            inputs["tokens"][3, 4], inputs["tokens"][5, 6] = 0, 2.0**-9
            with self.engine(model) as engine:
                for number in (0, 1):
                    judged, results = judge_frame(engine, FrameValues(sizes, number), inputs)
                    assert_all_agree(judged)
            if KINDS[kind].merged:
                assert np.abs(results[f"{kind}.merged"]).max() <= 6.5

    @pytest.mark.parametrize("kind", K_LAYERS, ids=lambda kind: kind.name)
    def test_wide_layer(self, kind: KLayer) -> None:
        """The grid ends inside a window, and the frames have different shifts where the layer does."""
        random, sizes = np.random.default_rng(0), Sizes((14, 10), (14, 10))
        model = lone_k_layer(random_k_layer(kind, is_folded=kind.level % 2 == 1))
        shapes = {name: model.graph.shapes[name] for name in model.graph.inputs}
        inputs = {
            name: random_fp8(random, 1.5, *shape.grid.size(sizes)[::-1], shape.channels)
            for name, shape in shapes.items()
        }
        inputs["tokens"][3, 4] = 0
        with self.engine(model) as engine:
            for number in (1, 12):
                assert_all_agree(judge_frame(engine, FrameValues(sizes, number), inputs)[0])

    @pytest.mark.parametrize(("letter", "hdr", "output"), [("M", True, (102, 70)), ("L", False, (136, 200))])
    def test_temporal_stages(self, letter: str, hdr: bool, output: tuple[int, int]) -> None:
        preset = replace(random_preset(letter, hdr=hdr), swaps_near_and_far=letter == "L")
        with self.engine(preset.model(letter), output_size=output) as engine:
            assert_all_agree(list(judge_frames(engine, _awkward_frames())))

    def test_motion_at_output_size(self) -> None:
        frames = _awkward_frames()[1:]
        frames[1] = with_large_motion(frames[1], (102, 70))
        frames[1]["motion"][40, 40:43] = (np.nan, 1), (-np.inf, np.inf), (900, -900)
        with self.engine(without_layers(), output_size=(102, 70)) as engine:
            assert_all_agree(list(judge_frames(engine, frames)))

    def test_a_change_of_render_size_allocates_nothing(self) -> None:
        """The buffers serve any smaller frame, and grow once for a larger one."""
        model, backend = without_layers(), self.guarded()
        sizes = [(80, 70), (64, 64), (79, 65), (66, 76), (120, 76), (97, 67)]
        frames = [rendered_frame(*size, number) for size in sizes for number in (0, 1)]
        with self.engine(model, backend=backend, output_size=(120, 76)) as engine:
            results, counts = zip(
                *((engine.run(**each), backend.allocations) for each in frames), strict=True
            )
            assert len(set(counts[:6])) == len(set(counts[6:])) == 1
            before = backend.recordings
            for each in frames[-4:]:
                engine.run(**each, out=results[-1])
            assert backend.recordings == before
        with self.engine(model, output_size=(120, 76)) as engine:
            # The frames' numbers pick the dither, so they must be the same as above.
            for at in (2, 3, 2, 3):
                alone = engine.run(**frames[at], reset=at == 2)
        np.testing.assert_array_equal(results[3], alone)

    def test_history_stays_on_the_device_and_can_be_reset_and_restored(self) -> None:
        model, backend = without_layers(), self.guarded()
        frames = [rendered_frame(64, 64, number) for number in range(3)]
        with self.engine(model, backend=backend) as engine:
            engine.run(**frames[0])
            engine.run(**frames[1])
            before = (backend.allocations, backend.recordings)
            engine.run(**frames[2])
            assert (backend.allocations, backend.recordings) == before

            state = engine.save_state()
            continued = engine.run(**frames[0])
            engine.restore_state(state)
            after_reset = engine.run(**frames[0], reset=True)
            engine.restore_state(state)
            np.testing.assert_array_equal(engine.run(**frames[0]), continued)
            engine.restore_state(
                replace(state, tensors={name: 1 - each for name, each in state.tensors.items()})
            )
            np.testing.assert_array_equal(engine.run(**frames[0], reset=True), after_reset)
        assert np.isfinite(continued).all() and (continued != after_reset).mean() > 0.5
