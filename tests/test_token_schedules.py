"""The window layers' forms for cards, forced on a software driver, and the clamps that they leave out."""

from dataclasses import replace

import numpy as np
import pytest

import d4r
from d4r.graph import FrameValues, Graph, Sizes
from d4r.testing.guard import GuardedBackend
from d4r.testing.random_presets import random_fp8, random_layer
from d4r.testing.temporal_suite import assert_all_agree, lone_layer, without_layers
from d4r.tools.probes import rendered_frame
from d4r.tools.verify_temporal import judge_frame, judge_frames
from d4r_kernels import tokens
from d4r_kernels.tokens.own_windows import OwnWindows
from d4r_kernels.tokens.tile_math import SubgroupTiles
from d4r_vulkan import VulkanBackend

pytestmark = pytest.mark.usefixtures("silent_validation")


def assert_agrees(model, backend=None):
    random, sizes = np.random.default_rng(0), Sizes((38, 6), (38, 6))
    shapes = {name: model.graph.shapes[name] for name in model.graph.inputs}
    inputs = {
        name: random_fp8(random, 1.5, *shape.grid.size(sizes)[::-1], shape.channels)
        for name, shape in shapes.items()
    }
    with d4r.Engine(model, backend or GuardedBackend(VulkanBackend()), "f16") as engine:
        assert_all_agree(judge_frame(engine, FrameValues(sizes, 0), inputs)[0])


@pytest.fixture
def force(monkeypatch):
    def use(**settings):
        def only_one(layer, target):
            offered = usual(layer, replace(target, software=False))
            forced = next(each for each in offered if not each.scout_rows).with_settings(settings)
            assert forced.fits
            yield forced

        usual = tokens.candidates
        monkeypatch.setattr(tokens, "candidates", only_one)

    return use


@pytest.mark.full
@pytest.mark.parametrize("kind", ["enc0l", "dec0l"])
@pytest.mark.parametrize(
    "settings",
    [
        {"windows": 4, "threads": 128, "ahead": 32, "buffers": 1, "unrolls_steps": True},
        {"windows": 4, "threads": 256, "hidden": 32, "ahead": 64, "buffers": 2, "unrolls_steps": False},
    ],
)
def test_a_layer_in_a_cards_form(force, kind, settings):
    force(**settings)
    assert_agrees(lone_layer(kind, 2, 2))


@pytest.mark.full
def test_a_lone_merge_and_expansion_in_a_cards_form(force):
    force(windows=8, threads=128, ahead=64)
    with d4r.Engine(without_layers(), GuardedBackend(VulkanBackend()), "f16") as engine:
        assert_all_agree(list(judge_frames(engine, [rendered_frame(67, 65, 0)])))


def test_scouts_store_nothing_and_skip_no_work(monkeypatch):
    usual = tokens.candidates
    monkeypatch.setattr(tokens, "candidates", lambda *given: [replace(next(usual(*given)), scout_rows=1)])
    assert_agrees(lone_layer("enc0l", 2, 2))


def use_own_windows(monkeypatch, windows, subgroups):
    def only_one(layer, target):
        math, card = SubgroupTiles.of(target.matrix), replace(target, software=False)
        threads = subgroups * math.team_size
        forced = OwnWindows(
            card, layer=layer, math=math, windows=windows, threads=threads, hidden=32, scout_rows=1
        )
        assert forced.fits
        yield forced

    monkeypatch.setattr(tokens, "candidates", only_one)


@pytest.mark.parametrize(("kind", "subgroups"), [("enc0l", 2), ("dec0l", 4)])
def test_own_windows_where_sums_and_operands_lie_in_other_lanes(monkeypatch, cards, kind, subgroups):
    """RDNA4 holds a tile of sums by columns, so the kernel must find that it needs its slow form."""
    cards("gfx1201")
    use_own_windows(monkeypatch, 4, subgroups)
    assert_agrees(lone_layer(kind, 2, 2), "hip")


@pytest.mark.full
def test_own_windows_on_vulkan(monkeypatch):
    use_own_windows(monkeypatch, 2, 2)
    assert_agrees(lone_layer("dec0l", 2, 2))


@pytest.mark.parametrize(
    ("name", "factor"),
    [
        ("attention_gain", 128),
        ("mlp_gain", 128),
        ("query", 128),
        ("value", 64),
        ("hidden", 64),
        ("hidden_bias", 1024),
    ],
)
def test_any_large_array_keeps_the_clamps(name, factor):
    arrays = random_layer("dec0l").arrays
    assert tokens.stays_within_fp8(arrays)
    assert not tokens.stays_within_fp8({**arrays, name: arrays[name] * factor})


def test_a_layer_that_reaches_its_clamps_agrees():
    *inputs, node = lone_layer("dec0l", 0, 0).graph.nodes
    op = replace(node.op, mlp_gain=node.op.mlp_gain * 256)
    assert_agrees(d4r.Model(name="large", architecture="test", graph=Graph([*inputs, replace(node, op=op)])))
